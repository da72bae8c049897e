"""Partial rollouts on the real engine and trainer."""

import copy
import random
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from k3rl import Environment, Message, Task
from k3rl.chat import Reply
from k3rl.engine import BuiltinEngine, EngineConfig
from k3rl.errors import InputError, RunError
from k3rl.model import lora
from k3rl.optim.optimizer import OptimizerConfig
from k3rl.rollout import Episode, RolloutConfig, Runner, Scheduler
from k3rl.train import checkpoint
from k3rl.train.checkpoint import CheckpointConfig, Checkpoints, Progress
from k3rl.train.policy import PolicyConfig, sampled_segments, train_policy
from k3rl.trajectory import Segment
from k3rl_sandbox import Sandboxes
from k3rl_teachers.distill import DistillConfig, train_student
from support import assert_close, small_model


class Chat:
    """One token in four ends a turn."""

    stop_tokens = frozenset(range(0, 64, 4))

    def prompt(self, conversation):
        return random.Random(conversation.messages[0].content).choices(range(64), k=5)

    def follow_up(self, messages):
        return [int(messages[0].content) % 64]

    def parse(self, tokens):
        return Reply(Message("assistant", str(sum(tokens))), len(tokens))


class Turns(Environment):
    """Answers with a running sum, and ends the episode when that is a multiple of 3."""

    def tasks(self, split, seed):
        return (Task(str(n)) for n in range(100))

    async def step(self, state, reply):
        total = state.data["total"] = state.data.get("total", 0) + int(reply.content)
        return [Message("tool", str(total))] if total % 3 else []

    async def score(self, state, reply):
        return state.data["total"] % 2


def runner_for(model):
    engine = BuiltinEngine(model, EngineConfig())
    return Runner(engine, Chat(), {"d": Turns()}, RolloutConfig(max_tokens=40), Sandboxes(), deterministic=True)


def problem(n):
    return [Episode("d", Task(str(n)), "max", 10 * n + k) for k in range(3)]


def training(model, seen=None, checkpoints=None, **changes):
    """`seen` gets each step's groups, and the weights that were sampling."""

    def advantages(step, groups):
        if seen is not None:
            seen.append((groups, copy.deepcopy(model)))
        return [torch.full((e.trajectory.generated_tokens,), e.score - 0.5) for g in groups for e in g], {}

    chosen = {"steps": 6, "problems": 4, "samples": 3, "pause_at": 0.4, "optimizer": OptimizerConfig(lr=1e-2)}
    config = PolicyConfig(**chosen | changes)
    return train_policy(model, runner_for(model), problem, advantages, config, checkpoints=checkpoints)


def oracle_logprobs(model, segment):
    with torch.no_grad():
        table = model(torch.tensor([segment.tokens])).logits[0].log_softmax(-1)
    return torch.stack([table[n - 1, segment.tokens[n]] for n, loss in enumerate(segment.loss_mask) if loss])


@settings(max_examples=8)
@given(st.integers(0, 99), st.lists(st.integers(1, 6), min_size=3, max_size=12))
def test_pauses_anywhere_change_no_token(n, gaps):
    runner, undisturbed, paused = runner_for(small_model()), problem(n), problem(n)
    runner.run(undisturbed)
    with Scheduler(runner) as scheduler:
        for episode in paused:
            scheduler.add(episode)
        for gap in gaps:
            scheduler.play(iter([False] * gap + [True]).__next__)
            scheduler.pause()
            runner.engine.weights_changed(0)
        scheduler.play()
    for ours, expected in zip(paused, undisturbed):
        assert_close(*(torch.tensor(e.trajectory.current.logprobs) for e in (ours, expected)))
        ours.trajectory.current.logprobs = expected.trajectory.current.logprobs
        assert ours == expected


def test_complete_groups_are_trained_once_and_each_token_keeps_its_samplers_logprob_and_version():
    rows = list(training(small_model(), seen := []))
    groups = [group for trained, _ in seen for group in trained]
    assert all(len(group) == 3 and all(episode.ending for episode in group) for group in groups)
    assert len({group[0].task.prompt for group in groups}) == len(groups) == sum(row["episodes"] for row in rows) / 3
    assert all(0 < row["paused"] <= 12 - 5 for row in rows)
    assert [row["resumed"] for row in rows] == [0] + [row["paused"] for row in rows[:-1]]
    spanning = [segment for segment in sampled_segments(groups) if len(set(segment.versions)) > 1]
    assert len(spanning) > 5
    for segment in spanning:
        by_version = {version: oracle_logprobs(seen[version][1], segment) for version in set(segment.versions)}
        expected = torch.stack([by_version[version][n] for n, version in enumerate(segment.versions)])
        assert_close(torch.tensor(segment.logprobs), expected)
        # A paused episode is resumed in the very next step.
        assert sorted(by_version) == list(range(min(by_version), max(by_version) + 1))
    assert max(row.get("logprob_gap_max", 0) for row in rows) < 1e-4  # which counts only this step's tokens


