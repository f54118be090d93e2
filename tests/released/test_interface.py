"""Programs that follow the manual keep working. Never regenerate the files in format1."""

import json
import pkgutil

import pytest

from sglang_amd_layers import settings
from sglang_amd_layers.ops import all_ops
from tests.released import interface
from tests.released.stored import FORMAT1

RELEASED = json.loads((FORMAT1 / "interface.json").read_text())


def takes_the_old_calls(old, new):
    """Old parameters keep their names, places and defaults. They may gain a default, and new ones must have one."""

    def kept(before, now):
        return now == before or now.startswith(f"{before}=")

    by_place, named = ([one for one in old if one.startswith("*") == by_name] for by_name in (False, True))
    return (
        len(new) >= len(old)
        and all(map(kept, by_place, new))
        and all(any(kept(before, now) for now in new) for before in named)
        and all("=" in now or any(kept(before, now) for before in old) for now in new)
    )


@pytest.mark.parametrize(
    "new, compatible",
    [
        (["x", "eps=1", "*route=None"], True),
        (["x=0", "eps=1", "more=2", "*route=None"], True),
        (["y", "eps=1", "*route=None"], False),
        (["x", "eps=2", "*route=None"], False),
        (["x", "more=2", "eps=1", "*route=None"], False),
        (["x", "eps=1", "*route=None", "*more"], False),
        (["x", "eps=1"], False),
    ],
)
def test_the_comparison_of_signatures(new, compatible):
    assert takes_the_old_calls(["x", "eps=1", "*route=None"], new) == compatible


def test_functions():
    changed = {}
    for name, old in RELEASED["names"].items():
        new = interface.parameters(pkgutil.resolve_name(name))
        if not takes_the_old_calls(old, new):
            changed[name] = old, new
    assert not changed


def test_flags_and_their_defaults():
    assert interface.flags().items() >= RELEASED["flags"].items()


def test_variables_hooks_and_routes():
    assert {name: getattr(settings, name) for name in RELEASED["variables"]} == RELEASED["variables"]
    assert set(settings.HOOKS) >= set(RELEASED["hooks"])
    assert all(set(all_ops()[op].routes) >= set(routes) for op, routes in RELEASED["routes"].items())
