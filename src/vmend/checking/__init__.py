"""The steps of a check: read the files, rehearse, then ask "what if" about what was found."""
