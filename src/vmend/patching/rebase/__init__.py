"""Carry patches from one vLLM to another, by three-way merge."""
