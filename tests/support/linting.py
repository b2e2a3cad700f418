"""Lint a folder in one line."""

from vmend.cards import CARDS
from vmend.checkpoint import open_checkpoint
from vmend.deployment import Deployment
from vmend.lint import lint

MTP = ("--speculative-config", '{"method":"mtp","num_speculative_tokens":1}')


def findings(folder, *args, gpu="h100", deep=True, role="target"):
    flags = Deployment(str(folder), args).flags
    return lint(open_checkpoint(str(folder)), flags, CARDS[gpu], deep=deep, role=role)


def summary(folder, *args, **options):
    """Each finding as "severity code"."""
    return [f"{found.severity} {found.code}" for found in findings(folder, *args, **options)]


def only(folder, expected, *args, **options):
    """The one finding, which must be `expected`, as in "error bad-scale"."""
    found = findings(folder, *args, **options)
    assert [f"{each.severity} {each.code}" for each in found] == [expected], [
        each.message for each in found
    ]
    return found[0]
