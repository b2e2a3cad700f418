"""The verbs, each a straight line over the other packages."""
