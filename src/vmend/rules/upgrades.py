"""The remedy "upgrade vLLM". It always names a release, from the tables in `knowledge`."""

from vmend.knowledge.releases import Change
from vmend.report import Remedy


def upgrade(change: Change | None, version: str) -> tuple[Remedy, ...]:
    """Nothing if that vLLM has the change already."""
    if change is None or change.is_in(version):
        return ()
    advice = f"upgrade to vLLM {change.release} or later: {change.what}"
    return (Remedy("upgrade", advice, release=change.release),)
