"""The weights on each rank, beside the card's memory."""

from vmend.knowledge.cards import Card
from vmend.rehearsal.protocol import Ledger
from vmend.report import Remedy, Stage, Typed, codes
from vmend.report.report import RankWeights
from vmend.wording import size


def weights_by_rank(ledgers: list[Ledger], card: Card) -> tuple[RankWeights, ...]:
    if not all(ledger.weight_bytes for ledger in ledgers):
        return ()
    layout = ledgers[0].layout
    measured = {ledger.rank: ledger.weight_bytes for ledger in ledgers}
    world = layout.tensor * layout.pipeline
    # A rank that was not rehearsed is assumed to match the first of its pipeline stage.
    return tuple(
        RankWeights(
            rank,
            measured.get(rank) or measured[rank % world // layout.tensor * layout.tensor],
            card.memory,
        )
        for rank in range(world * layout.data)
    )


def too_big(ranks: tuple[RankWeights, ...], card: Card) -> list[Typed]:
    """Only a warning: vLLM may offload weights, and the card may be a guess."""
    most = max((rank.weight_bytes for rank in ranks), default=0)
    if most <= card.memory:
        return []
    return [
        codes.TooBigForCard(
            f"a rank holds {size(most)} of weights, and the {card.name} has {size(card.memory)}",
            severity="warning",
            fault="flag",
            stage=Stage.LOAD,
            effect="crashes",
            remedies=(Remedy("flag", "spread the model over more cards with -tp or -pp"),),
        )
    ]
