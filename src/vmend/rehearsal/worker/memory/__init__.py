"""The pretend card's memory. It counts bytes, and holds none."""
