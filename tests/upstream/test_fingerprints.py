"""The installed SGLang is the one that our hooks were written against."""

import json
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.upstream import fingerprints, sources

STORED = json.loads(fingerprints.STORED.read_text())
STORE = "run `python -m tests.upstream.fingerprints`"
LIBRARY = """
class Layer:
    size = 1

    @staticmethod
    def forward(x):
        return x + 1

    def load(self):
        pass
"""


def test_nothing_that_we_hook_subclass_or_copy_has_changed():
    changes = "\n".join(f"{change}: {name}" for name, change in fingerprints.changes(STORED).items())
    assert not changes, f"Hold our code to each of these, and then {STORE}.\n{changes}"


def test_every_hook_and_subclass_has_a_fingerprint():
    assert set(fingerprints.places()) == set(STORED), f"To store them, {STORE}."
    assert all((ROOT / "sglang_amd_layers" / file).exists() for file in fingerprints.UNHOOKED)


@pytest.mark.parametrize(
    "old, new, expected",
    [
        ("x + 1", "x + 2", {"Layer.forward": "changed"}),
        ("    @staticmethod\n", "", {"Layer.forward": "changed"}),
        ("size = 1", "size = 2", {"Layer": "changed"}),
        ("def load", "def read", {"Layer.load": "removed", "Layer.read": "added"}),
        ("        pass", "        # Nothing to do.\n\n        pass", {}),
    ],
)
def test_a_change_is_named(tmp_path, monkeypatch, old, new, expected):
    def release(text):
        Path(tmp_path, "some_library", "__init__.py").write_text(text)
        sources._parsed.cache_clear()

    (tmp_path / "some_library").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    release(LIBRARY)
    stored = {(place := sources.place_of("some_library.Layer")): sources.digests(place)}
    release(LIBRARY.replace(old, new))
    assert fingerprints.changes(stored) == {f"some_library:{name}": change for name, change in expected.items()}
