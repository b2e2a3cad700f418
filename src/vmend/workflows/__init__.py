"""`check`, `fix`, `graft` and `serve`. Start reading at `check.check_with`."""
