"""What a rehearsal of vLLM's loader shows about each tensor."""
