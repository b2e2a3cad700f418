import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

# The child signals its parent before it executes, which is while `Child` is being built.
SIGNALLED_AT_THE_START = """
import os, signal, sys
from vmend.system.children import Child

def tell():
    os.write(1, b"%d" % os.getpid())
    os.close(1)
    os.kill(os.getppid(), number)

number = int(sys.argv[1])
signal.signal(number, lambda *_: sys.exit(7))
with Child(["sleep", "60"], preexec_fn=tell) as child:
    child.wait()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_a_child_starts_ends_the_child(number):
    command = [sys.executable, "-c", SIGNALLED_AT_THE_START, str(int(number))]
    run = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    child = int(run.stdout)
    if is_left := Path(f"/proc/{child}").exists():
        os.kill(child, signal.SIGKILL)
    assert (run.returncode, is_left) == (7, False)
