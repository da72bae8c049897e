"""The submission budget and the two verifiers."""

import random
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from k3rl.chat import Effort, Message
from k3rl.env import State, Task, tool
from k3rl_envs.autonomous.goals import SHOWN, fitter, make_task, solution
from k3rl_envs.workspace import Workspace, calling, clip, describe
from k3rl_sandbox import Result, SandboxDied, SandboxError, SandboxUnavailable

_PROGRAM = "solve.py"
_LARGEST = 2**17  # bytes
_READY = "ready\n"  # tells a program's failure from its sandbox's
_COMMAND = f"command -v python3 >/dev/null || exit 127; echo ready; exec python3 -I {_PROGRAM}"


class Autonomous(Workspace):
    """A verifier runs `solve.py` alone in a fresh sandbox. The expected outputs never enter any sandbox."""

    verifier_seconds = 10.0

    def __init__(
        self, difficulty: Annotated[int, Field(ge=1, le=5)] = 2, submissions: Annotated[int, Field(ge=1)] = 3
    ) -> None:
        self.difficulty, self.submissions, self.max_turns = difficulty, submissions, 8 * difficulty + 2 * submissions

    def generate(self, rng: random.Random) -> Task:
        while not (task := make_task(rng, self.difficulty, self.submissions)):
            pass
        return task

    def files(self, task: Task) -> Mapping[str, str]:
        return {_PROGRAM: ""}

    async def _program(self, state: State) -> bytes | None:
        try:
            program = await (await state.sandbox()).read(_PROGRAM)
        except OSError:
            return None
        return program if len(program) <= _LARGEST else None

    async def _verify(self, state: State, program: bytes, cases: list[list[str]]) -> tuple[list[str], str]:
        """A report of each failed case, and of what else went wrong."""
        box, stdin = await state.sandboxes.start(), "".join(f"{given}\n" for given, _ in cases).encode()
        try:
            await box.write(_PROGRAM, program)
            result = await box.run(_COMMAND, self.verifier_seconds, stdin)
        except SandboxDied:
            result = Result(1, _READY, "The machine went down.")
        finally:
            await box.close()
        if not result.stdout.startswith(_READY):
            if result.exit_code == 127:
                raise SandboxUnavailable("autonomous needs python3 in its sandbox. Use an image that has it.")
            raise SandboxError(f"The verifier did not start: {result.stderr.strip() or 'it timed out'}")
        lines, failures, fault = result.stdout.removeprefix(_READY).splitlines(), [], ""
        for number, (given, wanted) in enumerate(cases):
            got = " ".join(lines[number].split()) if number < len(lines) else None
            if got != wanted:
                failures.append(
                    f"input: {given}\nexpected: {wanted}\ngot: {'no line' if got is None else clip(got, 200)}"
                )
        if result.exit_code or result.timed_out or result.truncated:
            fault = describe(Result(result.exit_code, "", result.stderr, result.timed_out, result.truncated), 1000)
        elif any(map(str.strip, lines[len(cases) :])):
            fault = "There are more lines than inputs."
        return failures, fault

    @tool
    async def submit(self, state: State) -> str:
        """Run the public tests on solve.py, and see some that fail."""
        if (used := state.data.get("submitted", 0)) >= self.submissions:
            return "error: no submissions left"
        if (program := await self._program(state)) is None:
            return f"error: {_PROGRAM} must be a file of at most {_LARGEST} bytes"
        failures, fault = await self._verify(state, program, cases := state.task.data["public"])
        state.data["submitted"] = used + 1
        summary = (
            f"{len(cases) - len(failures)} of {len(cases)} passed. Submissions left: {self.submissions - used - 1}."
        )
        return "\n".join(filter(None, [summary, fault, *failures[:SHOWN]]))

    def demonstrate(self, task: Task, effort: Effort, rng: random.Random) -> list[Message]:
        """Where constants are lost, it submits the empty program, and fits them to the feedback."""
        turns = [calling("write", path=_PROGRAM, text=solution(task.data))]
        if lost := task.data["lost"]:
            turns[:0] = [calling("submit"), calling("shell", command=f"python3 - <<'END'\n{fitter(task.data)}END")]
        if self.submissions > bool(lost):
            turns.append(calling("submit"))
        return [*turns, Message("assistant", f"{_PROGRAM} is ready.")]

    async def score(self, state: State, reply: Message) -> float:
        if (program := await self._program(state)) is None:
            return 0.0
        failures, fault = await self._verify(state, program, state.task.data["hidden"])
        return float(not failures and not fault)
