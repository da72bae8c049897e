from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from k3rl.env import Task
from k3rl.evaluation import clustered_interval, compare, paired_interval, summarize, wilson_interval
from k3rl.rollout import Ending, Episode


@pytest.mark.parametrize(("successes", "n"), [(0, 50), (3, 50), (197, 200), (7, 7)])
def test_intervals_are_wilsons(successes, n):
    from scipy.stats import binomtest

    assert wilson_interval(successes, n) == pytest.approx(
        binomtest(successes, n).proportion_ci(method="wilson"), abs=1e-6
    )


def attempts(*tasks):
    """From strings such as "10x": a pass, a failure and a lost episode."""
    ending = {"x": Ending.LOST}
    return [
        Episode("d", Task(str(n)), "max", ending=ending.get(mark, Ending.ANSWERED), success=mark == "1")
        for n, marks in enumerate(tasks)
        for mark in marks
    ]


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    tasks = ["10000", "00000", "01101", "11111"]
    cell = summarize(attempts(*tasks), samples=5)
    wanted = {str(k): fmean("1" in some for task in tasks for some in combinations(task, k)) for k in (1, 2, 4, 5)}
    assert cell["pass_at"] == pytest.approx(wanted) and cell["n"] == 4 and cell["success"] == pytest.approx(9 / 20)


def test_a_lost_attempt_is_never_a_failure():
    cell = summarize(attempts("1x", "xx", "00"), samples=2)
    assert cell.items() >= {"n": 2, "lost": 3, "success": 0.5, "pass_at": {"1": 0.5, "2": 0.0}}.items()
    paired = compare(attempts("1", "x", "0", "1", "1"), attempts("0", "1", "1", "x", "0"))
    assert paired.items() >= {"n": 3, "success": 1 / 3, "better": 2, "worse": 1}.items()


def test_one_attempt_a_task_gives_wilsons_interval_and_copies_of_it_add_nothing():
    once, copied = summarize(attempts(*"1100000")), summarize(attempts(*(mark * 8 for mark in "1100000")), samples=8)
    assert once["interval"] == pytest.approx(wilson_interval(2, 7)) == copied["interval"]


@pytest.mark.parametrize(("tasks", "samples", "shape"), [(20, 1, (2, 2)), (15, 8, (0.3, 2)), (60, 4, (5, 5))])
def test_intervals_cover_the_truth_95_times_in_100(tasks, samples, shape):
    rng, truth = np.random.default_rng(0), shape[0] / sum(shape)
    chances = rng.beta(*shape, (1000, tasks))
    ours, theirs = (rng.binomial(samples, p) / samples for p in (chances, 0.8 * chances))
    single = [clustered_interval(rates.tolist(), tasks * samples) for rates in ours]
    paired = [paired_interval(differences.tolist()) for differences in ours - theirs]
    assert 0.93 < fmean(low <= truth <= high for low, high in single) < 0.995
    assert fmean(low <= 0.2 * truth <= high for low, high in paired) > 0.93


def test_pairing_finds_a_gain_that_the_two_intervals_hide():
    ours, theirs = attempts(*"1" * 110, *"0" * 90), attempts(*"1" * 100, *"0" * 100)
    assert summarize(ours)["interval"][0] < summarize(theirs)["interval"][1]
    # Bonett and Price's formula, for 10 wins and no loss in 200.
    spread = 1.959964 * ((12 / 202 - (10 / 202) ** 2) / 202) ** 0.5
    assert compare(ours, theirs)["interval"] == pytest.approx([10 / 202 - spread, 10 / 202 + spread])
    assert spread < 10 / 202
