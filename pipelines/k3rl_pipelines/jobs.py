"""What each job does. A `Worker` is a plain class; `cluster` puts it in a Ray actor."""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import torch

from k3rl import evaluation, synthesis
from k3rl.chat import EFFORTS, Conversation, Effort, load_chat, render
from k3rl.data.conversations import read_conversations
from k3rl.env import Task
from k3rl.errors import RunError
from k3rl.files import write_lines
from k3rl.model.base import LanguageModel
from k3rl.model.store import save_model
from k3rl.rollout import Episode, Runner
from k3rl.seeds import derive
from k3rl.team import SOLO, Team
from k3rl.train.checkpoint import Checkpoints
from k3rl.train.sft import train_sft
from k3rl.train.trainer import Metrics
from k3rl_pipelines.recipe import Recipe
from k3rl_pipelines.rundir import RunDirectory
from k3rl_pipelines.stages import Job
from k3rl_pipelines.workbench import Workbench
from k3rl_sandbox.pool import Call
from k3rl_teachers.budgets import Budgeted, measure_budgets
from k3rl_teachers.distill import train_student
from k3rl_teachers.experts import Expert, previous_effort
from k3rl_teachers.pool import TeacherPool

_log = logging.getLogger(__name__)
_CONVERSATIONS = "synth/conversations.jsonl"
Result = dict[str, Any]


def _read_lines(path: Path) -> list[dict[str, Any]]:
    with path.open() as file:
        return [json.loads(line) for line in file]


