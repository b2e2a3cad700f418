"""NVIDIA's cards, and vLLM's CUDA platform."""
