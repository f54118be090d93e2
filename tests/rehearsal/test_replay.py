"""How a graph's replay is judged against eager steps. `tests/rehearsal/test_gpu_replay.py` does so in a server."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from sglang_amd_layers.plugin.replay import replays_rightly


def steps(requests, spoil=lambda outputs, seed: outputs, noise=0.0):
    def run(seed, replay):
        run.calls += 1
        outputs = torch.randn(requests, 640, generator=torch.Generator().manual_seed(seed))
        outputs += noise * torch.randn_like(outputs)
        return spoil(outputs, seed) if replay else outputs

    run.calls = 0
    return run


def garbled(share):
    return lambda outputs, seed: outputs.where(torch.rand(len(outputs), 1) >= share, torch.randn_like(outputs))


def test_a_sound_graph_costs_one_replay_and_one_eager_run():
    assert replays_rightly(run := steps(4)) and run.calls == 2


@pytest.mark.parametrize(
    "requests, spoil",
    [
        (1, garbled(1)),
        (64, garbled(0.45)),
        (64, lambda outputs, seed: outputs.index_fill(0, torch.tensor([63]), 0)),
        (1, lambda outputs, seed: outputs.index_fill(1, torch.tensor([5]), torch.nan)),
        (1, lambda outputs, seed: outputs.index_fill(1, torch.tensor([5]), torch.inf)),
        (1, lambda outputs, seed: outputs + 0.15 * torch.randn_like(outputs)),
        (1, lambda outputs, seed: outputs if seed % 2 else -outputs),
    ],
    ids=["garbage", "some requests", "the last request", "one NaN", "one infinity", "15% off", "every other step"],
)
def test_a_wrong_replay_is_found(requests, spoil):
    assert not replays_rightly(steps(requests, spoil))


@pytest.mark.parametrize(
    "run",
    [
        steps(8, lambda outputs, seed: outputs + 0.03 * torch.randn_like(outputs)),
        steps(8, noise=0.2),
        steps(256, garbled(0.05)),
        steps(1, lambda outputs, seed: outputs if seed else -outputs),
        lambda seed, replay: torch.zeros(2, 8),
        lambda seed, replay: torch.tensor([[torch.nan, torch.inf, -torch.inf, 1]]),
    ],
    ids=["other rounding", "atomics", "near ties", "one near tie", "zeros", "overflow"],
)
def test_no_false_alarm(run):
    assert replays_rightly(run)


def test_ranks_run_as_many_steps_and_agree():
    runs, facts, barrier = [steps(2), steps(2, garbled(1))], [None, None], Barrier(2, timeout=10)

    def rank(index):
        def on_any_rank(fact):
            facts[index] = fact
            barrier.wait()
            agreed = any(facts)
            barrier.wait()
            return agreed

        return replays_rightly(runs[index], on_any_rank)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(rank, range(2))) == [False, False]
    assert runs[0].calls == runs[1].calls
