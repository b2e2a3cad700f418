"""The project's speed and memory targets, each measured as a ratio within one run."""
