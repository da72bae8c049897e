import pytest

from k3rl.evaluation import wilson_interval


@pytest.mark.parametrize(("successes", "n"), [(0, 50), (3, 50), (197, 200), (7, 7)])
def test_intervals_are_wilsons(successes, n):
    from scipy.stats import binomtest

    assert wilson_interval(successes, n) == pytest.approx(
        binomtest(successes, n).proportion_ci(method="wilson"), abs=1e-6
    )
