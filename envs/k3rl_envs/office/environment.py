"""Office tasks and their reward."""

import random
from datetime import date, timedelta
from typing import Annotated, Literal

from pydantic import Field

from k3rl.chat import Effort, Message
from k3rl.env import State, Task
from k3rl_envs.office.deliverable import matches
from k3rl_envs.office.exports import as_csv, export, plain, solution
from k3rl_envs.office.jobs import JOBS, Entry
from k3rl_envs.workspace import Workspace, calling

Kind = Literal["expenses", "receivables", "payroll", "stock"]
_ENTRIES = (4, 24, 60, 150, 400)
_RULES = (
    (2, "Rows with the same id are one entry, and void entries do not count."),
    (3, "Only entries of {month:%B %Y} count. Brackets mean a negative number."),
    (5, "corrections.csv replaces the values of entries; the last correction of an entry holds."),
)


class Office(Workspace):
    """Turn the exports in the sandbox into `out.csv`. They are longer and messier at each difficulty."""

    def __init__(
        self,
        difficulty: Annotated[int, Field(ge=1, le=5)] = 2,
        kinds: Annotated[tuple[Kind, ...], Field(min_length=1)] = ("expenses", "receivables", "payroll", "stock"),
    ) -> None:
        self.difficulty, self.kinds, self.max_turns = difficulty, kinds, 6 + 6 * difficulty

    def generate(self, rng: random.Random) -> Task:
        job, level = JOBS[kind := rng.choice(self.kinds)], self.difficulty
        month, first = date(rng.randrange(2019, 2026), rng.randint(1, 12), 1), rng.randrange(100, 9000)
        days = range(-6, 37) if level >= 3 else range(3 * level)
        while True:
            keys, entries = rng.sample(job.keys, 2 * level), []
            for id in range(first, first + _ENTRIES[level - 1]):
                day, void = month + timedelta(rng.choice(days)), level >= 2 and rng.random() < 0.15
                entries.append(Entry(id, day, rng.choice(keys), job.draw(rng), void))
            lookup, rows = job.expect(rng, [e for e in entries if not e.void and e.day.month == month.month], keys)
            if rows:
                break
        files = export(rng, job, entries, level) | ({f"{job.lookup}.csv": as_csv(lookup)} if lookup else {})
        rules = [rule.format(month=month) for least, rule in _RULES if level >= least]
        if level >= 4:
            files["rules.txt"], rules = "\n".join(rules) + "\n", []
        request = f"{job.request} Use {', '.join(sorted(files))}. Write out.csv with columns {', '.join(job.columns)}."
        expected = [list(map(plain, row)) for row in rows]
        data = {"kind": kind, "month": f"{month:%Y-%m}", "files": files, "expected": expected}
        return Task(" ".join([request, *rules]), data)

    def demonstrate(self, task: Task, effort: Effort, rng: random.Random) -> list[Message]:
        script = solution(JOBS[task.data["kind"]], self.difficulty, task.data["month"])
        return [
            calling("shell", command="head -n 3 *" if self.difficulty == 1 else "head -n 12 *; tail -n 2 *.csv"),
            calling("shell", command=f"python3 - > out.csv <<'END'\n{script}\nEND"),
            Message("assistant", "The table is in out.csv."),
        ]

    async def score(self, state: State, reply: Message) -> float:
        try:
            written = await (await state.sandbox()).read("out.csv")
        except OSError:
            return 0.0
        return float(matches(written, JOBS[state.task.data["kind"]].columns, state.task.data["expected"]))
