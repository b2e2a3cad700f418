"""The program behind `--kld`. It runs alone in vLLM's interpreter, and needs only transformers."""
