"""Every fault that `run.py` plants is caught, or is explained here."""

import json
import subprocess
import sys

import pytest

from tests.servers import ON_THE_CPU
from tests.support import ROOT

pytestmark = ON_THE_CPU

SURVIVORS = {"arguments": {}, "branches": {}}


@pytest.mark.parametrize("part", SURVIVORS)
def test_no_mutant_survives_unexplained(part):
    result = subprocess.run(
        [sys.executable, "-m", "tests.mutation.run", part], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    catches = dict(map(json.loads, result.stdout.splitlines()))
    print(f"{sum(map(bool, catches.values()))} of {len(catches)} caught")
    assert {fault for fault, catch in catches.items() if not catch} == set(SURVIVORS[part]) < set(catches)
