"""The four things that a validation needs, each judged from what the two servers gave."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import Verdict
from .gsm8k import Score
from .intervals import paired_difference
from .parity import TILT_BOUND, Drift, Trace, drift


@dataclass
class Arm:
    """What one server gave."""

    traces: list[Trace]
    score: Score | None = None
    ranks: list[dict[str, Any]] = field(default_factory=list)
    world_size: int = 1


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    detail: str


def _passed_if(condition: bool) -> Verdict:
    return Verdict.PASSED if condition else Verdict.FAILED


def _lost_requests(name: str, *scores: Score) -> Check | None:
    failed = next((score for score in scores if score.errors), None)
    if failed is None:
        return None
    return Check(name, Verdict.NOT_JUDGED, f"{failed.errors} requests failed: {failed.first_error}")


def floor(stock: Score, ours: Score, minimum: float) -> Check:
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


def parity(stock: Arm, ours: Arm, bound: float, error_of: Callable[[Arm], Drift | None]) -> Check:
    """`error_of` gives an arm's drift from transformers, or None if that is not to be had."""
    name, between = "log-probability drift", drift(ours.traces, stock.traces)
    detail = f"{between}, against bounds of {bound:g} and {TILT_BOUND:.1%}"
    if between.within(bound) or not (our_error := error_of(ours)) or not (stock_error := error_of(stock)):
        return Check(name, _passed_if(between.within(bound)), detail)
    nearer = our_error.worst <= stock_error.worst and our_error.tilt <= max(TILT_BOUND, stock_error.tilt)
    return Check(name, _passed_if(nearer), f"{detail}. From transformers, ours is {our_error}; stock is {stock_error}")


def routes_ran(ours: Arm) -> Check:
    name = "routes ran"
    if not ours.ranks:
        return Check(name, Verdict.FAILED, "the plugin did not load: no scheduler reports its routes")
    for rank in ours.ranks:
        ran = {route["op"] for route in rank["routes"] if route["route"] != "stock" and route["calls"]}
        # A report of an earlier release has no `due`.
        due = set(rank.get("due", (op for op, routes in rank["planned"].items() if routes != ["stock"])))
        if due - ran or not ran:
            return Check(
                name, Verdict.FAILED, f"rank {rank['tp_rank']} never ran our {', '.join(sorted(due - ran)) or 'routes'}"
            )
    if len(ours.ranks) < ours.world_size:
        return Check(name, Verdict.NOT_JUDGED, f"only {len(ours.ranks)} of {ours.world_size} schedulers can be asked")
    return Check(name, Verdict.PASSED, f"in {len(ours.ranks)} of {ours.world_size} schedulers")
