"""What each job does. A `Worker` is a plain class; `cluster` puts it in a Ray actor."""

import gc
import json
import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any, cast

from k3rl import evaluation
from k3rl.chat import EFFORTS, Effort, load_chat
from k3rl.env import Task
from k3rl.errors import Stopped
from k3rl.files import explaining_a_full_disk, read_lines, write_lines
from k3rl.model.base import LanguageModel
from k3rl.rollout import Episode, Runner
from k3rl.rollout.ledger import Ledger, play_with
from k3rl.seeds import derive
from k3rl.team import SOLO, Team
from k3rl.train.checkpoint import Checkpoints
from k3rl.train.sft import train_sft
from k3rl.train.trainer import Metrics
from k3rl_pipelines import cold_start
from k3rl_pipelines.export import save_export
from k3rl_pipelines.recipe import Recipe
from k3rl_pipelines.rundir import RunDirectory
from k3rl_pipelines.stages import Job
from k3rl_pipelines.teachers import open_teachers
from k3rl_pipelines.workbench import Workbench
from k3rl_sandbox.pool import Call
from k3rl_teachers.budgets import Budgeted, budget_episodes, measure_budgets
from k3rl_teachers.distill import train_student
from k3rl_teachers.experts import Expert, previous_effort

_log = logging.getLogger(__name__)
Result = dict[str, Any]


