"""Open the checkpoints that a deployment names, as its flags would have vLLM do."""

from __future__ import annotations

from vmend.checkpoint import Checkpoint, open_checkpoint
from vmend.deployment import Deployment


def open_target(deployment: Deployment) -> Checkpoint:
    return open_checkpoint(
        deployment.model,
        base=deployment.base,
        revision=deployment.flags.revision,
        load_format=str(deployment.flags.get("load-format") or "auto"),
        token=_token(deployment),
    )


def open_drafter(deployment: Deployment) -> Checkpoint | None:
    """None unless there is a drafter with files of its own."""
    flags = deployment.flags
    if not flags.drafter:
        return None
    revision = (flags.speculative or {}).get("revision")
    return open_checkpoint(
        flags.drafter,
        base=deployment.base,
        revision=revision and str(revision),
        token=_token(deployment),
    )


def _token(deployment: Deployment) -> str | None:
    token = deployment.flags.get("hf-token")
    return token if isinstance(token, str) else deployment.env.get("HF_TOKEN")
