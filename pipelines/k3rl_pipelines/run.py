"""`k3rl run`: check everything, then run the unfinished jobs stage by stage."""

from pathlib import Path
from typing import Any

from rich.console import Console

from k3rl.errors import InputError
from k3rl.tracking import Tracker
from k3rl_pipelines import preflight
from k3rl_pipelines.cluster import Cluster, local_cluster
from k3rl_pipelines.monitor import Monitor
from k3rl_pipelines.recipe import Recipe
from k3rl_pipelines.report import build_report, write_report
from k3rl_pipelines.rundir import RunDirectory
from k3rl_pipelines.stages import Job, all_jobs


def _unfinished(recipe: Recipe, run: RunDirectory, stages: list[str]) -> list[Job]:
    jobs = [job for job in all_jobs(recipe) if job.stage in stages and not run.is_done(job.name)]
    for job in jobs:
        for need in job.needs:
            if not run.is_done(need) and all(other.name != need for other in jobs):
                raise InputError(f"{job.stage} needs {need}, which has not run in {run.path}. Use --until {job.stage}.")
    redone = {job.name for job in jobs}
    for job in all_jobs(recipe):
        if run.is_done(job.name) and (gone := redone.intersection(job.needs)):
            raise InputError(f"{run.path / job.name} was made from {min(gone)}, which is gone. Delete it too.")
    return jobs


def _run_jobs(waiting: list[Job], run: RunDirectory, cluster: Cluster, monitor: Monitor) -> None:
    while waiting or cluster.running:
        stage = (cluster.running or waiting)[0].stage
        for job in list(waiting):
            if job.stage == stage and all(map(run.is_done, job.needs)) and cluster.has_room(job):
                waiting.remove(job)
                kept = run.rewind(job.name)
                cluster.submit(job)
                monitor.start(job, kept)
        for job, result in cluster.collect(timeout=0.5).items():
            run.finish(job.name, result)
            monitor.finish(job)
        monitor.poll()


def run_recipe(recipe: Recipe, out: Path, stages: list[str], console: Console) -> dict[str, Any]:
    """Returns the report, as written to `out/report.json`."""
    recipe = recipe.resolved()
    run, sandboxed = RunDirectory(out), preflight.check_environments(recipe)
    settings = preflight.identity(recipe)
    run.check(settings)
    if _unfinished(recipe, run, stages):
        for environment in sandboxed:
            preflight.check_sandbox(recipe.sandbox, environment)
        preflight.check_model(recipe)
    with run.open(recipe, settings):
        if jobs := _unfinished(recipe, run, stages):
            _run_tracked(recipe, run, jobs, console)
        else:
            console.print(f"Nothing to do: these stages have finished in {run.path}.", markup=False, soft_wrap=True)
            if not (run.path / "report.json").exists():
                write_report(recipe, run)
        return build_report(recipe, run)


def _run_tracked(recipe: Recipe, run: RunDirectory, jobs: list[Job], console: Console) -> None:
    tracker, status = Tracker(run.path, recipe.tracking, recipe.flat()), "FAILED"
    monitor = Monitor(run, tracker, console)
    (run.path / "report.json").unlink(missing_ok=True)  # so that a killed run leaves no outdated one
    tracker.set_status("", "RUNNING")
    try:
        monitor.catch_up(job for job in all_jobs(recipe) if run.is_done(job.name))
        with local_cluster(recipe, run) as cluster, monitor.bars:
            _run_jobs(jobs, run, cluster, monitor)
        for file in write_report(recipe, run):
            tracker.attach(file)
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        monitor.abandon(status)
        tracker.set_status("", status)
        tracker.close(60 if status == "FINISHED" else 5)
