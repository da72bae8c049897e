"""What each job does. A `Worker` is a plain class; `cluster` puts it in a Ray actor."""

import gc
import json
import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from k3rl import evaluation
from k3rl.chat import ChatFormat, Effort, load_chat
from k3rl.data.conversations import iter_conversations
from k3rl.env import Task
from k3rl.errors import Stopped
from k3rl.files import explaining_a_full_disk, read_lines, write_lines
from k3rl.model.base import LanguageModel
from k3rl.model.locate import adapter_base, locate
from k3rl.rollout import Episode, Runner
from k3rl.rollout.ledger import Ledger, play_with
from k3rl.seeds import derive
from k3rl.team import SOLO, Team
from k3rl.train import held_out
from k3rl.train.checkpoint import Checkpoints, progress
from k3rl.train.policy import PolicyConfig
from k3rl.train.recorder import Recorder
from k3rl.train.sft import SftConfig, train_sft
from k3rl.train.trainer import Metrics, load_weights
from k3rl_pipelines import cold_start, drafting, lineage
from k3rl_pipelines.export import save_export
from k3rl_pipelines.recipe import Recipe
from k3rl_pipelines.rundir import RunDirectory
from k3rl_pipelines.stages import Job
from k3rl_pipelines.teachers import open_reference, open_teachers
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
        self._team, self._start = SOLO, lineage.start(recipe, run)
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

    def _train(
        self,
        model: LanguageModel,
        steps: Iterable[Metrics],
        config: SftConfig | PolicyConfig,
        checkpoints: Checkpoints,
        measure: held_out.Measure | None,
        earliest: float = 0,
    ) -> Result:
        """Go through the `steps`, and leave `model` with the weights that are the job's result."""
        if measure:
            steps = held_out.evaluating(steps, config.steps, config.eval, measure, checkpoints, earliest)
        for metrics in steps:
            self._record(config.steps, metrics)
        if best := checkpoints.sound_best():
            load_weights(model, best)
        figures = held_out.figures_at(progress(best).step if best else config.steps, self.run.metrics(self._job))
        return {"steps": config.steps} | ({"held_out": figures} if figures else {})

    def _recorder(self, model: LanguageModel, chat: ChatFormat | None = None) -> Recorder:
        episodes, folder = self.recipe.tracking.episodes, self.run.samples(self._job)
        return Recorder(folder, model, chat, episodes, self._team, taught=self._job == "distill")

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
        recipe, config, start = self.recipe, self.recipe.sft, self.recipe.model.path or self.run.model("synth")
        # An adapter on random weights would learn little, so a new model's SFT is always in full.
        model, team = self.bench.open_to_train(start, adapter=recipe.model.path is not None), self._team
        chat, context = load_chat(start), min(recipe.rollout.max_context, model.context_length)
        data, left_out = cold_start.tokenized(cold_start.for_sft(recipe, self.run), chat, context, team)
        unseen, _ = cold_start.tokenized(iter_conversations(config.eval.data), chat, context, team)
        if data:
            steps = train_sft(model, data, config, derive("sft", recipe.seed), team, checkpoints := self._checkpoints())
            measure = held_out.loss_on(model, unseen, config.micro_batch_tokens, team) if unseen else None
            result = self._train(model, self._recorder(model).follow(steps, config.steps), config, checkpoints, measure)
        else:
            _log.warning("There is no verified data, so SFT leaves the model as it is.")
            result = {}
        self.bench.save(model, self.run.model("sft"))
        return result | {"conversations": len(data)} | left_out

    def _budgets(self, domain: str) -> Result:
        config, start, environment = self.recipe.budgets, self._start, self.bench.environments[domain]
        assert config
        play = play_with(self.bench.runner(self.bench.open_to_sample(start), load_chat(start)), verify=False)
        episodes = budget_episodes(
            environment, domain, config, self.recipe.seed, self.recipe.rollout.curriculum.lengths
        )
        played = self._ledger(config.problems * config.samples).played("sft", episodes, play)
        pool = measure_budgets(environment, played)
        self._write("problems.jsonl", ({"task": task.to_json(), "base": b, "usual": usual} for task, b, usual in pool))
        return {}

    def expert(self, domain: str, effort: Effort) -> Expert:
        recipe, rows = self.recipe, read_lines(self.run.path / f"budgets/{domain}/problems.jsonl")
        pool = [Budgeted(Task.from_json(r["task"]), r["base"], r["usual"]) for r in rows] if recipe.budgets else None
        return Expert(domain, effort, self.bench.environments[domain], pool, recipe.rl, recipe.seed, recipe.efforts)

    def policy(self, job: str) -> tuple[LanguageModel, Runner]:
        """The model that an RL or distillation job starts from, ready to train, and a runner on it."""
        chain, _, effort = job.rpartition("/")
        before = previous_effort(cast(Effort, effort), self.recipe.efforts) if chain else None
        model = self.bench.open_to_train(self.run.model(f"{chain}/{before}") if before else self._start, adapter=True)
        runner = self.bench.runner(model, load_chat(self._start))
        return model, replace(runner, separate=self.recipe.engine.separate)

    def _success(
        self, runner: Runner, config: PolicyConfig, cells: Sequence[tuple[str, Effort]]
    ) -> held_out.Measure | None:
        temperature, seed = self.recipe.eval.temperature, self.recipe.seed
        measure = held_out.success_on(runner, cells, config.eval.tasks, temperature, seed, self._team)
        return measure if config.eval.every else None

    def _save_policy(self, model: LanguageModel) -> None:
        """If the user's model is an adapter, that is what went on training, over its own base."""
        base = adapter_base(locate(self._start))
        named = str(base.resolve()) if isinstance(base, Path) else base
        self.bench.save(model, self.run.model(self._job), named or self._start)

    def _rl(self, domain: str, effort: Effort) -> Result:
        config, expert, checkpoints = self.recipe.rl, self.expert(domain, effort), self._checkpoints()
        model, runner = self.policy(self._job)
        reference = open_reference(self.bench, config.reference or self._start, model) if config.kl else None
        recorder, measure = self._recorder(model, runner.chat), self._success(runner, config, [(domain, effort)])
        steps = expert.train(model, runner, checkpoints, self._team, recorder.observe, reference)
        result = self._train(model, recorder.follow(steps, config.steps), config, checkpoints, measure, expert.settled)
        self._save_policy(model)
        return result

    def _distill(self) -> Result:
        recipe, config, checkpoints = self.recipe, self.recipe.distill, self._checkpoints()
        model, runner = self.policy(self._job)
        recorder, measure = self._recorder(model, runner.chat), self._success(runner, config, recipe.cells)
        with open_teachers(self.bench, lineage.teachers(recipe, self.run), model) as teachers:
            steps = train_student(
                model, runner, teachers, config, recipe.seed, self._team, checkpoints, recipe.cells, recorder.observe
            )
            result = self._train(model, recorder.follow(steps, config.steps), config, checkpoints, measure)
        self._save_policy(model)
        return result

    def _eval(self, who: str, domain: str) -> Result:
        recipe, config = self.recipe, self.recipe.eval
        efforts, teachers = [e for d, e in recipe.cells if d == domain], lineage.teachers(recipe, self.run)
        cells = {effort: self.bench.held_out(domain, effort, config.tasks) for effort in efforts}
        batches = [(str(effort), teachers[f"{domain}/{effort}"], episodes) for effort, episodes in cells.items()]
        if who != "experts":
            path = self._start if who == "sft" else self.run.model("distill")
            batches = [(who, path, [e for episodes in cells.values() for e in episodes])]
        chat, ledger = load_chat(self._start), self._ledger(sum(map(len, cells.values())))
        played: list[Episode] = []
        for name, path, episodes in batches:
            self.bench.engines.detach()
            gc.collect()  # a parallel model is a cycle of references, and would stay on its device
            model, is_own = self.bench.open_to_sample(path), path not in recipe.distill.teachers.values()
            runner = self.bench.runner(model, chat, self.bench.engines.open(model, self._team, drafts=is_own))
            played += ledger.played(name, episodes, play_with(runner, config.temperature))
            del model, runner  # or the next would be loaded beside this one
        rows = (
            {"task": e.task.id, "source": e.task.source, "effort": e.effort, "ending": e.ending, "score": e.score}
            | {"text": "\n\n".join(chat.decode(segment.tokens) for segment in e.trajectory.segments)}
            for e in played
        )
        self._write("episodes.jsonl", rows)
        return {"cells": {f"{domain}/{c}": evaluation.summarize([e for e in played if e.effort == c]) for c in cells}}

    def _draft(self) -> Result:
        # The job's rows of metrics are its updates, so this ledger records no progress.
        ledger = Ledger(self.run.played(self._job), self._team, self.recipe.deterministic, self._stop.is_set)
        record = partial(self._record, self.recipe.draft.steps)
        return drafting.make_draft(self.bench, self.run, ledger, self._checkpoints(), record)

    def _export(self) -> Result:
        if self._team.leads or self.recipe.parallel.shard:
            for folder, job in lineage.exports(self.recipe).items():
                gc.collect()
                source, out = lineage.model_of(self.recipe, self.run, job), self.run.path / folder
                save_export(self.bench.open_to_sample(source), self.recipe, self.run, job, out)
        return {}
