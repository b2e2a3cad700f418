"""Take an MTP head from a donor, check that it fits, and graft it."""
