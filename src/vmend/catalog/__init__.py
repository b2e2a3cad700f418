"""Fixes for vLLM's own faults, one folder each. docs/catalogue.md says how to add one."""
