"""Write a small site. It is built, then used in a real browser, then judged."""

import random
import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from k3rl.chat import Effort, Message, ToolCall
from k3rl.env import Attempt, Context, Environment, State, Task, tool
from k3rl_envs.judge import Judge, JudgeConfig
from k3rl_envs.web.browser import Chromium
from k3rl_envs.web.driver import BROWSERS
from k3rl_envs.web.widgets import WIDGETS

_PATH = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", re.ASCII)
_MOST_FILES, _MOST_CHARACTERS = 32, 200_000


class Web(Environment):
    """A small interactive site, checked in Chromium. Its files live in `state.data`, and run only in a sandbox."""

    agentic = needs_sandbox = True
    max_turns = 12

    def __init__(
        self,
        difficulty: Annotated[int, Field(ge=1, le=5)] = 2,
        judge: JudgeConfig | None = None,
        browser: str | None = None,
        cpu_seconds: Annotated[float, Field(gt=0)] = 20,
    ) -> None:
        self._difficulty, self._chromium = difficulty, Chromium([browser] if browser else BROWSERS, cpu_seconds)
        self.judge = Judge(judge) if judge else None

    def generate(self, rng: random.Random) -> Task:
        level = self._difficulty
        chosen = rng.sample(WIDGETS[:2] if level == 1 else WIDGETS, (1, 2, 2, 3, 5)[level - 1])
        widgets = [make(rng, level >= 3) for make in WIDGETS if make in chosen]
        html = "\n".join(widget.html for widget in widgets)
        script = "\n".join(["const $ = s => document.querySelector(s);", *(widget.script for widget in widgets)])
        files = {"index.html": f'<!doctype html>\n{html}\n<script src="app.js"></script>', "app.js": script}
        if level == 1:
            files = {"index.html": f"{html}<script>{script}</script>"}
        prompt = "Write a site, index.html, that needs no network." + "".join(f"\n- {w.brief}" for w in widgets)
        return Task(prompt, {"checks": [check for widget in widgets for check in widget.checks], "solution": files})

    async def reset(self, state: State) -> list[Message] | Context:
        self._chromium.require(state.sandboxes)
        state.data["files"] = {}
        return await super().reset(state)

    @tool
    def write(self, state: State, path: str, content: str) -> str:
        """Write a file of the site."""
        if len(path) > 100 or not _PATH.fullmatch(path := path.removeprefix("./")):
            return "error: give a relative path, such as index.html or js/app.js"
        files = state.data["files"] | {path: content.encode(errors="replace").decode()}
        if len(files) > _MOST_FILES or sum(map(len, files.values())) > _MOST_CHARACTERS:
            return f"error: a site may have {_MOST_FILES} files and {_MOST_CHARACTERS} characters"
        state.data["files"] = files
        return "ok"

    @tool
    async def build(self, state: State) -> str:
        """Build the site, and see its errors and text."""
        visit = await self._chromium.visit(state.sandboxes, state.data["files"])
        outcome = "failed: " + "; ".join(visit.faults) if visit.faults else f"built: {visit.text}"
        return "\n".join([outcome, *visit.errors]).encode(errors="replace").decode()

    def demonstrate(self, task: Task, effort: Effort, rng: random.Random) -> list[Message]:
        calls = [ToolCall("write", {"path": path, "content": text}) for path, text in task.data["solution"].items()]
        return [Message("assistant", tool_calls=calls), Message("assistant", "Done.")]

    async def score(self, state: State, reply: Message) -> float:
        files, checks = state.data["files"], state.task.data["checks"]
        visit = await self._chromium.visit(state.sandboxes, files, checks)
        if self.judge and visit.passed == len(checks):
            sources = [f"File {path}:\n{text}" for path, text in sorted(files.items())]
            state.evidence["work"] = "\n\n".join([f"The page shows: {visit.text}", *sources])
        return visit.passed / len(checks)

    async def rank(self, task: Task, attempts: Sequence[Attempt], usual_tokens: float) -> Sequence[float | None]:
        if not self.judge:
            return await super().rank(task, attempts, usual_tokens)
        brief = f"{task.prompt}\nEvery candidate works. Judge its design, its accessibility and its code."
        return await self.judge.rank(brief, attempts, usual_tokens)
