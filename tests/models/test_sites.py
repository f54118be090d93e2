"""What every op and override must declare, so that the loops over sites reach it."""

from dataclasses import replace

import pytest

from sglang_amd_layers import Machine
from sglang_amd_layers.checks.cases import model_cases, site_cases
from sglang_amd_layers.checks.compare import expected_of, mismatch, outputs_of
from sglang_amd_layers.models.dense import dense_model, dense_sites
from sglang_amd_layers.models.model import Model, ModelShapes
from sglang_amd_layers.models.sites import Site, merged
from sglang_amd_layers.ops import all_ops
from sglang_amd_layers.routing.op import Findings, adopt
from sglang_amd_layers.settings import HOOKS, PREFERABLE
from tests.servers import ON_THE_CPU
from tests.support import DEVICE

TINY = ModelShapes(hidden=128, intermediate=128, q_heads=2, kv_heads=1, head=32, vocab=64, dtype="float16")
RADEON = Machine.for_arch("gfx1100")
SITES = {
    site.op: site
    for shapes in (TINY, replace(TINY, quantization="fp8", kv_dtype="fp8_e4m3", qk_norm=True))
    for site in dense_sites(shapes, RADEON, biased={"down_proj"})
}


def spoil(output):
    return output.flip(-1) if output.shape[-1] > 1 else output - 1


def first_case(op, **options):
    return site_cases(SITES[op], shrink=64, **options)[0]


@ON_THE_CPU
def test_every_override_has_a_switch_and_every_preference_a_route():
    from sglang_amd_layers.layers.registry import OVERRIDES

    assert sorted(override.name for override in OVERRIDES) == sorted(HOOKS)
    assert all(set(routes) <= set(all_ops()[op].routes) for op, routes in PREFERABLE.items())


@pytest.mark.parametrize("op", SITES)
@pytest.mark.parametrize("huge_pool", [False, True])
def test_an_example_passes_its_check_and_a_spoilt_result_does_not(op, huge_pool):
    case = first_case(op, huge_pool=huge_pool)
    arguments = case.arguments(DEVICE)
    expected = expected_of(case.op, arguments)
    outputs = outputs_of(case.op, case.op.function(**arguments, route="torch"), arguments)
    assert mismatch(case.op, outputs, expected) is None
    for index in range(len(outputs)):
        spoilt = [spoil(output) if at == index else output for at, output in enumerate(outputs)]
        assert mismatch(case.op, spoilt, expected)


@ON_THE_CPU
@pytest.mark.parametrize("op", SITES)
def test_strict_mode_refuses_any_op_for_which_the_model_has_no_site(op, monkeypatch):
    from sglang_amd_layers.plugin import report
    from sglang_amd_layers.settings import STRICT, settings

    monkeypatch.setenv(STRICT, "1")
    settings.cache_clear()
    report._plan_routes([site for name, site in SITES.items() if name != op])
    call = first_case(op).call()
    facts = vars(call).values()
    with pytest.raises(RuntimeError, match=f"{op} fell back"):
        all_ops()[op].select(*facts, None)
    report._plan_routes([replace(SITES[op], conditions={})])
    adopt(Findings())
    assert all_ops()[op].select(*facts, None)


def test_decode_is_checked_without_the_window_that_its_kernel_never_gets():
    calls = [
        case.arguments("meta")
        for case in model_cases(dense_model(replace(TINY, window=8), RADEON), RADEON, None)
        if "attention" in case.layer
    ]
    assert {("qo_indptr" in call, call.get("window")) for call in calls} == {(False, None), (True, 8)}


def test_equal_sites_are_counted_and_checked_once():
    site = SITES["linear"]
    other = replace(site, facts=site.facts | {"bias": False})
    assert [one.count for one in merged([site, other, site])] == [2, 1] and site.digest != other.digest
    model = Model(TINY, [site, replace(site, layer="twin"), Site("experts", "experts", stock="not ours")])
    assert {case.layer for case in model_cases(model, RADEON)} == {site.layer}
