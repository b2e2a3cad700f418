"""The catalogue's faults and cures on a real GPU. docs/gpu-results.md says how to run it."""
