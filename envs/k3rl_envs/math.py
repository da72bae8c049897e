"""A user's question and answer files, as an environment."""

import asyncio
import random
import re
from collections.abc import Iterator
from pathlib import Path

from k3rl.chat import Effort, Message
from k3rl.data.qa import read_problems
from k3rl.env import Environment, Split, State, Task
from k3rl.seeds import derive
from k3rl_envs.verifiers.math import gold_answer, verify_math

_CALCULATION = re.compile(r"<<(.*?)>>")  # GSM8K's calculator notes


class Math(Environment):
    """A training question that is also held out is left out of training."""

    def __init__(self, train: Path | None, held_out: Path) -> None:
        evaluation = read_problems(held_out)
        training = read_problems(train) if train else []
        questions = {problem.question for problem in evaluation}
        fresh = [problem for problem in training if problem.question not in questions]
        self.overlap = len(training) - len(fresh)
        self._problems = {"train": fresh, "eval": evaluation}

    def tasks(self, split: Split, seed: int) -> Iterator[Task]:
        problems = self._problems[split]
        for question, answer in random.Random(derive(split, seed)).sample(problems, len(problems)):
            yield Task(question, {"answer": answer})

    def demonstrate(self, task: Task, effort: Effort, rng: random.Random) -> list[Message] | None:
        """The row's worked solution: in full at max effort, then with less and less prose around its sums."""
        answer = task.data["answer"]
        gold, working = gold_answer(answer), answer.rpartition("####")[0] or answer
        if len(working) < len(gold) + 12:
            return None
        lines = working.strip().splitlines()
        terse = {"max": 0, "high": (len(lines) + 1) // 2, "low": len(lines)}[effort]
        lines[:terse] = [", ".join(_CALCULATION.findall(line)) or line for line in lines[:terse]]
        final = f"The answer is {gold}." if re.fullmatch(r"-?[\d,.]+", gold) else f"The answer is \\boxed{{{gold}}}."
        return [Message("assistant", final, _CALCULATION.sub("", "\n".join(lines)))]

    async def score(self, state: State, reply: Message) -> float:
        return await asyncio.to_thread(verify_math, reply.content, state.task.data["answer"])
