"""Our penalties beside SGLang's, on SGLang's own tables."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.servers import ON_THE_CPU

pytestmark = ON_THE_CPU
VOCAB = 40
ALL = {"frequency_penalty": 0.3, "presence_penalty": -0.2, "repetition_penalty": 1.4}


def logits_after_some_steps(requests, apply, commit):
    from sglang.srt.managers.req import Req
    from sglang.srt.sampling.penalties import PenaltyRows, PenaltyStatePool
    from sglang.srt.sampling.sampling_params import SamplingParams

    members = [Req(str(at), "", array("q", [1]), SamplingParams(**asked)) for at, asked in enumerate(requests)]
    for member in members:
        member.tokenizer = SimpleNamespace(eos_token_id=2, additional_stop_token_ids=None)
    pool, generator = PenaltyStatePool(VOCAB, "cpu"), torch.Generator().manual_seed(0)
    pool.alloc(members[::-1])
    indices = np.array([-1 if member.penalty_index is None else member.penalty_index for member in members])
    step = PenaltyRows.build(pool, torch.from_numpy(indices), indices)
    for _ in range(12):
        commit(step, torch.randint(30, VOCAB, (len(members),), generator=generator, dtype=torch.int32))
    logits = torch.randn(len(members), VOCAB, generator=generator)
    apply(step, logits)
    return logits, pool.tables.lens


@pytest.mark.parametrize(
    "requests",
    [[ALL, {"presence_penalty": 1.5}], [{}, {"repetition_penalty": 0.7}, ALL], [{"min_new_tokens": 20}, ALL]],
)
def test_the_logits_are_sglangs(requests, monkeypatch):
    from sglang.srt.sampling import penalties

    from sglang_amd_layers.layers import sampler

    monkeypatch.setattr(sampler, "_stock_reason", lambda: None)
    apply, commit = penalties.PenaltyRows.apply, penalties.PenaltyRows.commit
    with torch.compiler.set_stance("force_eager"):
        theirs = logits_after_some_steps(requests, apply, commit)
        ours = logits_after_some_steps(
            requests,
            lambda step, logits: sampler._apply_penalties(apply, step, logits),
            lambda step, tokens: sampler._count_tokens(commit, step, tokens),
        )
    torch.testing.assert_close(ours, theirs)
