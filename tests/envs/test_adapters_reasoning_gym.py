import importlib.util

import pytest

from k3rl import InputError
from k3rl_envs.adapters import gym_scorer
from k3rl_envs.registry import load_environment
from playing import played, reference, say, some_tasks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("reasoning_gym"), reason="needs the adapters extra")


def gym(dataset, **options):
    return load_environment("reasoning-gym", options={"dataset": dataset} | options)


def score(environment, task, answer):
    return played(environment, task, [say(f"<answer>{answer}</answer>")]).score


@pytest.mark.parametrize("dataset", ["chain_sum", "graph_color", "propositional_logic", "rearc"])
def test_the_gold_answer_scores_one_and_wrong_ones_do_not(dataset):
    (task,) = some_tasks(environment := gym(dataset, difficulty=1), 1)
    assert played(environment, task, reference(environment, task)).score == 1
    assert all(score(environment, task, wrong) < 0.5 for wrong in ("", "-99999", "[[", "\0é", task.prompt[:-30]))


def test_only_the_last_answer_counts():
    (task,) = some_tasks(environment := gym("chain_sum"), 1)
    right, wrong = f"<answer>{task.data['answer']}</answer>", "<answer>0.5</answer>"
    replies = (wrong + right, right + wrong, task.data["answer"])
    assert [played(environment, task, [say(text)]).score for text in replies] == [1, 0, 1]


def test_no_seed_trains_on_a_held_out_question():
    environment = gym("chain_sum", config={"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1})
    held_out = [task.prompt for task in environment.tasks("eval", 0)]
    train = [task.prompt for task in environment.tasks("train", 1)]
    assert 10 < len(held_out) < len(train) and len({*held_out, *train}) == len(held_out) + len(train) <= 200
    assert some_tasks(environment, 5) == some_tasks(environment, 5)


def test_difficulty_follows_the_curriculum():
    easy, hard = (sum(len(t.prompt) for t in some_tasks(gym("chain_sum", difficulty=d), 20)) for d in (1, 4))
    assert easy < hard


@pytest.mark.parametrize("dataset", sorted(gym_scorer.LISTS | gym_scorer.FORMULAS))
def test_an_answer_is_never_run_as_code(dataset, tmp_path):
    config = {"n": 4, "min_remove": 1, "max_remove": 2} if dataset == "n_queens" else {}
    (task,) = some_tasks(environment := gym(dataset, config=config), 1)
    assert played(environment, task, reference(environment, task)).score == 1
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    assert score(environment, task, code) == 0 and not (tmp_path / "ran").exists()
    gym_scorer.create(dataset, config, None, 0, 1).score_answer(code, task.data)
    assert (tmp_path / "ran").exists()  # as it would without the adapter


def test_a_formula_cannot_make_sympy_do_the_work():
    (task,) = some_tasks(environment := gym("simple_integration"), 1)
    integrand, variable = (task.data["metadata"][key] for key in ("integrand", "variable"))
    assert score(environment, task, f"integrate({integrand}, {variable})") == 0
    (task,) = some_tasks(environment := gym("countdown"), 1)
    unused = "+".join(map(str, task.data["metadata"]["numbers"]))
    assert score(environment, task, f"({unused})*(x-x)" + "+x/x" * task.data["metadata"]["target"]) == 0


def test_a_huge_computation_scores_zero_and_the_next_answer_is_scored(monkeypatch):
    (task,) = some_tasks(environment := gym("countdown"), 1)
    with monkeypatch.context() as patch:
        patch.setattr(gym_scorer, "CPU_SECONDS", 0.2)
        assert score(environment, task, "9**9**9**9") == 0
    assert score(environment, task, task.data["answer"]) == 1


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("chainsum", {}, "Did you mean 'chain_sum'"),
        ("chain_sum", {"config": {"terms": 3}}, "terms"),
        ("chain_sum", {"config": {"min_terms": 0}}, "min_terms"),
        ("chain_sum", {"config": {"seed": 1}}, "the run sets seed"),
        ("codeio", {}, "model-written code"),
        ("composite", {}, "mix"),
    ],
)
def test_bad_options(dataset, options, message):
    with pytest.raises(InputError, match=message):
        some_tasks(gym(dataset, **options), 1)
