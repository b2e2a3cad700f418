"""Read a vLLM log: each start of a server in it, with its flags and its exceptions."""
