"""The four things that a validation needs, each judged from what the two servers gave."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..gsm8k.intervals import paired_difference
from ..gsm8k.run import Score
from ..verdict import Verdict
from .parity import SLOPE_BOUND, Drift, Trace, drift

DRIFT = "log-probability drift"
# A server may be this many times as far from the exact result as transformers is, when it rounds to the same dtype.
CALIBRATION_FACTOR = 2


@dataclass
class ServerResult:
    """What one server gave."""

    traces: list[Trace]
    score: Score | None = None
    ranks: list[dict[str, Any]] = field(default_factory=list)
    world_size: int = 1
    by_set: dict[str, list[Trace]] = field(default_factory=dict)
    """`traces`, by prompt set."""


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    detail: str
    counts: bool = True
    """False for one that was not asked for, which leaves the verdict to the others."""


def worst_of(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    return Verdict.FAILED if Verdict.FAILED in found else max(found, default=Verdict.NOT_JUDGED)


def _passed_if(condition: bool) -> Verdict:
    return Verdict.PASSED if condition else Verdict.FAILED


def _lost_requests(name: str, *scores: Score) -> Check | None:
    failed = next((score for score in scores if score.errors), None)
    if failed is None:
        return None
    return Check(name, Verdict.NOT_JUDGED, f"{failed.errors} requests failed: {failed.first_error}")


def floor(stock: Score, ours: Score, minimum: float | None) -> Check:
    if minimum is None:
        detail = f"classic accuracy {ours.accuracy:.3f}, with no floor to hold it to. Give one as --min-accuracy"
        return Check("floor", Verdict.NOT_JUDGED, detail, counts=False)
    detail = f"classic accuracy {ours.accuracy:.3f} against a floor of {minimum:.3f}"
    if stock.accuracy < minimum:
        detail += f"; stock is under it too, at {stock.accuracy:.3f}"
    return _lost_requests("floor", ours) or Check("floor", ours.against(minimum), detail)


def paired(stock: Score, ours: Score, margin_points: float) -> Check:
    name, total = "paired test", ours.strict_questions
    if lost_requests := _lost_requests(name, stock, ours):
        return lost_requests
    if not total:
        return Check(name, Verdict.NOT_JUDGED, "every question was also a shot; ask more questions")
    before, after = set(stock.strictly_correct), set(ours.strictly_correct)
    low, high = (100 * bound for bound in paired_difference(len(after - before), len(before - after), total))
    detail = (
        f"{len(after - before)} gained and {len(before - after)} lost of {total}: "
        f"{low:+.1f} to {high:+.1f} points against a margin of {margin_points:g}"
    )
    if low >= -margin_points or high < 0:
        return Check(name, _passed_if(low >= -margin_points), detail)
    return Check(name, Verdict.NOT_JUDGED, f"{detail}; too few questions to judge. Ask more, or give a wider --margin")


def _beyond(limits: Drift, between: Drift, bound: float, ours: Drift, stock: Drift) -> Verdict:
    """Ours is too far from transformers. That is its own fault only where stock, on the same measure, is nearer."""
    for measure, apart in (("prefill", bound), ("decode", bound), ("slope", SLOPE_BOUND)):
        limit, difference, our_error, stock_error = (getattr(one, measure) for one in (limits, between, ours, stock))
        if our_error > limit and difference > apart and not our_error <= stock_error < math.inf:
            return Verdict.FAILED
    return Verdict.NOT_JUDGED


def parity(
    stock: ServerResult, ours: ServerResult, bound: float, error_of: Callable[[ServerResult], Drift | None],
    rounding_error_of: Callable[[ServerResult], Drift | None] = lambda server: None,
) -> Check:  # fmt: skip
    """`error_of` gives a server's drift from transformers, or None if that is not to be had.

    `rounding_error_of` gives that of transformers itself, on the server's tokens, rounding as that does.
    """
    if not all(trace.is_finite for trace in ours.traces):
        too = "" if all(trace.is_finite for trace in stock.traces) else ", and so has stock: suspect the checkpoint"
        return Check(DRIFT, Verdict.FAILED, f"ours has NaN or infinite log-probabilities{too}")
    between = drift(ours.traces, stock.traces)
    if (our_error := error_of(ours)) is None:
        detail = f"From stock, ours is {between}, against bounds of {bound:g} and {SLOPE_BOUND:.1%}"
        # Infinite where stock is not finite, or where the two chose different first tokens and so share no decode.
        is_unknown = between.prefill == math.inf or (between.decode == math.inf and between.prefill <= bound)
        return Check(DRIFT, Verdict.NOT_JUDGED if is_unknown else _passed_if(between.within(bound)), detail)
    limits = Drift(bound, bound, SLOPE_BOUND, our_error.compared)
    if not our_error.within(bound) and (own := rounding_error_of(ours)) and math.isfinite(own.worst):
        prefill, decode, slope = (CALIBRATION_FACTOR * error for error in (own.prefill, own.decode, own.slope))
        limits = Drift(max(bound, prefill), max(bound, decode), max(SLOPE_BOUND, slope), own.compared)
    detail = f"From transformers, ours is {our_error}; the bounds are {limits}"
    if our_error.prefill <= limits.prefill and our_error.decode <= limits.decode and our_error.slope <= limits.slope:
        return Check(DRIFT, Verdict.PASSED, detail)
    stock_error = error_of(stock) or between
    verdict = _beyond(limits, between, bound, our_error, stock_error)
    return Check(DRIFT, verdict, f"{detail}; stock is {stock_error}. The two differ by {between}")


def routes_ran(ours: ServerResult) -> Check:
    name = "routes ran"
    if not ours.ranks:
        return Check(name, Verdict.FAILED, "the plugin did not load: no scheduler reports its routes")
    for rank in ours.ranks:
        ran = {route["op"] for route in rank["routes"] if route["route"] != "stock" and route["calls"]}
        due = set(rank["due"])
        if due - ran or not ran:
            return Check(
                name, Verdict.FAILED, f"rank {rank['tp_rank']} never ran our {', '.join(sorted(due - ran)) or 'routes'}"
            )
    if len(ours.ranks) < ours.world_size:
        return Check(name, Verdict.NOT_JUDGED, f"only {len(ours.ranks)} of {ours.world_size} schedulers can be asked")
    return Check(name, Verdict.PASSED, f"in {len(ours.ranks)} of {ours.world_size} schedulers")
