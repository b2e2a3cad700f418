"""A batch file: a JSON list of models with their flags."""

import json
from pathlib import Path

from vmend.deployment import Deployment
from vmend.deployment.entries import Entry
from vmend.deployment.files import read_text
from vmend.errors import InputError, VmendError


def read_batch(path: Path) -> list[Entry]:
    try:
        items = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(items, list):
        raise InputError(f'{path} must hold a list of {{"model": ..., "args": [...]}}')
    if not items:
        raise InputError(f"{path} lists no model, so there is nothing to check")
    base = path.absolute().parent
    return [_entry(item, number, base) for number, item in enumerate(items, 1)]


def _entry(item: object, number: int, base: Path) -> Entry:
    fields = item if isinstance(item, dict) else {}
    model, args = fields.get("model"), fields.get("args")
    named = model if isinstance(model, str) else ""
    try:
        words = _words([] if args is None else args)
        if not named and not words:
            raise InputError('it needs a "model", as a string')
        if named:
            return Entry(Deployment(named, words, base=base))
        return Entry(Deployment.from_command(words, base=base))
    except VmendError as error:
        return Entry(Deployment(named), problem=f"entry {number} of the batch: {error}")


def _words(args: object) -> tuple[str, ...]:
    if not isinstance(args, list):
        raise InputError('"args" must be a list')
    # Pass a number or an object as its JSON text, as the user would type it on a command line.
    return tuple(arg if isinstance(arg, str) else json.dumps(arg) for arg in args)
