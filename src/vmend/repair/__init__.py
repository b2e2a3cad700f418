"""From findings to edits, and from edits to a new checkpoint folder.

Only `offer` is imported here, because every check calls it.
"""

from vmend.repair.offers import offer

__all__ = ["offer"]
