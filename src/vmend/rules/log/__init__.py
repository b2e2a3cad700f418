"""What a log shows: why a server died, under the errors that only follow from that."""
