import pytest
from sglang.srt.server_args import prepare_server_args

from sglang_amd_layers.server.spellings import RENAMED, REPLACED, VALUES, current_spellings

OLD_VALUES = {
    "--nsa-prefill-backend": ["tilelang"],
    "--nsa-decode-backend": ["tilelang"],
    "--mamba-scheduler-strategy": ["no_buffer"],
    "--stream-output": [],
    "--enable-gdn-replayssm-spec": [],
}


def parsed(words):
    return prepare_server_args(["--model-path", "dummy", *words])


@pytest.mark.parametrize(
    "old",
    [
        *([flag, *OLD_VALUES.get(flag, ["4"])] for flag in RENAMED),
        *([flag] for flag in REPLACED),
        *([flag, value] for flag, values in VALUES.items() for value in values),
    ],
    ids=" ".join,
)
def test_sglang_refuses_the_old_spelling_and_takes_ours(old):
    with pytest.raises(SystemExit):
        parsed(old)
    assert parsed(current_spellings(old)).model_path == "dummy"


@pytest.mark.parametrize(
    "old, new",
    [
        ("--cuda-graph-bs 1 2 --cuda-graph-max-bs=8", "--cuda-graph-bs-decode 1 2 --cuda-graph-max-bs-decode=8"),
        ("--tp 8 --dp 4 --enable-dp-attention", "--tp 8 --attn-dp-size 4"),
        ("--enable-dp-attention --dp-size=2 --tp 2", "--attn-dp-size 2 --tp 2"),
        ("--dp 4", "--dp 4"),
        ("--enable-ep-moe --tp-size=8", "--ep-size 8 --tp-size=8"),
        ("--tool-call-parser=glm45 --reasoning-parser glm45", "--tool-call-parser=glm --reasoning-parser glm45"),
        ("--show-time-cost --served-model-name nsa", "--served-model-name nsa"),
        ("", ""),
    ],
)  # fmt: skip
def test_a_recipe_keeps_its_meaning(old, new):
    assert current_spellings(old.split()) == new.split() == current_spellings(new.split())
