"""A kill at any step leaves a tree that the next command restores."""

import itertools
import os
import shutil
import signal
import sys

import pytest
from trees import COUNTER, MATH, diff, replacing, snapshot, twin_of

from vmend.patching import baking, load_patches

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

STEPS = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.chown", "os.utime"}


def killed_at(step, work):
    """Do the work in a child that is killed before its nth change to the disk, if it has one."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    count = itertools.count()

    def audit(event, args):
        writes = event in STEPS or (event == "open" and args[2] & os.O_CREAT)
        if writes and next(count) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(audit)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def visible(package):
    return {path: c for path, c in snapshot(package).items() if not path.startswith(".vmend")}


@pytest.mark.parametrize("command", ["apply", "revert all", "revert the lower"])
def test_a_kill_at_every_step(command, package, floor, save, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # a kill loses no page
    upper = replacing(package, MATH, "(-n)", "-n") + replacing(package, COUNTER, "+= 1", "+= 2")
    upper += diff("new/a.py", None, "A = 1\n")
    upper += diff("tasks.py", (package / "tasks.py").read_text(), None)
    patches = load_patches([floor, save("upper", upper)])
    pristine = snapshot(package)
    if command != "apply":
        baking.apply(patches, package)
    start = snapshot(package)

    def work(tree):
        if command == "apply":
            return baking.apply(patches, tree)
        return baking.revert([] if command == "revert all" else [floor], tree)

    def observe(tree):
        return [status.state for status in baking.judge(patches, tree)], visible(tree)

    finished = twin_of(package, tmp_path / "finished")
    work(finished)
    ends = [observe(package), observe(finished)]
    seen, torn = set(), 0
    for step in itertools.count():
        tree = twin_of(package, tmp_path / "victim")
        if not killed_at(step, lambda tree=tree: work(tree)):
            break
        torn += visible(tree) not in [files for _, files in ends]
        killed_at(step % 7, lambda tree=tree: observe(tree))  # the recovery is killed too
        seen.add(ends.index(observe(tree)))
        work(tree)
        assert observe(tree) == ends[1]
        baking.revert([], tree)
        assert snapshot(tree) == pristine
        assert snapshot(package) == start, "the hard-linked twin changed"
        shutil.rmtree(tree)
    assert seen == {0, 1}
    assert torn or command == "revert the lower"  # which changes one file
