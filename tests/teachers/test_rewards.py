import logging
from collections import Counter
from itertools import islice

import pytest
import torch

import k3rl
from k3rl import Environment, Message, Task
from k3rl.engine import BuiltinEngine, EngineConfig
from k3rl.errors import Outage, RunError
from k3rl.model import lora
from k3rl.model.k3 import K3Model
from k3rl.optim.optimizer import OptimizerConfig
from k3rl.rollout import RolloutConfig, Runner
from k3rl.train import scoring
from k3rl.train.loop import PolicyLoop
from k3rl.types import Segment
from k3rl_sandbox import Sandboxes
from k3rl_teachers.budgets import (
    Budgeted,
    annealed_multiplier,
    budget_episodes,
    budgeted_reward,
    measure_budgets,
)
from k3rl_teachers.distill import DistillConfig, distillation_reward, problems
from k3rl_teachers.experts import Expert, RlConfig
from k3rl_teachers.pool import TeacherPool
from k3rl_teachers.stalls import OverBudgetWarning
from policy import distill
from policy import train as train_policy
from scripted import CHAT, scripted_runner
from support import assert_close, small_model


class SayYes(Environment):
    def generate(self, rng):
        return Task(str(rng.random()))

    async def score(self, state, reply):
        return float(reply.content == "yes")


def say(content, thinking=0):
    return CHAT.reply(Message("assistant", content, "x" * thinking))


@pytest.mark.parametrize(
    ("score", "spent", "base", "multiplier", "reward"),
    [(1, 60, 40, 1.5, 1), (1, 61, 40, 1.5, -1), (0, 61, 40, 1.5, -1), (0, 26, 40, 0.65, 0), (0.5, 29, 100, 0.29, 0.5)],
)
def test_overspending_overrides_the_verifier(score, spent, base, multiplier, reward):
    assert budgeted_reward(score, spent, base, multiplier) == reward


def test_the_multiplier_anneals_in_a_line():
    assert [annealed_multiplier(step, 8, 1.5, 0.7, 0.5) for step in range(6)] == pytest.approx(
        [1.3, 1.1, 0.9, 0.7, 0.7, 0.7]
    )


@pytest.mark.parametrize(("agentic", "base"), [(False, 9), (True, len(say("yes", 9)))])
def test_the_base_budget_is_the_longest_sample_in_the_tokens_that_count(agentic, base):
    environment = SayYes()
    environment.agentic = agentic
    runner = scripted_runner(lambda request: say("yes", [4, 9, 0][request.key]), {"d": environment})
    runner.run(episodes := list(budget_episodes(environment.training_tasks(1, 0), "d", 3, 0)))
    assert [b for _, b, _ in measure_budgets(environment, episodes)] == [base]


def test_an_experts_advantages_include_its_budget():
    replies = [say("yes", 6), say("no", 2), say("yes", 7), say("yes", 0)]
    expert = Expert("d", "low", SayYes(), [Budgeted(Task("?"), 10)], RlConfig(problems=1, samples=4, anneal=0), 0)
    groups = [expert.group(0)]
    scripted_runner(lambda request: replies[request.key], {"d": SayYes()}).run(groups[0])
    samples, metrics = expert.assign(0, groups)  # 6.5 tokens allowed: rewards 1, 0, -1, 1
    assert [s.advantages.tolist() for s in samples] == [
        [x] * len(r) for x, r in zip([0.75, -0.25, -1.25, 0.75], replies)
    ]
    assert metrics == pytest.approx({"reward": 0.25, "over_budget": 0.25, "multiplier": 0.65})


def test_each_epoch_visits_every_problem_once():
    expert = Expert("d", "max", SayYes(), [Budgeted(Task(str(n)), 1) for n in range(6)], RlConfig(problems=4), 0)
    order = [expert.group(n)[0].task.prompt for n in range(12)]
    assert sorted(order[:6]) == sorted(order[6:]) == list("012345") and order[:6] != order[6:]


def test_when_all_are_over_budget_the_run_warns_and_the_weights_stay(caplog):
    expert = Expert(
        "d", "max", SayYes(), [Budgeted(Task("?"), 1)], RlConfig(steps=2, problems=1, samples=2, max_divergence=10), 0
    )
    model = small_model(vocab_size=260)
    with caplog.at_level(logging.WARNING):
        runner = scripted_runner(lambda _: say("yes", 5), {"d": SayYes()})
        steps = list(PolicyLoop(model, runner, expert, expert.config).steps([OverBudgetWarning("rl/d/max")]))
    assert caplog.text.count("over budget") == 1 and all(step["logprob_gap_max"] > 0 for step in steps)
    torch.testing.assert_close(model.state_dict(), small_model(vocab_size=260).state_dict(), rtol=0, atol=0)


def test_the_distillation_reward_is_the_clipped_log_ratio_without_a_gradient():
    student = torch.tensor([0.25, 0.5, 1e-6, 0.9]).log().requires_grad_()
    reward = distillation_reward(torch.tensor([0.5, 0.1, 0.5, 1e-6]).log(), student, 5)
    assert reward.tolist() == pytest.approx([0.693147, -1.609438, 5, -5], abs=1e-5) and not reward.requires_grad


def save_teachers(folder):
    k3rl.save_model(small_model(), folder / "base")
    k3rl.save_model(small_model(seed=1), folder / "whole")
    for name in "ab":
        lora.add_adapter(model := small_model(), 2, 4, 0)
        for weight in filter(lambda w: w.requires_grad, model.parameters()):
            torch.nn.init.normal_(weight, std=0.1)
        lora.save_adapter(model, folder / name, "../base")


