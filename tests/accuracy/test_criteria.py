import math
import random
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt

from sglang_amd_layers.accuracy.validation import criteria
from sglang_amd_layers.accuracy.validation.criteria import ServerResult
from sglang_amd_layers.accuracy.validation.parity import Trace, drift
from sglang_amd_layers.accuracy.validation.report import as_markdown
from sglang_amd_layers.accuracy.validation.validate import Validation
from sglang_amd_layers.accuracy.verdict import Verdict
from tests.released.stored import released


def score(correct, total, errors=0):
    return SimpleNamespace(
        strictly_correct=list(correct), strict_questions=total, errors=errors, first_error="timed out"
    )


def server(scale=1.0, noise=0.0, seed=1, prefill=0.0, decode=0.0):
    """`prefill` and `decode` are errors in that phase alone."""
    truth, draw = random.Random(0), random.Random(seed)
    errors = [draw.gauss(0, noise) + (prefill if at < 500 else decode) for at in range(999)]
    return ServerResult([Trace([7] * 1000, 500, [{7: -truth.uniform(0, 10) * scale + error} for error in errors])])


def test_with_no_floor_a_score_is_not_judged_and_leaves_the_verdict_to_the_other_checks():
    nothing_right = SimpleNamespace(accuracy=0.0, errors=0)
    floor = criteria.floor(nothing_right, nothing_right, None)
    assert floor.verdict == Verdict.NOT_JUDGED and "--min-accuracy" in floor.detail
    for verdict in Verdict:
        checks = [floor, criteria.Check("another", verdict, "")]
        assert Validation.verdict.fget(SimpleNamespace(checks=checks)) == verdict


def from_the_truth(one):
    return drift(one.traces, server().traces)


@pytest.mark.parametrize(
    "stock, ours, margin, verdict",
    [
        (score(range(1180), 1314), score(range(25, 1203), 1314), 2, Verdict.PASSED),
        (score(range(1180), 1314), score(range(60, 1190), 1314), 2, Verdict.FAILED),
        (score(range(90), 100), score(range(90), 100), 2, Verdict.NOT_JUDGED),
        (score(range(90), 100), score(range(90), 100), 5, Verdict.PASSED),
        (score(range(1180), 1314), score(range(1180), 1314, errors=1), 2, Verdict.NOT_JUDGED),
        (score([], 0), score([], 0), 100, Verdict.NOT_JUDGED),
    ],
)
def test_the_paired_test(stock, ours, margin, verdict):
    assert criteria.paired(stock, ours, margin).verdict == verdict


def test_a_one_percent_slope_shows_through_noise_that_passes():
    assert drift(server(noise=0.03).traces, server().traces).within(0.06)
    sloped = drift(server(1.01, 0.03).traces, server().traces)
    assert sloped.worst < 0.06 and not sloped.within(0.06)


def test_nan_never_passes():
    assert not drift(server(math.nan).traces, server().traces).within(math.inf)


@pytest.mark.parametrize("faulty, verdict", [("stock", Verdict.PASSED), ("ours", Verdict.FAILED)])
def test_transformers_settles_whose_drift_it_is(faulty, verdict):
    servers = {"stock": server(noise=0.001), "ours": server(noise=0.001, seed=2), faulty: server(noise=0.5)}
    assert (
        criteria.parity(servers["stock"], servers["ours"], 0.01, lambda one: drift(one.traces, server().traces)).verdict
        == verdict
    )


@pytest.mark.parametrize(
    "stock, ours, verdict",
    [
        (server(math.nan), server(math.nan), Verdict.FAILED),
        (server(), server(decode=-math.inf), Verdict.FAILED),
        (server(math.nan), server(prefill=4, decode=4), Verdict.FAILED),
        (server(decode=1), server(prefill=0.5), Verdict.FAILED),
        (server(prefill=4, decode=4), server(prefill=1, decode=1), Verdict.NOT_JUDGED),
        (server(prefill=1, decode=1), server(prefill=1, decode=1), Verdict.NOT_JUDGED),
    ],
    ids=["both NaN", "ours infinite", "stock NaN", "each in another phase", "nearer but far", "both equally wrong"],
)
def test_a_broken_stock_excuses_nothing(stock, ours, verdict):
    assert criteria.parity(stock, ours, 0.01, from_the_truth).verdict == verdict


@pytest.mark.parametrize("prefill, decode, verdict", [(0.05, 0.09, Verdict.PASSED), (0.09, 0.05, Verdict.FAILED)])
def test_each_phases_bound_follows_transformers_own_rounding(prefill, decode, verdict):
    own, ours = from_the_truth(server(prefill=0.03, decode=0.05)), server(prefill=prefill, decode=decode)
    assert criteria.parity(server(), ours, 0.06, from_the_truth, lambda one: own).verdict == verdict


@pytest.mark.parametrize("detail", ["<h1>x</h1> in __init__", "it died:\n<h1>x</h1>\n```\n# in __init__\n[a](b)"])
def test_a_servers_words_stay_text_in_the_report(detail):
    report = released("validate") | {"model": "<i>a</i>_b_", "notes": ["*c*"]}
    report["checks"] = [{"name": "server", "verdict": "failed", "detail": detail}]
    page = MarkdownIt().render(as_markdown(report))
    assert "&lt;h1&gt;x&lt;/h1&gt;" in page and "__init__" in page and "&lt;i&gt;a&lt;/i&gt;_b_" in page
    assert page.count("<h1>") == 1 and "<em>" not in page and "<a " not in page


def test_every_rank_must_have_run_our_routes():
    def rank(number, route):
        return {
            "tp_rank": number,
            "due": ["rms_norm"],
            "routes": [{"op": "rms_norm", "route": route, "calls": 3}],
        }

    assert (
        criteria.routes_ran(ServerResult([], ranks=[rank(0, "triton"), rank(1, "triton")], world_size=2)).verdict
        == Verdict.PASSED
    )
    assert (
        "rank 1 never ran our rms_norm"
        in criteria.routes_ran(ServerResult([], ranks=[rank(0, "triton"), rank(1, "stock")], world_size=2)).detail
    )
    assert criteria.routes_ran(ServerResult([], ranks=[rank(0, "triton")], world_size=2)).verdict == Verdict.NOT_JUDGED
