"""Serves a model with every hook off and then with ours, and judges ours against stock and transformers."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import UserError, one_line
from ...gguf_file.source import is_gguf
from ...models.config_file import read_config
from ...server.client import Client, rank_reports
from ...server.flags import read_flags
from ...server.keys import split_off
from ...server.launch import ServerFailed, launch_command, running
from ...settings import API_KEY, HOOKS, STOCK, settings
from ..gsm8k import run as gsm8k
from ..gsm8k.dataset import Problem
from ..verdict import Verdict
from . import criteria, parity, prompt_sets, reference
from .criteria import DRIFT, Check, ServerResult

logger = logging.getLogger(__name__)

# Published for SGLang with AITER on an MI325X: 0.902. The floor is that less 1.96 standard errors at 1,319 questions.
KNOWN_FLOORS = {"qwen3-8b": (0.886, "Qwen3-8B's published score is 0.902 on an MI325X; we have not reproduced it.")}
# The hooks that read quantized weights.
_READING_HOOKS = {"fp8", "int", "experts"}

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


@dataclass
class Validation:
    model: str
    flags: list[str]
    problems: list[Problem]
    protocol: gsm8k.Protocol
    min_accuracy: float | None
    margin: float
    max_drift: float | None
    """None for that of the dtype that the model is served in."""
    use_transformers: bool
    folder: Path
    port: int
    startup_timeout: float
    progress: Progress
    servers: dict[str, ServerResult] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    hook_at_fault: str | None = None
    notes: list[str] = field(default_factory=list)
    limits: prompt_sets.Limits | None = None
    """Those of the first server, so that every one gets the same prompts."""

    @property
    def verdict(self) -> Verdict:
        return criteria.worst_of(check.verdict for check in self.checks if check.counts)

    def _config(self) -> dict[str, Any]:
        try:
            return read_config(self.model, read_flags(self.flags).revision)
        except UserError:  # Mistral's own format has none.
            return {}

    def _serve(self, name: str, stock_hooks: Iterable[str], scored: bool = True) -> ServerResult:
        log, env = self.folder / f"{name}.log", {STOCK: ",".join(stock_hooks)}
        logger.info("Starting the server for: %s (log: %s)", name, log)
        with running(launch_command(self.model, self.flags), log, env, self.port, self.startup_timeout) as url:
            client = Client(url, split_off(self.flags)[1].get(API_KEY))
            self.limits = self.limits or prompt_sets.Limits.of(client.get("/server_info"), self._config())
            by_set = prompt_sets.collect_all(client, self.problems, self.protocol, self.limits, self.notes)
            server = ServerResult([trace for traces in by_set.values() for trace in traces], by_set=by_set)
            if scored:
                with self.progress(f"GSM8K, {name}", min(len(self.problems), self.protocol.num_questions)) as advance:
                    server.score = gsm8k.run(
                        client, self.problems, self.protocol, self.folder / f"{name}.jsonl", False, advance
                    )
            info = client.get("/server_info")
            server.ranks = rank_reports(info)
            server.world_size = next((state["world_size"] for state in info.get("internal_states", [])), 1)
        return server

    def _serve_stock(self, already_off: set[str]) -> ServerResult:
        """SGLang's own layers cannot serve every quantized format, and then the baseline borrows ours."""
        try:
            return self._serve("stock", ["all"])
        except ServerFailed:
            borrowed = _READING_HOOKS - already_off
            # With those layers in both servers, only transformers can judge them.
            can_judge = borrowed and self.use_transformers
            if not (can_judge and (is_gguf(self.model) or self._config().get("quantization_config"))):
                raise
        self.notes.append(
            "SGLang's own layers could not serve this checkpoint (see stock.log), so the stock server kept these "
            f"hooks: {', '.join(sorted(borrowed))}. Only the drift from transformers judges them."
        )
        return self._serve("stock-but-weights", set(HOOKS) - borrowed)

    @cached_property
    def _reference(self) -> Any:
        """The model in transformers, or why it cannot be had."""
        logger.info("Running the prompt sets in transformers, in float32 on the CPU.")
        try:
            return reference.load_reference(
                self.model, "--trust-remote-code" in self.flags, read_flags(self.flags).revision
            )
        except Exception as error:  # transformers raises its own errors, torch's and the Hub's.
            return one_line(error)

    def _parity(self, stock: ServerResult, ours: ServerResult) -> Check:
        """For one prompt set."""
        assert self.limits
        bound = parity.DRIFT_BOUNDS[self.limits.dtype] if self.max_drift is None else self.max_drift
        if not self.use_transformers or isinstance(self._reference, str):
            return criteria.parity(stock, ours, bound, lambda server: None)
        model, kv, dtype = self._reference, self.limits.fp8_kv, self.limits.dtype
        fp8_activations = prompt_sets.has_fp8_activations(self.servers.get("ours", ours).ranks)
        exact = reference.reference_traces(model, ours.traces)

        def error_of(server: ServerResult) -> parity.Drift:
            return parity.drift(
                server.traces, exact if server is ours else reference.reference_traces(model, server.traces)
            )

        def rounding_error_of(server: ServerResult) -> parity.Drift:
            with reference.rounding(model, dtype, kv, fp8_activations):
                return parity.drift(reference.reference_traces(model, server.traces), exact)

        return criteria.parity(stock, ours, bound, error_of, rounding_error_of)

    def _drift(self, ours: ServerResult) -> Check:
        """Each prompt set is judged apart, or the many sound ones would hide the one that meets a fault."""
        stock = self.servers["stock"]
        checks = {
            kind: self._parity(ServerResult(stock.by_set[kind]), ServerResult(traces))
            for kind, traces in ours.by_set.items()
        }
        verdicts = [check.verdict for check in checks.values()]
        lines = [f"With {kind}, {check.verdict.label}. {check.detail}." for kind, check in checks.items()]
        if not self.use_transformers:
            lines.append("transformers was not asked, so a fault that stock shares would pass.")
        elif isinstance(self._reference, str):
            verdicts.append(Verdict.NOT_JUDGED)
            fix = "To judge against stock alone, pass --no-transformers."
            lines.append(f"transformers cannot run this model: {self._reference}. {fix}")
        return Check(DRIFT, criteria.worst_of(verdicts), "\n".join(lines))

    def _judge(self, ours: ServerResult) -> list[Check]:
        stock = self.servers["stock"]
        checks = [self._drift(ours)]
        if stock.score and ours.score:
            checks[:0] = [
                criteria.floor(stock.score, ours.score, self.min_accuracy),
                criteria.paired(stock.score, ours.score, self.margin),
            ]
        return checks

    def _find_the_hook(self, already_off: set[str]) -> str | None:
        failed = {check.name for check in self.checks if check.verdict == Verdict.FAILED} - {"routes ran"}
        stock_score = self.servers["stock"].score
        if stock_score and stock_score.against(self.min_accuracy) == Verdict.FAILED:
            failed.discard("floor")
        # No hook can be at fault for what goes wrong with all of them off.
        if not failed or not all(trace.is_finite for trace in self.servers["stock"].traces):
            return None
        # The prompt sets take seconds and GSM8K minutes, so they are the test wherever they show the fault.
        scored = not failed & {DRIFT, "server"}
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
        self.servers["stock"] = self._serve_stock(already_off)
        try:
            ours = self.servers["ours"] = self._serve("ours", already_off)
            self.checks = [*self._judge(ours), criteria.routes_ran(ours)]
        except ServerFailed as error:
            self.checks = [Check("server", Verdict.FAILED, str(error))]
        self.hook_at_fault = self._find_the_hook(already_off)