@pytest.mark.slow
def test_sharded_teachers_score_as_whole_ones_and_leave_the_student_as_it_was(tmp_path):
    import ranks
    import teaching

    save_teachers(tmp_path)
    ranks.run_ranks(2, tmp_path, [(teaching.score_with_sharded_teachers,)])


def test_adapters_share_a_base_and_each_scores_as_its_merged_model(tmp_path, monkeypatch):
    save_teachers(tmp_path)
    loaded, segments = [], [Segment(list(range(20)), [False] + [True] * 19)]
    pool = TeacherPool(
        {n: tmp_path / n for n in "ab"}, lambda p: loaded.append(p) or k3rl.load_model(p), torch.device("cpu")
    )
    moves, move = [], K3Model.to
    monkeypatch.setattr(K3Model, "to", lambda self, device: moves.append(str(device)) or move(self, device))
    scores = pool.score({"b": segments * 2, "a": segments}, 0.7, 100)
    assert len(loaded) == 1 and len(moves) == 2  # there and back
    for name, count in ("a", 1), ("b", 2):
        expected = scoring.score(k3rl.load_model(tmp_path / name), segments * count, 0.7, 100)
        assert_close(torch.stack(scores[name]), torch.stack(expected))


class OneToken:
    """A chat format whose prompt is the task's digit and the effort, and whose reply is any one token."""

    stop_tokens = frozenset(range(64))

    def prompt(self, conversation):
        return [
            int(conversation.messages[0].content),
            10 + len(conversation.effort) + (conversation.effort == "low") * 2,
        ]

    def parse(self, tokens, tools=()):
        return k3rl.chat.Reply(Message("assistant", "yes" if tokens[0] < 16 else "no"), 0)


class Fixed(SayYes):
    def __init__(self, prompt):
        self.prompt = prompt

    def tasks(self, split, seed):
        yield Task(self.prompt)


def real_runner(model, environments):
    return Runner(BuiltinEngine(model, EngineConfig()), OneToken(), environments, RolloutConfig(), Sandboxes())


def test_rl_raises_the_probability_of_what_is_rewarded():
    config = RlConfig(steps=20, problems=1, samples=16, optimizer=OptimizerConfig(lr=1e-2))
    expert, model = Expert("d", "max", Fixed("1"), [Budgeted(Task("1"), 1)], config, 0), small_model()

    def chance():
        return model(torch.tensor([[1, 13]])).logits[0, -1].softmax(0)[:16].sum()

    assert chance() < 0.4
    list(train_policy(expert, model, real_runner(model, {"d": Fixed("1")})))
    assert chance() > 0.8


def drawn_cells(cells, count, **mix):
    stream = problems({"a": Fixed("1"), "b": Fixed("2")}, DistillConfig(mix=mix).shares(cells), seed=0)
    return [(episode.domain, episode.effort) for episode in islice(stream, count)]


def test_without_a_mix_distillation_visits_the_cells_in_turn():
    cells = [(domain, effort) for domain in "ab" for effort in ("max", "high", "low")]
    assert drawn_cells(cells, 600) == cells * 100


def test_every_stretch_of_problems_has_about_the_mix():
    cells = [("a", "max"), ("a", "low"), ("b", "max")]
    drawn = drawn_cells(cells, 400, **{"a": 4, "a/low": 0.5})
    for start in range(400 - 22):
        assert Counter(drawn[start : start + 22]) == pytest.approx(dict(zip(cells, (16, 2, 4))), abs=1)


def test_the_student_follows_the_teacher_of_each_domain_and_effort():
    favourites = {f"{d}/{e}": 10 * n + 2 * m for n, d in enumerate("ab") for m, e in enumerate(["max", "high", "low"])}

    class Teachers:
        def score(self, work, temperature, limit):
            return {
                name: [torch.tensor([-0.1 if s.tokens[-1] == favourites[name] else -6.0]) for s in segments]
                for name, segments in work.items()
            }

    model = small_model(vocab_size=16)
    config = DistillConfig(steps=30, problems=6, samples=16, optimizer=OptimizerConfig(lr=2e-2))
    list(distill(model, real_runner(model, {"a": Fixed("1"), "b": Fixed("2")}), Teachers(), config))
    prompts = torch.tensor([[task, effort] for task in (1, 2) for effort in (13, 14, 15)])
    assert model(prompts).logits[:, -1].argmax(-1).tolist() == list(favourites.values())


def test_an_environment_can_rank_a_group_and_what_it_cannot_rank_is_never_a_reward(caplog):
    class Ranked(SayYes):
        async def rank(self, task, attempts, usual_tokens):
            if task.prompt == "down":
                raise Outage("the judge is down")
            return [None if a.reply.content == "garbled" else a.tokens / usual_tokens for a in attempts]

    replies, pool = [say("a", 0), say("garbled", 0), say("b", 10)], [Budgeted(Task(p), 99, 20) for p in ("up", "down")]
    expert = Expert("d", "max", Ranked(), pool, RlConfig(steps=1, problems=2, samples=3, max_divergence=10), 0)
    runner = scripted_runner(lambda request: replies[request.key % 3], {"d": Ranked()})
    (step,) = train_policy(expert, small_model(vocab_size=260), runner)
    assert (step["episodes"], step["lost"]) == (2, 4) and "the judge is down" in caplog.text
    assert step["reward"] == pytest.approx((len(replies[0]) + len(replies[2])) / 2 / 20)
    expert = Expert("d", "max", Ranked(), pool[1:], RlConfig(steps=9, problems=1, samples=2, max_divergence=10), 0)
    with pytest.raises(RunError, match="3 steps in a row"):
        list(train_policy(expert, small_model(vocab_size=260), runner))
