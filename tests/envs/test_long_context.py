import asyncio
import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3rl import InputError
from k3rl.rollout import Episode
from k3rl_envs.authoring import check_environment
from k3rl_envs.long_context import LongContext
from k3rl_envs.registry import Source, load_environment
from k3rl_sandbox import Sandboxes
from playing import played, reference, say, some_tasks
from scripted import CHAT, scripted_runner


def prompt_of(environment, task, **changes):
    vars(state := environment.new_state(task, Sandboxes())).update(changes)
    (message,) = asyncio.run(environment.reset(state))
    return message.content


def read(prompt, part=slice(None), stale=False):
    """The answer from the text alone, or from a part of its lines; and the numbers of the lines that gave it."""
    register, question = prompt.split("\n\n")
    hops, name = re.match(r"Go up (\d) bosses from (\w+)", question).groups()
    lines, used = list(enumerate(line.rstrip(".").split() for line in register.splitlines()))[part], []
    bosses = {words[0]: (n, words[-1]) for n, words in lines[:: -1 if stale else 1] if words[1] == "reports"}
    for _ in range(int(hops)):
        number, name = bosses.get(name, (0, None))
        used.append(number)
    signs = {"gains": 1, "loses": -1}
    changes = {n: signs[words[1]] * int(words[2]) for n, words in lines if words[0] == name and words[1] in signs}
    return sum(changes.values()), [n / len(lines) for n in (*used, *changes)]


@settings(max_examples=10)
@given(st.integers(0, 999), st.integers(1, 5), st.integers(4000, 8000), st.sampled_from([1, 3.7]))
def test_the_text_fills_its_length_and_gives_the_answer_from_both_ends(seed, difficulty, length, characters):
    environment = LongContext(length, difficulty)
    task = next(environment.tasks("train", seed))
    prompt = prompt_of(environment, task, tokens_in=(tokens_in := lambda text: int(len(text) / characters)))
    answer, places = read(prompt)
    assert 0.8 * length < tokens_in(prompt) <= length - 256
    assert min(places) < 1 / 4 and max(places) >= 3 / 4 and len(places) == 2 * difficulty + 3
    assert reference(environment, task)[0].content == f"Answer: {answer}"


def test_no_shortcut_gives_the_answer():
    environment, right = LongContext(3000), Counter()
    for task in some_tasks(environment, 60):
        answer, _ = read(prompt := prompt_of(environment, task))
        half = prompt.count("\n") // 2
        guesses = {"superseded": read(prompt, stale=True), "no hop": read(prompt.replace("Go up 3", "Go up 0"))}
        guesses |= {n: read(prompt, slice(n * half // 2, n * half // 2 + half)) for n in range(3)}
        right.update([answer, *(name for name, (guess, _) in guesses.items() if guess == answer)])
    assert max(right.values()) <= 3 and not right["superseded"]


def test_a_task_is_small_and_the_same_at_any_length():
    short, long = (some_tasks(load_environment("long-context", options={"length": n}), 1)[0] for n in (2048, "1M"))
    assert short.id == long.id and short.at(2**20) == long and len(json.dumps(long.to_json())) < 200


@pytest.mark.parametrize(
    ("reply", "score"),
    [("Answer: N", 1), ("It is 3 + 4.\n**Answer:** N.", 1), ("N", 1), ("Answer: 7 or N", 0), ("Answer: N0", 0)],
)
def test_only_one_right_number_scores(reply, score):
    (task,) = some_tasks(environment := LongContext(2048), 1)
    answer = read(prompt_of(environment, task))[0]
    assert played(environment, task, [say(reply.replace("N", str(answer)))]).score == score


def test_an_episode_is_measured_in_the_models_tokens_and_refused_if_it_cannot_fit():
    (task,) = some_tasks(environment := LongContext(8192), 1)
    runner = scripted_runner(lambda _: CHAT.reply(reference(environment, task)[0]), {"d": environment})
    runner.run([episode := Episode("d", task, "max")])
    assert episode.success and 0.98 * 7680 <= episode.trajectory.current.loss_mask.index(True) <= 7680
    for length, message in (8193, r"rollout\.max_context"), (600, r"does not fit in 600 tokens.*options\.length"):
        with pytest.raises(InputError, match=message):
            runner.run([Episode("d", task.at(length), "max")])


def test_no_check_finds_a_fault():
    checks = ["reference", "empty", "echo", "resume", "overlap"]
    assert not [f for f in check_environment(Source(env="long-context"), 2, checks) if f.problem]