def test_with_pause_at_1_nothing_is_paused():
    rows = list(training(small_model(), seen := [], steps=2, pause_at=1))
    assert [[group[0].task.prompt for group in groups] for groups, _ in seen] == [list("0123"), list("4567")]
    assert not any(row["paused"] or row["stale_tokens"] for row in rows)


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_stale_tokens_lose_their_loss_and_the_rest_keep_theirs(max_staleness):
    rows = list(training(small_model(), seen := [], max_staleness=max_staleness))
    assert any(row["stale_tokens"] for row in rows)
    for step, (row, (groups, model)) in enumerate(zip(rows, seen)):
        terms = []
        for episode in (episode for group in groups for episode in group):
            segment = episode.trajectory.current
            log_ratio = oracle_logprobs(model, segment) - torch.tensor(segment.logprobs)
            objective = log_ratio.exp().clamp(0.5, 2) * (episode.score - 0.5) - 0.01 * log_ratio**2
            terms += [
                term for term, version in zip(objective.tolist(), segment.versions) if step - version <= max_staleness
            ]
        assert row["loss_tokens"] == len(terms) and row["loss"] == pytest.approx(-sum(terms) / len(terms), abs=1e-4)


def test_a_segment_since_a_version():
    segment = Segment([1, 2, 3, 4, 5], [False, True, False, True, True], [-0.1, -0.2, -0.3], [0, 0, 2])
    assert segment.since(1) == Segment([1, 2, 3, 4, 5], [False] * 4 + [True], [-0.3], [2])
    assert segment.since(0) == segment and not segment.since(3).loss_tokens


def test_distillation_rewards_older_tokens_against_the_present_student():
    model, teacher, trained = small_model(), small_model(seed=1), []

    class Teachers:
        def score(self, name, segments, temperature, limit):
            trained.extend((segment, oracle_logprobs(model, segment)) for segment in segments)
            return [oracle_logprobs(teacher, segment) for segment in segments]

    config = DistillConfig(steps=4, problems=6, pause_at=0.5, optimizer=OptimizerConfig(lr=3e-2))
    for step, row in enumerate(train_student(model, runner_for(model), Teachers(), config, 0)):
        gaps = torch.cat([student - oracle_logprobs(teacher, segment) for segment, student in trained])
        assert row["reverse_kl"] == pytest.approx(gaps.mean().item(), abs=1e-4)
        assert step == 0 or any(segment.versions[0] < step for segment, _ in trained)
        trained.clear()


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
def test_training_that_stops_at_every_checkpoint_ends_with_the_same_weights(tmp_path, adapter):
    def fresh():
        model = small_model()
        if adapter:
            lora.add_adapter(model, 2, 4, 0)
        return model

    def comparable(rows):
        return [{name: value for name, value in row.items() if "seconds" not in name} for row in rows]

    expected, rows = list(training(undisturbed := fresh())), []
    while len(rows) < 6:
        steps = training(model := fresh(), checkpoints=Checkpoints(tmp_path, CheckpointConfig(seconds=0)))
        done = list(islice(steps, 2))  # the second step's checkpoint is never written
        steps.close()
        rows += done if done[-1]["step"] == 6 else done[:1]
        assert len(list(tmp_path.iterdir())) == 1
    assert comparable(rows) == comparable(expected)
    torch.testing.assert_close(model.state_dict(), undisturbed.state_dict(), rtol=0, atol=0)


def test_a_long_step_is_saved_on_the_way_and_goes_on_without_new_problems(tmp_path):
    class Hurried(Checkpoints):
        calls = 0

        @property
        def deadline(self):
            self.calls += 1
            if self.calls > 1:
                raise KeyboardInterrupt
            return 0

    def train(checkpoints):
        model, config = small_model(), PolicyConfig(steps=1, problems=2, samples=3)
        runner = runner_for(model)
        runner.deterministic = False

        def advantages(step, groups):
            prompts.extend(group[0].task.prompt for group in groups)
            return [torch.zeros(s.loss_tokens) for s in sampled_segments(groups)], {}

        return list(train_policy(model, runner, problem, advantages, config, checkpoints=checkpoints))

    prompts = []
    with pytest.raises(KeyboardInterrupt):
        train(Hurried(tmp_path, CheckpointConfig()))
    assert checkpoint.progress(checkpoint.latest(tmp_path)) == Progress(step=0, drawn=2, in_step=True)
    assert train(Checkpoints(tmp_path, CheckpointConfig()))[0]["episodes"] == 6 and prompts == ["0", "1"]


def test_a_checkpoint_that_fails_leaves_the_one_before_and_a_damaged_one_is_named(tmp_path):
    checkpoints = Checkpoints(tmp_path, CheckpointConfig(seconds=0))
    list(training(small_model(), checkpoints=checkpoints, steps=2))
    with pytest.raises(RunError, match="No space left"), checkpoints.writing(Progress(2)):
        raise OSError(28, "No space left on device")
    latest = checkpoint.latest(tmp_path)
    assert checkpoint.progress(latest).step == 1
    (latest / "trainer/__0_0.distcp").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"trainer is damaged"):
        next(training(small_model(), checkpoints=checkpoints))
