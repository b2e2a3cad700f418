"""The one way to write a file, hold a signal, wait for a reply and start a child process."""
