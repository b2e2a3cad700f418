"""Follow vLLM's model loader: which tensors it reads, and where they end up."""
