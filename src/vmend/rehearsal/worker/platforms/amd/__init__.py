"""AMD's cards, on vLLM's ROCm platform."""
