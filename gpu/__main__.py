"""Show each catalogue fault on stock vLLM 0.24.0, and its cure, on an H100."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

from gpu import compiled, dflash, encoders, gpt_oss, heads, images, quark, verdicts
from gpu.lab import Claim, Lab, side_by_side

SCENARIOS = {
    "verdicts": verdicts.run,
    "heads": heads.run,
    "compiled": compiled.run,
    "images": images.run,
    "dflash": dflash.serving,
    "context": dflash.context,
    "pooling": encoders.pooling,
    "tied": encoders.tied,
    "gpt-oss": gpt_oss.run,
    "quark": quark.run,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="for results and logs")
    parser.add_argument("--engines", type=int, default=os.cpu_count(), help="servers at once")
    parser.add_argument("--reference", type=Path, help="verdicts recorded without a GPU")
    parser.add_argument("--record", type=Path, help="only record those verdicts; needs no GPU")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    return options


def play(name: str, scenario, lab: Lab) -> list[Claim]:
    claims, start = [], time.monotonic()
    try:
        for claim in scenario(lab):
            claims.append(claim)
    except Exception:
        claims.append(
            Claim("the scenario runs to its end", False, {"error": traceback.format_exc()})
        )
    lines = [f"{'ok  ' if c.holds else 'FAIL'} {c.text}  {json.dumps(c.seen)}" for c in claims]
    print(f"== {name}, {time.monotonic() - start:.0f} s", *lines, sep="\n", flush=True)
    return claims


def describe_machine() -> dict:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    packages = {name: version(name) for name in ("vllm", "torch", "transformers")}
    return {"gpu": subprocess.check_output(query, text=True).strip(), **packages}


def main() -> int:
    options = parse()
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory(prefix="vmend-gpu-") as folder:
        if options.record:
            found = verdicts.check_corpus(Path(folder), 1, "--gpu", "h100")
            options.record.write_text(json.dumps(found, indent=1))
            return 0
        lab = Lab(Path(folder), options.out / "logs", options.engines)
        chosen = {name: SCENARIOS[name] for name in options.names or SCENARIOS}
        results = {}
        # This one watches the card's memory, so it runs before any engine does.
        if chosen.pop("verdicts", None):
            results["verdicts"] = play(
                "verdicts", partial(verdicts.run, reference=options.reference), lab
            )
        results |= side_by_side(
            **{name: partial(play, name, run, lab) for name, run in chosen.items()}
        )

    claims = {name: [asdict(claim) for claim in each] for name, each in results.items()}
    document = {"machine": describe_machine(), "claims": claims}
    (options.out / "results.json").write_text(json.dumps(document, indent=1) + "\n")
    held = [claim.holds for each in results.values() for claim in each]
    print(f"{sum(held)} of {len(held)} claims hold")
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