class Worker:
    def __init__(self, recipe: Recipe, run: RunDirectory, team: Team = SOLO, pool: Call | None = None) -> None:
        self.recipe, self.run, self.bench = recipe, run, Workbench(recipe, pool)
        self._whole_team = self._team = team
        self._job = ""

    def do(self, job: Job) -> Result:
        """Each member of a team calls this for a shared job; the leader's result is the job's."""
        self._team, self._job = self._whole_team if job.team else SOLO, job.name
        kept = self.run.metrics(job.name)  # of the steps before a checkpoint, whose time counts too
        started = time.time() - sum(row.get("rollout_seconds", 0) + row.get("update_seconds", 0) for row in kept)
        self.bench.team = self._team
        try:
            result = getattr(self, f"_{job.stage}")(*job.arguments)
        finally:
            self.bench.engines.close()
        return {"started": started, "seconds": time.time() - started, "steps": 0} | result

    def _record(self, total: int, metrics: Metrics) -> None:
        if self._team.leads:
            with self.run.metrics_file(self._job).open("a") as file:
                file.write(json.dumps(metrics | {"total": total, "time": time.time()}) + "\n")

    def _train(self, steps: Iterable[Metrics], total: int) -> Result:
        for metrics in steps:
            self._record(total, metrics)
        return {"steps": total}

    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self.run.checkpoints(self._job), self.recipe.checkpoint, self._team)

    def _counter(self, total: int) -> Callable[[Episode], None]:
        """A callback that records progress through `total` episodes, a hundred times at most."""
        finished = iter(range(1, total + 1))

        def count(_: Episode) -> None:
            if (step := next(finished)) % (total // 100 + 1) == 0 or step == total:
                self._record(total, {"step": step})

        return count

    def _synth(self) -> Result:
        recipe, bench, team = self.recipe, self.bench, self._team
        planned = {
            name: synthesis.plan_episodes(
                bench.environments[name], name, max(1, round(recipe.synth.tasks * domain.weight)), recipe.seed
            )
            for name, domain in recipe.domains.items()
        }
        own = {name: team.share(episodes) for name, episodes in planned.items()}
        count = self._counter(sum(map(len, own.values())))
        for name, episodes in own.items():
            environment, retries = bench.environments[name], recipe.rollout.sandbox_retries
            synthesis.play_demonstrations(environment, episodes, bench.sandboxes, count, retries)
        episodes = [episode for part in own.values() for episode in part]
        if (unplayed := [episode for episode in episodes if not episode.ending]) and recipe.model.path:
            bench.runner(bench.open(recipe.model.path), load_chat(recipe.model.path)).run(unplayed, on_finish=count)
        passed = team.gather([(e.seed, e.domain, [*e.earlier, e.conversation]) for e in episodes if e.success])
        passed.sort(key=lambda entry: entry[0])  # so that the data is the same for any number of workers
        kept = Counter(domain for _, domain, _ in passed)
        if team.leads:
            self._check_yield(kept, planned)
            conversations = [conversation for *_, contexts in passed for conversation in contexts]
            conversations += read_conversations(recipe.synth.extra_path) if recipe.synth.extra_path else []
            write_lines(self.run.path / _CONVERSATIONS, map(Conversation.to_json, conversations))
            if recipe.model.path is None:
                save_model(bench.new_model(conversations), self.run.model("synth"), training_state=True)
        return {"tried": {name: len(episodes) for name, episodes in planned.items()}, "kept": kept}

    def _check_yield(self, kept: Counter[str], planned: dict[str, list[Episode]]) -> None:
        for name, episodes in planned.items():
            if not (kept[name] or self.recipe.model.path or self.recipe.synth.extra_path):
                raise RunError(
                    f"No demonstration of {name} passed its verifier, and a new model cannot learn without any. "
                    "Define or mend the environment's `demonstrate`, or start from a trained model with model.path."
                )
            if kept[name] < len(episodes):
                _log.warning("%s: %d of %d solutions passed the verifier.", name, kept[name], len(episodes))

    def _sft(self) -> Result:
        recipe, start = self.recipe, self.recipe.model.path or self.run.model("synth")
        # An adapter on random weights would learn little, so a new model's SFT is always in full.
        model, chat = self.bench.open_to_train(start, adapter=recipe.model.path is not None), load_chat(start)
        rendered = [render(chat, Conversation.from_json(row)) for row in _read_lines(self.run.path / _CONVERSATIONS)]
        context = min(recipe.rollout.max_context, model.context_length)
        data = [segment for segment in rendered if len(segment.tokens) <= context]
        if (too_long := len(rendered) - len(data)) and self._team.leads:
            _log.warning("%d conversations exceed the context of %d tokens, and are left out.", too_long, context)
        if data:
            steps = train_sft(model, data, recipe.sft, derive("sft", recipe.seed), self._team)
            result = self._train(steps, recipe.sft.steps)
        else:
            _log.warning("There is no verified data, so SFT leaves the model as it is.")
            result = {}
        if self._team.leads:
            self.bench.save(model, self.run.model("sft"))
        return result | {"conversations": len(data), "too_long": too_long}

    def _budgets(self, domain: str) -> Result:
        config, sft = self.recipe.budgets, self.run.model("sft")
        runner = self.bench.runner(self.bench.open(sft), load_chat(sft))
        count = self._counter(config.problems * config.samples)
        pool = measure_budgets(runner, domain, config, self.recipe.seed, count)
        rows = ({"task": asdict(task), "base": base, "usual": usual} for task, base, usual in pool)
        write_lines(self.run.path / self._job / "problems.jsonl", rows)
        return {}

    def expert(self, domain: str, effort: Effort) -> Expert:
        rows = _read_lines(self.run.path / f"budgets/{domain}/problems.jsonl")
        pool = [Budgeted(Task(**row["task"]), row["base"], row["usual"]) for row in rows]
        return Expert(domain, effort, self.bench.environments[domain], pool, self.recipe.rl, self.recipe.seed)

    def policy(self, job: str) -> tuple[LanguageModel, Runner]:
        """The model that an RL or distillation job starts from, ready to train, and a runner on it."""
        chain, _, effort = job.rpartition("/")
        before = previous_effort(cast(Effort, effort)) if chain else None
        model = self.bench.open_to_train(self.run.model(f"{chain}/{before}" if before else "sft"), adapter=True)
        return model, self.bench.runner(model, load_chat(self.run.model("sft")))

    def _rl(self, domain: str, effort: Effort) -> Result:
        model, runner = self.policy(self._job)
        result = self._train(
            self.expert(domain, effort).train(model, runner, self._checkpoints()), self.recipe.rl.steps
        )
        self.bench.save(model, self.run.model(self._job), base=self.run.model("sft"))
        return result

    def _distill(self) -> Result:
        recipe, bench, sft = self.recipe, self.bench, self.run.model("sft")
        folders = {f"{d}/{e}": self.run.model(f"rl/{d}/{e}") for d in recipe.domains for e in EFFORTS}
        model, runner = self.policy(self._job)
        teachers: Any = bench.engines.teachers(folders) or TeacherPool(
            folders, lambda path: bench.open(path, torch.device("cpu")), bench.device
        )
        steps = train_student(model, runner, teachers, recipe.distill, recipe.seed, self._team, self._checkpoints())
        result = self._train(steps, recipe.distill.steps)
        if self._team.leads:
            bench.save(model, self.run.model("distill"), base=sft)
        return result

    def _eval(self, who: str, domain: str) -> Result:
        config, environment = self.recipe.eval, self.bench.environments[domain]
        cells = {
            e: evaluation.held_out_episodes(environment, domain, e, config.tasks, self.recipe.seed) for e in EFFORTS
        }
        everything = [episode for episodes in cells.values() for episode in episodes]
        batches: dict[str, Sequence[Episode]] = {f"rl/{domain}/{e}": episodes for e, episodes in cells.items()}
        if who != "experts":
            batches = {"sft" if who == "sft" else "distill": everything}
        chat, count = load_chat(self.run.model("sft")), self._counter(len(everything))
        for job, episodes in batches.items():
            runner = self.bench.runner(self.bench.open(self.run.model(job)), chat)
            runner.run(episodes, config.temperature, on_finish=count)
        rows = (
            {"task": e.task.id, "source": e.task.source, "effort": e.effort, "ending": e.ending, "score": e.score}
            | {"text": "\n\n".join(chat.decode(segment.tokens) for segment in e.trajectory.segments)}
            for e in everything
        )
        write_lines(self.run.path / self._job / "episodes.jsonl", rows)
        return {"cells": {f"{domain}/{effort}": evaluation.summarize(episodes) for effort, episodes in cells.items()}}

    def _export(self) -> Result:
        save_model(self.bench.open(self.run.model("distill")), self.run.path / "export")
        return {}
