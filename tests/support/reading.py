"""Read a deployment's file, as `--from` does."""

import textwrap
from functools import partial

from vmend.deployment.readers import read_entries
from vmend.deployment.source import Source
from vmend.rehearsal.cards import choose_card


def read(folder, text, name="file", *, kind=None, gpu="h100", **given):
    (folder / name).write_text(textwrap.dedent(text))
    return read_entries(Source.open(str(folder / name), given, partial(choose_card, gpu)), kind)
