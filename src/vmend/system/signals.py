"""Hold the signals that stop vmend, while it does something that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def held() -> Iterator[list[int]]:
    """Yields the signals that have arrived so far. The first of them acts when the block ends."""
    arrived: list[int] = []
    # A signal mask would not do: Python runs the handler whichever thread receives the signal.
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in _STOPPING if is_main}
    handlers = {n: each for n, each in handlers.items() if each not in (signal.SIG_IGN, None)}
    try:
        for number in handlers:
            signal.signal(number, lambda number, _frame: arrived.append(number))
        yield arrived
    finally:
        for number, handler in reversed(handlers.items()):
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])
