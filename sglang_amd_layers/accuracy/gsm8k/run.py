"""Few-shot GSM8K with the classic prompt, so that the score compares with published ones."""

import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...errors import UserError
from ...server.client import Client, Reply, rank_reports
from ...settings import settings
from ..verdict import Verdict
from . import records
from .dataset import Problem
from .intervals import wilson
from .records import Record
from .scoring import classic_answer, strict_answer

_STOPS = ["Question", "Assistant:", "<|separator|>"]
_NEW_QUESTION_STOPS = ["\nQuestion:", *_STOPS[1:]]


@dataclass(frozen=True)
class Protocol:
    num_questions: int = 200
    num_shots: int = 5
    max_new_tokens: int = 512
    temperature: float = 0.0
    parallel: int = 128
    timeout: float = 1800
    stop_at_new_question: bool = False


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
    cut: int = 0
    """Replies that the word "Question" ended before their answer."""

    @property
    def warning(self) -> str | None:
        fix = "Pass --stop-at-new-question to let them finish; the score is then no longer the classic one."
        return f'{self.cut} replies were cut short at the word "Question". {fix}' if self.cut else None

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


def _is_cut(text: str, finish: dict[str, Any]) -> bool:
    """A finished reply is followed by the next question too, but it has given a number and ended its line."""
    is_thinking = "<think>" in text and "</think>" not in text
    has_answered = "####" in text or (text.endswith("\n") and strict_answer(text) is not None)
    return finish.get("matched") == _STOPS[0] and (is_thinking or not has_answered)


def _server_facts(client: Client) -> dict[str, Any]:
    """What tells this server's answers from another's. None where it does not say."""
    model, info = client.get("/model_info"), client.get("/server_info")
    hooks = next((rank["hooks"] for rank in rank_reports(info)), False)
    facts = info | model | {"plugin": hooks if info else None}
    return {"model": model.get("model_path")} | {name: facts.get(name) for name in records.SERVER_FACTS}


def _records_path(given: Path | None, header: dict[str, Any], resume: bool) -> Path:
    folder = settings().cache / "gsm8k"
    if resume and not header["model"]:
        raise UserError("The server's /model_info names no model, so it may not be that of the records. Drop --resume.")
    if given:
        if given.exists() and given.stat().st_size and not resume:
            raise UserError(f"{given} exists. Pass --resume to go on with it, or name another file.")
        return given
    runs = folder.glob("run-*.jsonl") if resume else ()
    earlier = sorted(path for path in runs if not records.differences(records.header_of(path), header))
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
        cut=sum(record.cut for record in answered.values()),
    )


def run(
    client: Client,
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
        **_server_facts(client),
        "data": hashlib.sha256(msgspec.json.encode(problems)).hexdigest(),
        "num_shots": protocol.num_shots,
        "stop_at_new_question": protocol.stop_at_new_question,
        **sampling,
    }
    stops = _NEW_QUESTION_STOPS if protocol.stop_at_new_question else _STOPS
    path = _records_path(path, header, resume)
    got = records.read(path, header) if path.exists() and path.stat().st_size else {}
    asked, shots = problems[: protocol.num_questions], problems[: protocol.num_shots]
    bodies = {
        index: {"text": prompt_for(shots, problem), "sampling_params": {**sampling, "stop": stops}}
        for index, problem in enumerate(asked)
        if index not in got
    }
    started = time.perf_counter()
    with records.appending(path, header) as append:

        def keep(index: int, reply: Reply) -> None:
            meta = reply.meta or {}
            finish, tokens = meta.get("finish_reason") or {}, meta.get("completion_tokens", 0)
            truncated, cut = finish.get("type") == "length", _is_cut(reply.text, finish)
            got[index] = Record(index, reply.text, tokens, truncated, reply.error, cut)
            append(got[index])
            on_progress(len(got))

        client.generate_all(bodies, protocol.parallel, protocol.timeout, keep)
    tokens = sum(got[index].tokens for index in bodies)
    return _score(asked, got, protocol.num_shots, time.perf_counter() - started, tokens, path)