class Worker:
    def __init__(self, recipe: Recipe, run: RunDirectory, pool: Call | None = None) -> None:
        self.recipe, self.run, self.bench = recipe, run, Workbench(recipe, pool)
        self._team = SOLO
        self._job, self._stop = "", threading.Event()

    def stop(self) -> None:
        """From any thread: the job in hand, and any later one, saves what it can and raises `Stopped`."""
        self._stop.set()

    def do(self, job: Job, team: Team = SOLO) -> Result:
        """Each member of the team calls this, on its main thread; the leader's result is the job's."""
        self._team, self._job = team, job.name
        kept = self.run.metrics(job.name)  # of the steps before a checkpoint, whose time counts too
        started = time.time() - sum(row.get("rollout_seconds", 0) + row.get("update_seconds", 0) for row in kept)
        self.bench.team = self._team
        if any(self._team.gather([self._stop.is_set()])):
            raise Stopped("The job has stopped before it began.")
        try:
            with explaining_a_full_disk(self.run.path):
                result = getattr(self, f"_{job.stage}")(*job.arguments)
        finally:
            self.bench.engines.close()
        return {"started": started, "seconds": time.time() - started, "steps": 0} | result

    def _record(self, total: int, metrics: Metrics) -> None:
        if self._team.leads:
            with self.run.metrics_file(self._job).open("a") as file:
                file.write(json.dumps(metrics | {"total": total, "time": time.time()}) + "\n")

    def _write(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        """Every member draws the rows, since that may be what plays their episodes."""
        if self._team.leads:
            write_lines(self.run.path / self._job / name, rows)
        else:
            deque(rows, maxlen=0)

    def _train(self, steps: Iterable[Metrics], total: int) -> Result:
        for metrics in steps:
            self._record(total, metrics)
        return {"steps": total}

    def _checkpoints(self) -> Checkpoints:
        folder, log = self.run.checkpoints(self._job), self.run.metrics_file(self._job)
        return Checkpoints(folder, self.recipe.checkpoint, self._team, self._stop.is_set, log)

    def _ledger(self, total: int) -> Ledger:
        """It records progress through `total` episodes, a hundred times at most."""
        shown = 0

        def show(finished: int) -> None:
            nonlocal shown
            if finished * 100 // total > shown * 100 // total:
                self._record(total, {"step": (shown := finished)})

        return Ledger(self.run.played(self._job), self._team, self.recipe.deterministic, self._stop.is_set, show)

    def _synth(self) -> Result:
        ledger = self._ledger(sum(cold_start.tasks_to_try(self.recipe).values()))
        return cold_start.synthesize(self.bench, self.run, ledger)

    def _sft(self) -> Result:
        recipe, start = self.recipe, self.recipe.model.path or self.run.model("synth")
        # An adapter on random weights would learn little, so a new model's SFT is always in full.
        model = self.bench.open_to_train(start, adapter=recipe.model.path is not None)
        context = min(recipe.rollout.max_context, model.context_length)
        data, too_long = cold_start.sft_data(self.run, load_chat(start), context)
        if too_long and self._team.leads:
            _log.warning("%d conversations exceed the context of %d tokens, and are left out.", too_long, context)
        if data:
            steps = train_sft(model, data, recipe.sft, derive("sft", recipe.seed), self._team, self._checkpoints())
            result = self._train(steps, recipe.sft.steps)
        else:
            _log.warning("There is no verified data, so SFT leaves the model as it is.")
            result = {}
        self.bench.save(model, self.run.model("sft"))
        return result | {"conversations": len(data), "too_long": too_long}

    def _budgets(self, domain: str) -> Result:
        config, sft, environment = self.recipe.budgets, self.run.model("sft"), self.bench.environments[domain]
        play = play_with(self.bench.runner(self.bench.open_to_sample(sft), load_chat(sft)), verify=False)
        episodes = budget_episodes(environment, domain, config, self.recipe.seed)
        played = self._ledger(config.problems * config.samples).played("sft", episodes, play)
        pool = measure_budgets(environment, played)
        self._write("problems.jsonl", ({"task": asdict(task), "base": b, "usual": usual} for task, b, usual in pool))
        return {}

    def expert(self, domain: str, effort: Effort) -> Expert:
        rows = read_lines(self.run.path / f"budgets/{domain}/problems.jsonl")
        pool = [Budgeted(Task(**row["task"]), row["base"], row["usual"]) for row in rows]
        return Expert(domain, effort, self.bench.environments[domain], pool, self.recipe.rl, self.recipe.seed)

    def policy(self, job: str) -> tuple[LanguageModel, Runner]:
        """The model that an RL or distillation job starts from, ready to train, and a runner on it."""
        chain, _, effort = job.rpartition("/")
        before = previous_effort(cast(Effort, effort)) if chain else None
        model = self.bench.open_to_train(self.run.model(f"{chain}/{before}" if before else "sft"), adapter=True)
        runner = self.bench.runner(model, load_chat(self.run.model("sft")))
        return model, replace(runner, separate=self.recipe.engine.separate)

    def _rl(self, domain: str, effort: Effort) -> Result:
        model, runner = self.policy(self._job)
        steps = self.expert(domain, effort).train(model, runner, self._checkpoints(), self._team)
        result = self._train(steps, self.recipe.rl.steps)
        self.bench.save(model, self.run.model(self._job), base=self.run.model("sft"))
        return result

    def _distill(self) -> Result:
        recipe, bench, sft = self.recipe, self.bench, self.run.model("sft")
        folders = {f"{d}/{e}": self.run.model(f"rl/{d}/{e}") for d in recipe.domains for e in EFFORTS}
        model, runner = self.policy(self._job)
        with open_teachers(bench, folders, model) as teachers:
            steps = train_student(model, runner, teachers, recipe.distill, recipe.seed, self._team, self._checkpoints())
            result = self._train(steps, recipe.distill.steps)
        bench.save(model, self.run.model("distill"), base=sft)
        return result

    def _eval(self, who: str, domain: str) -> Result:
        config, environment = self.recipe.eval, self.bench.environments[domain]
        cells = {
            e: evaluation.held_out_episodes(environment, domain, e, config.tasks, self.recipe.seed) for e in EFFORTS
        }
        batches = {f"rl/{domain}/{effort}": episodes for effort, episodes in cells.items()}
        if who != "experts":
            batches = {"sft" if who == "sft" else "distill": [e for episodes in cells.values() for e in episodes]}
        chat, ledger = load_chat(self.run.model("sft")), self._ledger(sum(map(len, cells.values())))
        played: list[Episode] = []
        for job, episodes in batches.items():
            gc.collect()  # a parallel model is a cycle of references, and would stay on its device
            runner = self.bench.runner(self.bench.open_to_sample(self.run.model(job)), chat)
            played += ledger.played(job.rpartition("/")[2], episodes, play_with(runner, config.temperature))
        rows = (
            {"task": e.task.id, "source": e.task.source, "effort": e.effort, "ending": e.ending, "score": e.score}
            | {"text": "\n\n".join(chat.decode(segment.tokens) for segment in e.trajectory.segments)}
            for e in played
        )
        self._write("episodes.jsonl", rows)
        return {"cells": {f"{domain}/{c}": evaluation.summarize([e for e in played if e.effort == c]) for c in cells}}

    def _export(self) -> Result:
        if self._team.leads or self.recipe.parallel.shard:
            model = self.bench.open_to_sample(self.run.model("distill"))
            save_export(model, self.recipe, self.run, "distill", self.run.path / "export")
        return {}
