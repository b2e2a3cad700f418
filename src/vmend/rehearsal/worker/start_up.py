"""One rank's start-up, stage by stage, as `vllm serve` would go through it."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack

from vmend.rehearsal.protocol import Ledger, Request
from vmend.rehearsal.worker import blame
from vmend.rehearsal.worker.loader.watching import Watcher
from vmend.rehearsal.worker.steps.config import FlagsRejectedError, configure
from vmend.rehearsal.worker.steps.forward import forward
from vmend.rehearsal.worker.steps.load import load
from vmend.rehearsal.worker.steps.run import Run
from vmend.report import Stage

# Each step, with the stages that it goes through. vLLM builds, loads and post-processes the target
# and then the drafter in one call, so those three stages share a step.
STEPS: tuple[tuple[Callable[[Run], None], tuple[Stage, ...]], ...] = (
    (configure, (Stage.CONFIG,)),
    (load, (Stage.BUILD, Stage.LOAD, Stage.POST_PROCESS)),
    (forward, (Stage.FORWARD,)),
)


def rehearse(request: Request, save: Callable[[Ledger], None]) -> None:
    """`save` is called before each step, so that a crash loses only the current step."""
    ledger = Ledger(rank=request.rank)
    run = Run(request, ledger, ExitStack())
    try:
        with run.until_the_end:
            for step, stages in STEPS:
                ledger.stage = stages[0]
                save(ledger)
                # A tensor that failed to load leaves the model able to run. After any other
                # failure, the errors of later steps would only repeat its cause.
                if not all(failure.tensor for failure in ledger.failures):
                    break
                step(run)
                ledger.finished += stages
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        failure = blame.describe(error, ledger.stage, _role(error, run.watcher, ledger.stage))
        failure.ours &= not isinstance(error, FlagsRejectedError)
        ledger.failures.append(failure)
    save(ledger)


def _role(error: BaseException, watcher: Watcher | None, stage: Stage) -> str:
    if watcher is None:
        return "target"
    if stage < Stage.FORWARD:
        return watcher.role
    in_hand = set(map(id, blame.locals_of(error, innermost=12)))
    shared = set(map(id, watcher.networks[0][0].modules()))
    drafters = {id(each) for network, _ in watcher.networks[1:] for each in network.modules()}
    return "drafter" if in_hand & (drafters - shared) else "target"
