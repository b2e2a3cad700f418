"""vLLM's engine core, on one rank of the pretend machine."""
