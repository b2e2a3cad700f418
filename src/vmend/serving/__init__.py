"""Choose the patches that a deployment needs, launch vLLM, and probe a running server."""
