"""From findings to edits, and from edits to a new checkpoint folder."""
