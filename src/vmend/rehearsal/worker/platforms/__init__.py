"""One folder for each GPU vendor, with two modules.

`cards` lists the vendor's cards and finds the local one. vmend's own interpreter imports it too,
so it needs no torch. `machine` makes vLLM's interpreter see such a card.
"""

import pkgutil
from collections.abc import Collection, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, cast

from vmend.knowledge.cards import Card, DriverNeed


class Cards(Protocol):
    CARDS: Mapping[str, Card]  # by short name; a capability selects the first card that has it

    def local_card(self) -> Card | None: ...

    def driver_need(
        self, package: Path, card: Card, operators: Collection[str]
    ) -> DriverNeed | None:
        """What the driver must be, to run these compiled operators of the vLLM in `package`."""

    def spelling(self, name: str) -> str:
        """A card's name or capability, normalized so that different spellings compare equal."""


class Machine(Protocol):
    # The packages that raise only because there is no real card or compiler.
    NEEDS_HARDWARE: tuple[str, ...]
    OFTEN_IMPORTED: tuple[str, ...]  # imported once, with vLLM, and not in each rehearsal

    def install(self, card: Card, vllm_folder: str, scratch: str) -> None:
        """Called before torch is imported."""

    def confirm(self, platform: Any) -> None:
        """Raise UnrehearsableError unless this platform of vLLM's is the vendor's."""


def vendors() -> list[Cards]:
    names = (found.name for found in pkgutil.iter_modules(__path__) if found.ispkg)
    return [*map(vendor_named, names)]


def vendor_named(name: str) -> Cards:
    return cast(Cards, import_module(f"{__name__}.{name}.cards"))


def machine_of(card: Card) -> Machine:
    return cast(Machine, import_module(f"{__name__}.{card.vendor}.machine"))
