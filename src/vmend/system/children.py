"""A child process that does not outlive vmend, even if vmend is killed."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from vmend.system import signals

# `read` returns when our end of the pipe closes. The pause lets a child clean up by itself.
_GUARD = 'read _; sleep 2; kill -s KILL -- "-$0"'


class Child(subprocess.Popen[Any]):
    """Runs in a session of its own, so that one signal ends it and all of its children."""

    def __init__(self, command: Sequence[str | Path], **options: Any) -> None:
        with ExitStack() as on_signal:
            # Until this returns, no caller could end the child.
            with signals.held():
                super().__init__(command, start_new_session=True, **options)
                self._guard = subprocess.Popen(
                    ["/bin/sh", "-c", _GUARD, str(self.pid)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
                on_signal.callback(self.end)
            on_signal.pop_all()

    def __exit__(self, *exception: object) -> None:
        self.end()

    def end(self) -> None:
        """Kill whatever is left of the session's process group, and close the pipes."""
        with signals.held():
            if self._guard.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
                with self._guard:
                    self._guard.kill()
            super().__exit__(None, None, None)
