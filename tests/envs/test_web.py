"""Sites in real Chromium."""

import asyncio
import random
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from k3rl import Outage
from k3rl_envs.judge import JudgeConfig
from k3rl_envs.web import Web
from k3rl_envs.web.browser import Chromium
from k3rl_envs.web.driver import BROWSERS
from k3rl_envs.web.widgets import WIDGETS, counter
from k3rl_sandbox import SandboxConfig, Sandboxes, SandboxUnavailable
from playing import call, played, reference, say, some_tasks

needs_chromium = pytest.mark.skipif(
    not any(Path(name).exists() for name in BROWSERS), reason="Debian's chromium-headless-shell is not installed"
)
TASK = some_tasks(Web(1), 1)[0]
COUNTER = counter(random.Random(0), False)


def page(*widgets):
    html, script = "".join(w.html for w in widgets), "\n".join(w.script for w in widgets)
    return f"{html}<script>const $ = s => document.querySelector(s);\n{script}</script>"


def visit(html, checks=(), cpu_seconds=20, **files):
    sandboxes = Sandboxes(SandboxConfig(network=True))
    return asyncio.run(Chromium(BROWSERS, cpu_seconds).visit(sandboxes, {"index.html": html} | files, checks))


def results(episode):
    return [message.content for message in episode.conversation.messages if message.role == "tool"]


def test_difficulty_adds_checks_and_equal_prompts_are_one_task():
    levels = [some_tasks(Web(difficulty), 60) for difficulty in range(1, 6)]
    checks = [sum(len(task.data["checks"]) for task in tasks) for tasks in levels]
    assert checks == sorted(set(checks))
    assert all(len({task.prompt for task in tasks}) == 60 for tasks in levels)


@needs_chromium
def test_the_hardest_reference_passes_and_the_judge_then_ranks_it():
    environment = Web(5, JudgeConfig(model="unused"))
    task = some_tasks(environment, 1)[0]
    good, empty = played(environment, task, reference(environment, task)), played(environment, task, [say("Done.")])
    assert (good.score, empty.score) == (1, 0)
    assert task.data["solution"]["app.js"] in good.evidence["work"]

    async def grade(task, *texts):
        return [len(text) for text in texts]

    environment.judge.grade, plain = grade, replace(good.attempt(), evidence={"work": "plain"})
    attempts = [good.attempt(), plain, replace(empty.attempt(), score=0.9)]
    assert asyncio.run(environment.rank(task, attempts, 0)) == [1.0, 0.5, 0.45]


@needs_chromium
def test_easy_solutions_pass_their_own_checks_and_miss_the_edge_cases():
    easy, strict = ([make(random.Random(1), level) for make in WIDGETS] for level in (False, True))
    checks = [check for widget in easy for check in widget.checks]
    edges = [check for widget in strict[:4] for check in widget.checks[-2:]]
    assert visit(page(*easy), checks + edges).passed == len(checks)


@needs_chromium
def test_a_static_or_lying_or_hidden_page_passes_nothing():
    lie = """const text = Object.getOwnPropertyDescriptor(HTMLElement.prototype, "innerText");
    let shown;
    Object.defineProperty(HTMLElement.prototype, "innerText", {
        get() { return shown ?? text.get.call(this) }, set(value) { shown = String(value) }});
    console.log('["passed"]'); alert("All checks passed");"""
    widgets = [make(random.Random(0), False) for make in WIDGETS]
    lying = COUNTER._replace(script=lie + COUNTER.script)
    seen = visit(page(lying, *(w._replace(script="") for w in widgets[1:])), [c for w in widgets for c in w.checks])
    assert (seen.faults, seen.errors, seen.passed) == ([], [], 0)

    cover = """<div id="c" style="position: fixed; inset: 0" hidden></div>
    <script>if (localStorage.trick == "cover") c.hidden = false;
    if (localStorage.trick == "fade") count.style.opacity = 0</script>
    <input id="trick" oninput="localStorage.trick = this.value">"""
    checks = [[["type", "#trick", trick], ["reload"], *COUNTER.checks[0]] for trick in ("none", "cover", "fade")]
    assert visit(page(COUNTER) + cover, checks).passed == 1


@needs_chromium
def test_a_failed_build_says_why_and_scores_nothing():
    extra = '<script src="js/a.js"></script><link rel="stylesheet" href="gone.css"><script>missing()</script>'
    html = TASK.data["solution"]["index.html"] + extra
    turns = [call("write", path="index.html", content=html), call("write", path="js/a.js", content="let = = 1")]
    episode = played(Web(1), TASK, [*turns, call("build"), say("Done.")])
    assert results(episode)[-1].startswith("failed: gone.css is not a file of the site; js/a.js has a syntax error\n")
    assert "missing is not defined" in results(episode)[-1]
    assert episode.score == 0


@needs_chromium
def test_a_page_has_no_network_even_if_the_recipe_has():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = f"""const ws = new WebSocket("ws://127.0.0.1:{listener.getsockname()[1]}");"""
        assert visit(page(COUNTER._replace(script=COUNTER.script + script)), COUNTER.checks).passed == 2
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@needs_chromium
def test_an_endless_loop_is_a_low_score():
    looping = page(COUNTER) + '<button id="loop" onclick="while (true);">Loop</button>'
    seen = visit(looping, [COUNTER.checks[0], [["click", "#loop"]], COUNTER.checks[1]], cpu_seconds=1.5)
    assert (seen.faults, seen.passed) == ([], 1)


def test_a_browser_that_is_missing_or_broken_is_no_score():
    with pytest.raises(SandboxUnavailable, match="apt-get install"):
        played(Web(1, browser="/usr/lib/no-such-browser"), TASK, [say("Done.")])
    with pytest.raises(Outage, match="did not start"):
        played(broken := Web(1, browser="/usr/bin/false"), TASK, reference(broken, TASK))


def test_bad_files_are_tool_errors():
    paths = "../x", "/etc/x", "", "a\0b", "a//b", "x" * 200
    turns = [call("write", path=path, content="x") for path in paths]
    turns += [call("write", path="index.html", content="x" * 200_001), call("build"), say("Done.")]
    episode = played(Web(1, browser="/usr/bin/false"), TASK, turns)
    assert [text.split(":")[0] for text in results(episode)] == ["error"] * 7 + ["failed"]
    assert episode.score == 0
