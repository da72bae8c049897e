"""Does jobs in this process, which may be a Ray actor or the one that was given `--local`."""

import threading
import time

from k3rl.errors import Stopped
from k3rl.files import explaining_a_full_disk
from k3rl.process import return_freed_memory
from k3rl.team import SOLO, Team
from k3rl_kernels import int16_products
from k3rl_pipelines.config.recipe import Recipe
from k3rl_pipelines.runs.directory import RunDirectory
from k3rl_pipelines.stages.context import Job, JobContext, Result
from k3rl_pipelines.stages.pipeline import Pipeline
from k3rl_pipelines.stages.worker import Worker
from k3rl_sandbox.pool import Call


class JobRunner:
    def __init__(self, recipe: Recipe, run: RunDirectory, pool: Call | None = None) -> None:
        self.run = run
        self.worker = Worker(recipe, pool)
        self.worker.engines.log_folder = run.path / "logs"
        self.pipeline = Pipeline(self.worker.recipe)
        self._stop = threading.Event()

    def stop(self) -> None:
        """From any thread: the job in hand, and any later one, saves what it can and raises `Stopped`."""
        self._stop.set()

    def context(self, job: Job, team: Team = SOLO) -> JobContext:
        self.worker.team = team
        return JobContext(job, self.run, self.worker, team, self._stop.is_set)

    def do(self, job: Job, team: Team = SOLO) -> Result:
        """Each rank calls this, on its main thread if it can. Rank 0's result is the job's."""
        earlier = self.run.metrics(job.name)  # the steps before the checkpoint that it resumes
        started = time.time() - sum(row.get("rollout_seconds", 0) + row.get("update_seconds", 0) for row in earlier)
        if team.any(self._stop.is_set()):
            raise Stopped("The job has stopped before it began.")
        stage = self.pipeline.stage_of(job)
        may_round = self.worker.recipe.model.int16_products and not stage.is_exact
        try:
            with explaining_a_full_disk(self.run.path), int16_products(may_round):
                result = stage.run(self.context(job, team))
        except BaseException:
            self.worker.engines.stop()
            raise
        self.worker.engines.close()
        return_freed_memory()
        return {"started": started, "seconds": time.time() - started, "steps": 0} | result
