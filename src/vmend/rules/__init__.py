"""Evidence in, findings out. No rule starts a process or writes a file."""
