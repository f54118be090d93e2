"""Serves a model with every hook off and then with ours, and judges the difference."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..settings import HOOKS, STOCK, settings
from . import Verdict, criteria, gsm8k, parity
from .client import get_json, rank_reports
from .criteria import Arm, Check
from .dataset import Problem
from .server import ServerFailed, launch_command, running

logger = logging.getLogger(__name__)

# Published for SGLang with AITER on an MI325X: 0.902. The floor is that less 1.96 standard errors at 1,319 questions.
KNOWN_FLOORS = {"qwen3-8b": (0.886, "Qwen3-8B's published score is 0.902 on an MI325X; we have not reproduced it.")}
_PROBES = 8

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


@dataclass
class Validation:
    model: str
    flags: list[str]
    problems: list[Problem]
    protocol: gsm8k.Protocol
    min_accuracy: float
    margin: float
    max_drift: float
    use_transformers: bool
    folder: Path
    port: int
    startup_timeout: float
    progress: Progress
    arms: dict[str, Arm] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    hook_at_fault: str | None = None

    @property
    def verdict(self) -> Verdict:
        verdicts = {check.verdict for check in self.checks}
        return Verdict.FAILED if Verdict.FAILED in verdicts else max(verdicts, default=Verdict.NOT_JUDGED)

    def _probes(self) -> list[str]:
        """Short prompts, on which one lost key weighs most, and a long one."""
        starts = [gsm8k.prompt_for([], problem) + " " + problem.answer[:40] for problem in self.problems[: _PROBES - 1]]
        return [*starts, gsm8k.prompt_for(self.problems[: self.protocol.num_shots], self.problems[-1])]

    def _serve(self, name: str, stock_hooks: Iterable[str], scored: bool = True) -> Arm:
        log, env = self.folder / f"{name}.log", {STOCK: ",".join(stock_hooks)}
        logger.info("Starting the server for: %s (log: %s)", name, log)
        with running(launch_command(self.model, self.flags), log, env, self.port, self.startup_timeout) as url:
            arm = Arm(
                parity.collect(url, self._probes(), min(24, self.protocol.max_new_tokens + 1), self.protocol.timeout)
            )
            if scored:
                with self.progress(f"GSM8K, {name}", min(len(self.problems), self.protocol.num_questions)) as advance:
                    arm.score = gsm8k.run(
                        url, self.problems, self.protocol, self.folder / f"{name}.jsonl", False, advance
                    )
            info = get_json(url, "/server_info")
            arm.ranks = rank_reports(info)
            arm.world_size = next((state["world_size"] for state in info.get("internal_states", [])), 1)
        return arm

    @cached_property
    def _reference(self) -> Any:
        logger.info("Settling the drift against transformers, in float32 on the CPU.")
        try:
            return parity.load_reference(self.model, "--trust-remote-code" in self.flags)
        except Exception as error:  # Whatever keeps transformers from loading it, the drift simply stands.
            logger.warning("transformers could not load the model: %s", error)
            return None

    def _error_of(self, arm: Arm) -> parity.Drift | None:
        if not self.use_transformers or self._reference is None:
            return None
        return parity.drift(arm.traces, parity.reference_traces(self._reference, arm.traces))

    def _judge(self, ours: Arm) -> list[Check]:
        stock = self.arms["stock"]
        checks = [criteria.parity(stock, ours, self.max_drift, self._error_of)]
        if stock.score and ours.score:
            checks[:0] = [
                criteria.floor(stock.score, ours.score, self.min_accuracy),
                criteria.paired(stock.score, ours.score, self.margin),
            ]
        return checks

    def _find_the_hook(self, already_off: set[str]) -> str | None:
        failed = {check.name for check in self.checks if check.verdict == Verdict.FAILED} - {"routes ran"}
        stock_score = self.arms["stock"].score
        if stock_score and stock_score.against(self.min_accuracy) == Verdict.FAILED:
            failed.discard("floor")
        if not failed:
            return None
        # The probes take seconds and GSM8K minutes, so they are the test wherever they show the fault.
        scored = not failed & {"log-probability drift", "server"}
        # Attention last: turning it off can change the backend, which takes the fused RoPE and KV write with it.
        for hook in sorted(HOOKS, key=lambda hook: hook == "attention"):
            if hook in already_off:
                continue
            try:
                checks = self._judge(self._serve(f"without-{hook}", {*already_off, hook}, scored))
            except ServerFailed:
                continue
            if not any(check.verdict == Verdict.FAILED and check.name in failed for check in checks):
                return hook
        return None

    def run(self) -> None:
        already_off = set(HOOKS) - settings().hooks
        self.arms["stock"] = self._serve("stock", ["all"])
        try:
            ours = self.arms["ours"] = self._serve("ours", already_off)
            self.checks = [*self._judge(ours), criteria.routes_ran(ours)]
        except ServerFailed as error:
            self.checks = [Check("server", Verdict.FAILED, str(error))]
        self.hook_at_fault = self._find_the_hook(already_off)
