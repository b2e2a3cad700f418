"""Resolve the value of `--gpu` to a card."""

import re
from dataclasses import replace

from vmend.errors import UsageError
from vmend.knowledge.cards import Card
from vmend.rehearsal.worker.platforms import Cards, vendors

_DEFAULT = "h100"
_DEFAULT_OF_VENDOR = {"amd": "mi300x"}


def _vendors() -> list[Cards]:
    """The default card's vendor is first, so its local card wins over another's built-in one."""
    return sorted(vendors(), key=lambda vendor: _DEFAULT not in vendor.CARDS)


def all_cards() -> dict[str, Card]:
    return {name: card for vendor in _vendors() for name, card in vendor.CARDS.items()}


def card_like(label: str) -> str | None:
    """The card that a scheduler's label means, as in `NVIDIA-H100-80GB-HBM3`, or a vendor."""
    cards, words = all_cards(), set(re.split(r"[\W_]+", label.lower()))
    named = [name for name in cards if set(name.split("-")) <= words]
    found = max(named, key=len, default=_DEFAULT_OF_VENDOR.get(label))
    return found if found in cards else None


def choose_card(wanted: str | None) -> Card:
    """The card that `--gpu` names; without it the local card, else the default."""
    if wanted is None:
        local = next(filter(None, (vendor.local_card() for vendor in _vendors())), None)
        return replace(local or all_cards()[_DEFAULT], source="local" if local else "default")
    for vendor in _vendors():
        for name, card in vendor.CARDS.items():
            if vendor.spelling(wanted) in map(vendor.spelling, (name, card.name, card.capability)):
                return card
    capabilities = ", ".join(dict.fromkeys(card.capability for card in all_cards().values()))
    raise UsageError(
        f"unknown GPU {wanted!r}; choose from {', '.join(all_cards())}, "
        f"or give its compute capability: {capabilities}"
    )
