import math

import pytest
import torch

from k3rl.algorithms import losses
from k3rl.algorithms.advantages import best_attempts, group_advantages
from k3rl.algorithms.objective import Objective, ObjectiveConfig

CONFIG = ObjectiveConfig(ratio_low=0.8, ratio_high=1.25, tau=0.1)


def policy_objective(logprob, sampler, advantage, config):
    batch = losses.LossBatch(logprob, sampler, advantage, torch.zeros(()), None, config.ratio_low, config.ratio_high)
    return -Objective(config)(batch)


# Value: clip(r) A - 0.1 (ln r)^2. Slope in the log-probability: r A inside the range, less 0.2 ln r.
@pytest.mark.parametrize(
    ("ratio", "advantage", "value", "slope"),
    [
        (1.0, 2, 2.0, 2.0),
        (1.1, 2, 2.199092, 2.180938),
        (0.9, -2, -1.801110, -1.778928),
        (2.0, 2, 2.451955, -0.138629),
        (2.0, -2, -2.548045, -0.138629),  # PPO would keep the gradient here
        (0.5, 2, 1.551955, 0.138629),  # and here
        (0.5, -2, -1.648045, 0.138629),
    ],
)
def test_value_and_gradient(ratio, advantage, value, slope):
    logprob = torch.tensor(-3 + math.log(ratio), requires_grad=True)
    objective = policy_objective(logprob, torch.tensor(-3.0), torch.tensor(advantage), CONFIG)
    objective.backward()
    assert (objective.item(), logprob.grad.item()) == pytest.approx((value, slope), abs=1e-5)


def test_an_enormous_ratio_has_a_finite_gradient():
    logprob = torch.zeros((), requires_grad=True)
    policy_objective(logprob, torch.tensor(-200.0), torch.tensor(1.0), CONFIG).backward()
    assert logprob.grad.item() == pytest.approx(-40)


def test_advantage_is_reward_less_the_group_mean_and_is_not_scaled():
    assert group_advantages([1, 0, -1, 1]) == [0.75, -0.25, -1.25, 0.75]
    assert group_advantages([0.1] * 3) == [0, 0, 0]


def test_the_best_attempts_share_a_weight_of_one_unless_all_are_alike():
    assert best_attempts([0.2, 0.7, -1, 0.7]) == [0, 0.5, 0, 0.5]
    assert best_attempts([1.0] * 3) == [0, 0, 0]


def test_reinforce_is_weighted_cross_entropy_however_far_the_policy_has_moved():
    logits = torch.randn(4, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    tokens, advantages = torch.tensor([3, 0, 8, 3]), torch.tensor([1.0, 0.5, 0.0, -2.0])
    logprobs = logits.log_softmax(-1)[range(4), tokens]
    objective = Objective(ObjectiveConfig(name="reinforce"))
    sampler = logprobs.detach() + torch.tensor([-9.0, 9.0, 0.0, 1.0])
    batch = losses.LossBatch(logprobs, sampler, advantages, torch.zeros(4), None, *objective.variant[:2])
    expected = advantages * torch.nn.functional.cross_entropy(logits, tokens, reduction="none")
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (objective(batch), expected)))
    assert not objective.is_clipped(batch).any()


def test_the_entropy_bonus_has_the_exact_entropys_value_and_gradient_in_expectation():
    logits = torch.randn(7, dtype=torch.float64, requires_grad=True)
    logprobs = logits.log_softmax(0)
    every_token = losses.LossBatch(logprobs, logprobs.detach(), torch.zeros(7), torch.arange(7))
    loss = (logprobs.detach().exp() * Objective(ObjectiveConfig(entropy=0.5))(every_token)).sum()
    exact = -0.5 * torch.distributions.Categorical(logits=logits).entropy()
    torch.testing.assert_close(loss, exact)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in (loss, exact)))
