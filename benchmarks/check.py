"""A whole check, against the least that any rehearsal costs: importing vLLM's GPU worker."""

import json
import subprocess
import tarfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.models import dense, moe
from benchmarks.ratios import VMEND, Ratio, run
from benchmarks.trillion import trillion
from vmend.installs import find_install

RELEASE = "0.24.0"
CHECK = (VMEND, "check", "--json", "--vllm", RELEASE, "--gpu", "h100")
MTP = ("--speculative-config", '{"method":"mtp","num_speculative_tokens":1}')
FLOOR = "importing vLLM's worker"
CORPUS = Path(__file__).parent.parent / "tests" / "data"


def floor() -> float:
    python = find_install(RELEASE).python
    return run([python, "-c", "import vllm.v1.worker.gpu_worker"], repeat=3).seconds


def measure(scratch: Path) -> Iterator[Ratio]:
    before, huge = floor(), (trillion(scratch), "-tp", "8")
    times = {
        "`check`, 27B with MTP": (_seconds(dense(scratch), *MTP), 1.5),
        "`check`, MoE of 74,739 tensors": (_seconds(moe(scratch)), 2),
        "each further case of a `--batch`": (_per_case(scratch), 0.15),
        "`check`, 1T MoE of 312,444 tensors, TP 8": (_seconds(*huge), 4),
    }
    least = min(before, floor())  # a floor taken in a slow minute would flatter every ratio
    for name, (seconds, target) in times.items():
        yield Ratio(name, seconds, least, FLOOR, target)
    peak = _peak_bytes([*CHECK, *huge]) / 1e9
    yield Ratio("its memory, all processes together", peak, 2.5, "the limit", 1, unit="GB")


def _seconds(*arguments: str | Path) -> float:
    usage = run([*CHECK, *arguments], repeat=2)
    report = json.loads(usage.stdout)
    if not report["complete"]:
        raise RuntimeError(f"not every stage ran: {usage.stdout}")
    return usage.seconds


def _per_case(scratch: Path) -> float:
    """Over the whole corpus, so the rehearsals that try out patches count too."""
    with tarfile.open(CORPUS / "checkpoints.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
    cases = json.loads((CORPUS / "cases.json").read_text())

    def seconds(chosen: list[object]) -> float:
        (scratch / "batch.json").write_text(json.dumps(chosen))
        return run([*CHECK, "--batch", scratch / "batch.json"], statuses=(0, 1)).seconds

    return (seconds(cases) - seconds(cases[:1])) / (len(cases) - 1)


def _peak_bytes(command: Sequence[str | Path]) -> int:
    """Sampled, in a run of its own. Proportional sizes count a page that forks share once."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None:
            peak = max(peak, _tree_bytes(child.pid))
            time.sleep(0.1)
    return peak


def _tree_bytes(pid: int) -> int:
    with suppress(OSError, IndexError):  # it has just ended
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) << 10
        lists = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return own + sum(_tree_bytes(int(child)) for text in lists for child in text.split())
    return 0
