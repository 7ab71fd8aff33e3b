import random
from functools import partial

from quantbench.runner.timing.turns import time_in_turns


def take_turns(rounds, shuffle):
    order = []

    def sample(name):
        order.append(name)
        return f"{name}{order.count(name)}"

    samples = time_in_turns([partial(sample, name) for name in "ab"], range(rounds), shuffle)
    return "".join(order), samples


def test_no_one_gets_a_second_turn_before_all_have_had_a_first():
    assert take_turns(2, shuffle=False) == ("abab", [["a1", "a2"], ["b1", "b2"]])


def test_shuffled_turns_keep_each_sample_with_its_owner(monkeypatch):
    monkeypatch.setattr(random, "sample", random.Random(0).sample)
    order, samples = take_turns(20, shuffle=True)
    assert {order[start : start + 2] for start in range(0, 40, 2)} == {"ab", "ba"}
    assert samples == [[f"{name}{turn}" for turn in range(1, 21)] for name in "ab"]
