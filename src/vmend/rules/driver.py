"""Whether the driver can run the kernels that this deployment calls."""

from collections.abc import Iterator

from vmend.knowledge.cards import Card, DriverNeed
from vmend.rehearsal.protocol import Ledger
from vmend.rehearsal.worker.platforms import vendor_named
from vmend.report import Remedy, Severity, Stage, Typed, codes
from vmend.rules.subject import Subject


def driver_findings(ledgers: list[Ledger], subject: Subject) -> Iterator[Typed]:
    card = subject.card
    called = {name: stage for ledger in ledgers for name, stage in ledger.operators.items()}
    if subject.vllm is None or not called:
        return
    need = vendor_named(card.vendor).driver_need(subject.vllm.package, card, called)
    if need is None or (severity := _severity(need, card, subject)) is None:
        return
    names = ", ".join(operator.partition("::")[2] for operator in need.operators[:3])
    what = f"the kernels of {names}" if names else f"vLLM {subject.version}"
    has = f", and the driver is {card.driver}" if card.driver else ""
    upgrade = f"upgrade the driver to {need.least}, or use a build of vLLM for an older CUDA"
    yield codes.DriverTooOld(
        f"driver {need.least} or newer is needed for {what}{has}",
        severity=severity,
        fault="environment",
        effect="crashes",
        stage=min(map(called.__getitem__, need.operators), default=Stage.BUILD),
        notes=(need.why, *(() if card.driver else ("--driver VERSION checks yours",))),
        remedies=(Remedy("package", upgrade),) if card.driver else (),
    )


def _severity(need: DriverNeed, card: Card, subject: Subject) -> Severity | None:
    if card.driver is None:
        return "note" if need.operators else None
    if int(card.driver.partition(".")[0]) >= need.least:
        return None
    # cuda-compat may stand in for the driver, and an image may hold a build for an older CUDA.
    compatible = subject.deployment.env.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "0").lower()
    return "error" if need.operators and compatible not in ("1", "true") else "warning"
