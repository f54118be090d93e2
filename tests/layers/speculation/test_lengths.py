"""The choice of a draft's length, on a simulated clock."""

import random
from collections import Counter

import pytest

from sglang_amd_layers.layers.speculation.lengths import DraftLengths

LENGTHS = [0, 1, 3, 7]
# A step's milliseconds by its drafts: where memory is the limit, and where arithmetic is.
ONE_REQUEST, A_CROWD = {0: 10, 1: 10.5, 3: 12, 7: 14}, {0: 10, 1: 15, 3: 28, 7: 55}


class Server:
    """As SGLang does, it launches a step before it has the last one's result."""

    def __init__(self):
        self.policy, self.draw = DraftLengths(3, LENGTHS[-1]), random.Random(0)
        self.now, self.running = 0.0, None

    def run(self, steps, costs, acceptance, requests=1, delay=lambda step: 0):
        """-> its tokens a millisecond for each request, and the lengths that it took"""
        began, tokens, taken = self.now, 0, Counter()
        for step in range(steps):
            length = self.policy.launch(requests, LENGTHS)
            if self.running:
                self.now += self.running[1] + delay(step)
                self.policy.finish(self.running[0], self.now)
            accepted = [
                next((at for at in range(length) if self.draw.random() >= acceptance), length) for _ in range(requests)
            ]
            self.running = accepted, costs[length]
            tokens += 1 + sum(accepted) / requests
            taken[length] += 1
        return tokens / (self.now - began), taken


def best_speed(costs, acceptance):
    return max(sum(acceptance**at for at in range(length + 1)) / cost for length, cost in costs.items())


@pytest.mark.parametrize("acceptance", [0, 0.2, 0.4, 0.6, 0.8, 0.95])
@pytest.mark.parametrize("costs, requests", [(ONE_REQUEST, 1), (A_CROWD, 32)], ids=["one request", "a crowd"])
def test_it_comes_close_to_the_best_fixed_length(costs, requests, acceptance):
    speed, _ = Server().run(4000, costs, acceptance, requests)
    assert speed > 0.95 * best_speed(costs, acceptance)


def test_drafting_stops_when_nothing_is_accepted_and_comes_back():
    server = Server()
    _, taken = server.run(1000, ONE_REQUEST, 0)
    assert taken[0] > 800
    server.run(250, ONE_REQUEST, 0.95)
    _, taken = server.run(300, ONE_REQUEST, 0.95)
    assert taken[7] > 250


def test_each_size_of_batch_has_a_length_of_its_own():
    server, alone, crowded = Server(), Counter(), Counter()
    for _ in range(10):
        alone += server.run(100, ONE_REQUEST, 0.3)[1]
        crowded += server.run(100, A_CROWD, 0.3, requests=32)[1]
    assert alone[0] < 200 and crowded[0] > 800


def test_steps_that_were_held_up_do_not_count_against_a_length_for_long():
    server = Server()
    server.run(6, ONE_REQUEST, 0.7, delay=lambda step: 500)
    server.run(40, ONE_REQUEST, 0.7)
    speed, _ = server.run(1500, ONE_REQUEST, 0.7, delay=lambda step: 500 * (step == 100))
    assert speed * 1.03 > 0.95 * best_speed(ONE_REQUEST, 0.7)


def test_the_time_of_a_prompt_is_not_taken_for_a_steps():
    server = Server()
    for _ in range(20):
        server.policy.interrupt()
        server.run(2, ONE_REQUEST, 0.7, delay=lambda step: 500 * (step == 1))
    assert {
        seconds for batches in server.policy._batches.values() for one in batches.seconds.values() for seconds in one
    } <= {*ONE_REQUEST.values()}


def test_every_rank_takes_the_first_ones_decision():
    policy = DraftLengths(3, 7, agree=lambda length: 1)
    assert [policy.launch(1, LENGTHS) for _ in range(8)] == [3] * 6 + [1] * 2
