"""Ask a running server whether it is healthy, its output finite and its drafts accepted."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vmend.errors import InputError
from vmend.probe.client import Answer, Client, NoAnswerError
from vmend.probe.metrics import Acceptance, read_acceptance

# Easy continuations, on which any working drafter is right much of the time.
PROMPTS = (
    "The planets of the solar system, in order from the Sun, are Mercury, Venus,",
    'def fibonacci(n):\n    """Return the first n Fibonacci numbers."""\n',
    "Once upon a time, in a small village by the sea, there lived",
    "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,",
)
TOKENS = 64
# Unloaded head weights give chance-level acceptance; a weak but real head gives about a third.
LEAST_ACCEPTANCE = 0.05
LEAST_DRAFTS = 20


@dataclass(frozen=True)
class _Task:
    name: str
    path: str
    request: Callable[[str], dict[str, Any]]
    numbers: Callable[[Any], Any]  # extracts the model's output values from a response


_GENERATE = {"max_tokens": TOKENS, "temperature": 0, "logprobs": 0, "ignore_eos": True}
# A server has routes only for the tasks of its model.
_TASKS = (
    _Task(
        "generate",
        "/v1/completions",
        lambda prompt: {"prompt": prompt, **_GENERATE},
        lambda answer: answer["choices"][0]["logprobs"]["token_logprobs"],
    ),
    _Task(
        "embed",
        "/v1/embeddings",
        lambda prompt: {"input": prompt},
        lambda answer: answer["data"][0]["embedding"],
    ),
    _Task(
        "classify",
        "/classify",
        lambda prompt: {"input": prompt},
        lambda answer: answer["data"][0]["probs"],
    ),
)


@dataclass
class Probe:
    """The results of probing a server. None means that a value could not be observed."""

    url: str
    healthy: bool = False
    model: str | None = None
    task: str | None = None
    finite: bool | None = None
    acceptance: Acceptance | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        seen = self.acceptance
        return {
            "schema": 1,
            **vars(self),
            "verdict": "failed" if self.problems else "ok",
            "acceptance": seen
            and {**vars(seen), "rate": seen.rate, "by_position": [*seen.by_position]},
        }


def probe(client: Client, model: str | None = None) -> Probe:
    """Raises if there is no vLLM server at the address. One that fails later is a finding."""
    result = Probe(client.url)
    if not _is_healthy(client, result):
        return result
    try:
        result.model = _choose_model(client, model)
        before = client.ask("/metrics")
        _send_prompts(client, result)
        if result.task == "generate" and result.finite is not None:
            _judge_drafts(before, client.ask("/metrics"), result)
        _is_healthy(client, result)
    except NoAnswerError as error:
        result.healthy = False
        result.problems.append(str(error))
    return result


def _is_healthy(client: Client, result: Probe) -> bool:
    answer = client.ask("/health")
    if 300 <= answer.status < 500:
        raise InputError(f"{client.url} is not a vLLM server: /health gave {answer.complaint()}")
    result.healthy = answer.status < 300
    if not result.healthy:
        result.problems.append(f"the engine is down: /health gave {answer.complaint()}")
    return result.healthy


def _choose_model(client: Client, wanted: str | None) -> str:
    answer = client.ask("/v1/models")
    try:
        served = [str(model["id"]) for model in answer.json()["data"]]
    except (LookupError, TypeError):
        served = []
    if not served:
        raise InputError(f"{client.url}/v1/models lists no model ({answer.complaint()})")
    if wanted and wanted not in served:
        raise InputError(f"{client.url} does not serve {wanted!r}, but {', '.join(served)}")
    return wanted or served[0]


def _send_prompts(client: Client, result: Probe) -> None:
    refusals = []
    for task in _TASKS:
        for prompt in PROMPTS:
            answer = client.ask(task.path, {"model": result.model, **task.request(prompt)})
            if result.task is None and _lacks_task(answer):
                refusals.append(f"{task.path} gave {answer.complaint()}")
                break
            result.task = task.name
            if problem := _judge_output(answer, task, result):
                result.problems.append(problem)
                return
        if result.task:
            return
    raise InputError(f"{client.url} neither generates, embeds nor classifies; {refusals[0]}")


def _lacks_task(answer: Answer) -> bool:
    return answer.status in (404, 405, 501) or (
        answer.status == 400 and "not support" in answer.text
    )


def _judge_output(answer: Answer, task: _Task, result: Probe) -> str | None:
    # vLLM cannot write NaN as JSON, and answers with its encoder's error.
    unwritable = answer.status != 200 and "Out of range float" in answer.text
    if answer.status != 200 and not unwritable:
        return f"{task.path} gave {answer.complaint()}"
    try:
        numbers = [math.nan] if unwritable else _flat(task.numbers(answer.json()))
    except (LookupError, TypeError):
        numbers = []
    if not numbers:
        return f"{task.path} gave an answer without the model's output"
    result.finite = all(isinstance(n, int | float) and -math.inf < n < math.inf for n in numbers)
    if not result.finite:
        return "the model's output holds NaN or infinity"
    if task.name == "embed" and not any(numbers):
        return "the embedding is all zeros"
    return None


def _flat(values: Any) -> list[Any]:
    """For `token_embed` and `token_classify`, vLLM answers with one vector for each token."""
    return [each for value in values for each in (value if isinstance(value, list) else [value])]


def _judge_drafts(before: Answer, after: Answer, result: Probe) -> None:
    total = read_acceptance(after.text) if after.status == 200 else None
    if total is None:
        if after.status != 200 or "vllm:" not in after.text:
            result.notes.append("acceptance not checked: the server publishes no vLLM metrics")
        return
    earlier = read_acceptance(before.text)
    seen = total.since(earlier) if earlier else total
    if seen.drafts < LEAST_DRAFTS <= total.drafts:
        seen = total
        result.notes.append("our prompts drew few drafts, so these count from the server's start")
    result.acceptance = seen
    first = seen.by_position[0] if seen.by_position else seen.rate
    if seen.drafts < LEAST_DRAFTS:
        result.notes.append(f"acceptance not judged: only {seen.drafts} drafts were made")
    elif first < LEAST_ACCEPTANCE:
        result.problems.append(
            f"drafts are almost never accepted ({first:.1%} of {seen.drafts}): the drafter is "
            "probably missing or misloaded; run `vmend check` with the server's flags"
        )
