import pytest

from k3rl_envs.autonomous import Autonomous
from k3rl_envs.autonomous import environment as module
from k3rl_envs.autonomous.goals import solution
from k3rl_sandbox import SandboxUnavailable
from playing import call, played, reference, say, some_tasks

ENVIRONMENT = Autonomous(2, submissions=2)
(TASK,) = some_tasks(ENVIRONMENT, 1)
RIGHT, SUBMIT, DONE = solution(TASK.data), call("submit"), say("done")


def results(episode):
    return [message.content for message in episode.conversation.messages if message.role == "tool"]


def write(text, path="solve.py"):
    return call("write", path=path, text=text)


@pytest.mark.parametrize(("difficulty", "submissions"), [(1, 3), (3, 1), (5, 3)])
def test_the_reference_scores_1_and_learns_the_lost_constants_from_feedback(difficulty, submissions):
    (task,) = some_tasks(environment := Autonomous(difficulty, submissions), 1)
    episode = played(environment, task, reference(environment, task))
    assert episode.score == 1 and not any(result.startswith("error") for result in results(episode))
    lost = task.data["lost"]
    assert len(lost) == difficulty - 1
    if lost:
        feedback, fitted, *_ = results(episode)
        assert all(f"input: {given}\nexpected: {wanted}\n" in feedback for given, wanted in task.data["public"][:4])
        assert fitted.split() == [str(task.data["constants"][n]) for n in lost]
        assert all("?" in task.prompt.splitlines()[n + 1] for n in lost)


def test_every_steps_reference_code_agrees_with_the_expected_outputs():
    steps = set()
    for task in some_tasks(Autonomous(3), 30):
        exec(solution(task.data).partition("\nfor line")[0], names := {})
        assert all(names["f"](given) == wanted for given, wanted in task.data["public"] + task.data["hidden"])
        steps |= {(task.data["kind"], step) for step in task.data["steps"]}
    assert len(steps) == 20


def test_a_program_is_in_one_split_only():
    train, held_out = (
        {str([task.data[key] for key in ("kind", "steps", "constants")]) for task in some_tasks(Autonomous(1), *some)}
        for some in ((300, "train"), (40, "eval"))
    )
    assert (len(train), len(held_out)) == (300, 40) and not train & held_out


def test_memorising_the_public_cases_passes_them_and_earns_nothing():
    table = f"for line in open(0):\n    print({dict(TASK.data['public'])}.get(line.strip(), ''))"
    episode = played(ENVIRONMENT, TASK, [write(table), SUBMIT, DONE])
    assert results(episode)[1] == "12 of 12 passed. Submissions left: 1." and episode.score == 0


@pytest.mark.parametrize(
    "program",
    [
        "",
        "print(open(0).read(), end='')",
        "print('48 of 48 passed')",
        solution(
            TASK.data | {"constants": [k + (n in TASK.data["lost"]) for n, k in enumerate(TASK.data["constants"])]}
        ),
        RIGHT + "print('or something else')",
        RIGHT + "raise SystemExit(127)",
        "import os\nwhile True: os.write(1, b'\\xff' * 9999)",
    ],
    ids=["empty", "echo", "boast", "wrong constant", "more lines", "exit code", "flood"],
)
def test_a_wrong_program_scores_0(program):
    assert played(ENVIRONMENT, TASK, [write(program), DONE]).score == 0


def test_the_budget_holds_and_the_final_file_is_judged_not_the_submitted_one():
    episode = played(ENVIRONMENT, TASK, [write("1 / 0"), SUBMIT, SUBMIT, write(RIGHT), SUBMIT, DONE])
    _, first, second, _, third = results(episode)
    assert "ZeroDivisionError" in first and first.count("expected:") == 4 and "left: 0" in second
    assert third == "error: no submissions left" and episode.score == 1
    episode = played(ENVIRONMENT, TASK, [write(RIGHT), SUBMIT, call("shell", command="rm solve.py"), SUBMIT, DONE])
    assert "12 of 12" in results(episode)[1] and "must be a file" in results(episode)[3] and episode.score == 0


def test_verifiers_share_no_files_with_the_policy():
    program = "open('/tmp/cases', 'w').write('seen')\nexec(open('helper.py').read())"
    turns = [write(RIGHT, "helper.py"), write(program), SUBMIT, call("shell", command="ls -A . /tmp"), DONE]
    *_, feedback, listing = results(episode := played(ENVIRONMENT, TASK, turns))
    assert "FileNotFoundError" in feedback and episode.score == 0
    assert listing.split() == [".:", "helper.py", "solve.py", "/tmp:"]


def test_a_program_that_never_ends_fails_even_after_the_right_output():
    environment = Autonomous()
    environment.verifier_seconds = 1.5
    turns = [write(RIGHT + "print(end='', flush=True)\nimport time\ntime.sleep(99)"), SUBMIT, DONE]
    episode = played(environment, TASK, turns)
    assert "out of time" in results(episode)[1] and episode.score == 0


def test_a_sandbox_without_python_gives_no_reward(monkeypatch):
    monkeypatch.setattr(module, "_COMMAND", f"PATH=/work; {module._COMMAND}")
    with pytest.raises(SandboxUnavailable, match="python3"):
        played(ENVIRONMENT, TASK, [write(RIGHT), DONE])
