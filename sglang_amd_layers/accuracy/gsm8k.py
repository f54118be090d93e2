"""Few-shot GSM8K with the classic prompt, so that the score compares with published ones."""

import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..errors import UserError
from ..settings import settings
from . import Verdict, records
from .client import Reply, generate_all, get_json
from .dataset import Problem
from .intervals import wilson
from .records import Record
from .scoring import classic_answer, strict_answer

_STOPS = ["Question", "Assistant:", "<|separator|>"]


@dataclass(frozen=True)
class Protocol:
    num_questions: int = 200
    num_shots: int = 5
    max_new_tokens: int = 512
    temperature: float = 0.0
    parallel: int = 128
    timeout: float = 1800


@dataclass(frozen=True)
class Score:
    questions: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    strict_questions: int
    strict_accuracy: float | None
    """None when every question was also a shot."""
    strict_interval: tuple[float, float] | None
    invalid: float
    """The share of questions whose answer held no number."""
    truncated: int
    errors: int
    first_error: str | None
    latency: float
    output_throughput: float
    records: str
    strictly_correct: list[int]

    def against(self, floor: float | None) -> Verdict:
        if self.errors:
            return Verdict.NOT_JUDGED
        return Verdict.FAILED if floor is not None and self.accuracy < floor else Verdict.PASSED


def prompt_for(shots: list[Problem], problem: Problem) -> str:
    examples = "".join(f"Question: {shot.question}\nAnswer: {shot.answer}\n\n" for shot in shots)
    return f"{examples}Question: {problem.question}\nAnswer:"


def check_enough(problems: list[Problem], protocol: Protocol) -> None:
    if protocol.num_shots > len(problems):
        raise UserError(
            f"The data has {len(problems)} problems, too few for {protocol.num_shots} shots. Lower --num-shots."
        )


def _records_path(given: Path | None, header: dict[str, Any], resume: bool) -> Path:
    folder = settings().cache / "gsm8k"
    if given:
        if given.exists() and given.stat().st_size and not resume:
            raise UserError(f"{given} exists. Pass --resume to go on with it, or name another file.")
        return given
    earlier = sorted(path for path in folder.glob("run-*.jsonl") if resume and records.header_of(path) == header)
    return earlier[-1] if earlier else folder / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl"


def _score(
    problems: list[Problem], got: dict[int, Record], shots: int, seconds: float, tokens: int, path: Path
) -> Score:
    answered = {index: got[index] for index in range(len(problems)) if not got[index].error}
    classic = {index: classic_answer(record.text) for index, record in answered.items()}
    correct = sum(
        answer is not None and answer == classic_answer(problems[index].answer) for index, answer in classic.items()
    )
    strict = [
        index
        for index, record in answered.items()
        if index >= shots and strict_answer(record.text) == strict_answer(problems[index].answer)
    ]
    total, unseen = len(problems), max(0, len(problems) - shots)
    return Score(
        questions=total,
        accuracy=correct / total,
        accuracy_interval=wilson(correct, total),
        strict_questions=unseen,
        strict_accuracy=len(strict) / unseen if unseen else None,
        strict_interval=wilson(len(strict), unseen) if unseen else None,
        invalid=sum(answer is None for answer in classic.values()) / total,
        truncated=sum(record.truncated for record in answered.values()),
        errors=total - len(answered),
        first_error=next((record.error for record in got.values() if record.error), None),
        latency=seconds,
        output_throughput=tokens / seconds,
        records=str(path),
        strictly_correct=strict,
    )


def run(
    url: str,
    problems: list[Problem],
    protocol: Protocol,
    path: Path | None,
    resume: bool,
    on_progress: Callable[[int], None],
) -> Score:
    """Latency and throughput cover the questions asked in this call, not those resumed from the file."""
    check_enough(problems, protocol)
    sampling = {"temperature": protocol.temperature, "max_new_tokens": protocol.max_new_tokens}
    header = {
        "format": records.FORMAT,
        "model": get_json(url, "/model_info").get("model_path"),
        "data": hashlib.sha256(msgspec.json.encode(problems)).hexdigest(),
        "num_shots": protocol.num_shots,
        **sampling,
    }
    path = _records_path(path, header, resume)
    got = records.read(path, header) if path.exists() and path.stat().st_size else {}
    asked, shots = problems[: protocol.num_questions], problems[: protocol.num_shots]
    bodies = {
        index: {"text": prompt_for(shots, problem), "sampling_params": {**sampling, "stop": _STOPS}}
        for index, problem in enumerate(asked)
        if index not in got
    }
    started = time.perf_counter()
    with records.appending(path, header) as append:

        def keep(index: int, reply: Reply) -> None:
            meta = reply.meta or {}
            truncated = (meta.get("finish_reason") or {}).get("type") == "length"
            got[index] = Record(index, reply.text, meta.get("completion_tokens", 0), truncated, reply.error)
            append(got[index])
            on_progress(len(got))

        generate_all(url, bodies, protocol.parallel, protocol.timeout, keep)
    tokens = sum(got[index].tokens for index in bodies)
    return _score(asked, got, protocol.num_shots, time.perf_counter() - started, tokens, path)
