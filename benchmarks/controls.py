"""Controls for a finished run of `tiny`: would its gains have come anyway?

python benchmarks/controls.py runs/learning/seed0 [WORKERS]
"""

import json
import math
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, cast

from learning import DOMAINS, kept_gain, mean, run_measured

from k3rl.chat import load_chat
from k3rl.evaluation import held_out_episodes, summarize
from k3rl.process import tune_process
from k3rl.rollout import Group
from k3rl.train.loop import PolicyLoop
from k3rl_pipelines.recipes import load_recipe
from k3rl_pipelines.runs.directory import RunDirectory
from k3rl_pipelines.stages.budgets import BudgetsStage
from k3rl_pipelines.stages.pipeline import Pipeline
from k3rl_pipelines.stages.worker import Worker
from k3rl_teachers.experts import Expert


class ShuffledExpert(Expert):
    """Each group's rewards are dealt out among its members at random."""

    def rewards(self, step: int, group: Group) -> list[float]:
        return random.Random(group[0].seed).sample(super().rewards(step, group), len(group))


def max_effort_cell(run: Path, seed: int, domain: str, model_path: Path, shuffled_rl: bool) -> dict[str, Any]:
    tune_process(1)
    recipe = load_recipe("tiny", [f"seed={seed}"])
    worker = Worker(recipe)
    model = worker.open(model_path, masters=True)
    runner = worker.runner(model, load_chat(model_path))
    if shuffled_rl:
        problems = cast(BudgetsStage, Pipeline(recipe).stages["budgets"]).problems(domain, RunDirectory(run))
        expert = ShuffledExpert(domain, "max", worker.environments[domain], problems, recipe.rl_of(domain), seed)
        list(PolicyLoop(model, runner, expert, expert.config).steps())
    episodes = held_out_episodes(runner.environments[domain], domain, "max", recipe.eval.tasks, seed)
    runner.run(episodes)
    return summarize(episodes)


def train_from_sft(run: Path, name: str, stage: str, *settings: str) -> Path:
    """Run one stage of `tiny` on `run`'s SFT model, in a folder beside it. Returns the model that it makes."""
    out = run.with_name(f"{run.name}-{name}")
    run_measured(["tiny", f"stages=[{stage}]", f"model.path={run / 'sft/model'}", *settings, "--until", stage], out)
    return out / stage / "model"


def wrong_teachers(run: Path) -> dict[str, str]:
    """Each domain gets the experts of the one before it."""
    return {
        f"{domain}/{effort}": str(run / "rl" / DOMAINS[number - 1] / effort / "model")
        for number, domain in enumerate(DOMAINS)
        for effort in ("max", "high", "low")
    }


def main() -> None:
    run = Path(sys.argv[1]).resolve()
    report = json.loads((run / "report.json").read_text())
    seed = json.loads((run / "run.json").read_text())["settings"]["seed"]
    sft, rl = report["stages"]["sft"], report["stages"]["rl"]

    workers = int(sys.argv[2]) if len(sys.argv) > 2 else 2
    common = f"seed={seed}", f"placement.workers={workers}", "placement.threads=1", "tracking.enabled=false"

    teachers = json.dumps(wrong_teachers(run))
    wrong = train_from_sft(run, "wrong-teachers", "distill", *common, f"distill.teachers={teachers}")
    steps = math.ceil(sft["steps"] * rl["seconds"] / sft["seconds"])
    longer = train_from_sft(run, "more-sft", "sft", *common, f"sft.steps={steps}", "sft.optimizer.lr=1e-3")

    models = {
        "RL with shuffled rewards": (run / "sft/model", True),
        "MOPD with the wrong teachers": (wrong, False),
        f"SFT for {steps} more steps": (longer, False),
    }
    rows = {
        "SFT": report["eval"]["sft"],
        "max experts": report["eval"]["experts"],
        "student": report["eval"]["student"],
    }
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        pending = {
            (name, d): pool.submit(max_effort_cell, run, seed, d, *model)
            for name, model in models.items()
            for d in DOMAINS
        }
        rows |= {name: {f"{d}/max": pending[name, d].result() for d in DOMAINS} for name in models}
    for name, cells in rows.items():
        each = "  ".join(f"{domain} {100 * cells[f'{domain}/max']['success']:.1f}" for domain in DOMAINS)
        print(
            f"{name:<30} {each}  mean {100 * mean(cells, 'max'):.1f}  gain kept {kept_gain(report['eval'], cells):.0%}"
        )


if __name__ == "__main__":
    main()
