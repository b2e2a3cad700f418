"""The errors that a user may meet. The command line prints each as one line."""


class VmendError(Exception):
    """Something that the user can act on. The message names the cause."""

    exit_status = 2


class UsageError(VmendError):
    """The command or its arguments are wrong."""


class InputError(VmendError):
    """A path, a file or a Hub repository cannot be read as what it should be."""


class RefusedError(VmendError):
    """The request was understood, but carrying it out would do harm or cannot succeed."""

    exit_status = 1


class NoVllmError(VmendError):
    """No usable vLLM is at hand."""

    exit_status = 3
