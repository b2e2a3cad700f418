"""One reader for each kind of file that describes deployments."""
