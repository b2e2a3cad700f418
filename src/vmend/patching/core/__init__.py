"""Read, match and judge patches, and serve them at import time.

Every overlay carries a copy of this package. So it uses the standard library alone, and reaches
`vmend.errors` by a relative import.
"""
