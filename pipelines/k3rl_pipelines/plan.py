"""`k3rl run --plan`: the stages, their placement and the memory for weights. It reads no weights."""

from typing import Any

import torch

from k3rl.chat import EFFORTS
from k3rl.model.k3 import K3Model, release
from k3rl.model.k3.moe import ExpertMatrices
from k3rl.model.locate import is_k3, locate_base
from k3rl_pipelines import preflight
from k3rl_pipelines.cluster import threads_per_worker
from k3rl_pipelines.recipe import Recipe
from k3rl_pipelines.rundir import RunDirectory
from k3rl_pipelines.stages import all_jobs


def _skeleton(recipe: Recipe) -> tuple[torch.nn.Module, str]:
    """The model on the meta device, and how it will run."""
    config = recipe.model.k3
    if recipe.model.path:
        folder = locate_base(recipe.model.path, weights=False)
        if not is_k3(folder):
            from transformers import AutoModelForCausalLM

            from k3rl.model import huggingface

            settings = huggingface.read_config(folder, recipe.model.trust_remote_code)
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(settings, trust_remote_code=recipe.model.trust_remote_code)
            packed = huggingface.is_packable(settings)
            return model, f"{settings.model_type}, " + ("packed and cached" if packed else "on the slow padded path")
        config, _ = release.read_config(folder / "config.json")
    assert config
    with torch.device("meta"):
        return K3Model(config), "K3, packed and cached, " + ("with QAT" if recipe.model.qat else "without QAT")


def _memory(recipe: Recipe, model: torch.nn.Module) -> dict[str, int]:
    """Bytes on each worker. An upper bound on the optimiser: Muon keeps one moment where AdamW keeps two."""
    size = getattr(torch, recipe.model.dtype).itemsize
    total = sum(weight.numel() for weight in model.parameters())
    routed = sum(torch.Size(part.shape).numel() for part in model.modules() if isinstance(part, ExpertMatrices))
    frozen = (total - routed) * size + int(routed * (4.25 / 8 if recipe.model.qat else size))
    teachers = len(recipe.domains) * len(EFFORTS)
    if recipe.model.lora is None:
        return {"weights": total * size, "gradients_and_optimizer": 3 * total * size, "teachers": teachers * frozen}
    linears = [part for part in model.modules() if isinstance(part, torch.nn.Linear)]
    adapter = 4 * recipe.model.lora.rank * sum(part.in_features + part.out_features for part in linears)
    return {
        "weights": frozen + adapter,
        "gradients_and_optimizer": 3 * adapter,
        "teachers": frozen + teachers * adapter,
    }


def make_plan(recipe: Recipe, run: RunDirectory, stages: list[str]) -> dict[str, Any]:
    recipe = recipe.resolved()
    preflight.check_environments(recipe)
    run.check(preflight.identity(recipe))
    model, description = _skeleton(recipe)
    placement, plan = recipe.placement, {}
    for stage in stages:
        jobs = [job for job in all_jobs(recipe) if job.stage == stage]
        plan[stage] = {
            "jobs": len(jobs),
            "finished": sum(run.is_done(job.name) for job in jobs),
            "steps": getattr(getattr(recipe, stage, None), "steps", 0),
            "placement": "all workers together" if jobs[0].team else "one worker a job",
        }
    return {
        "out": str(run.path),
        "model": description + (", LoRA" if recipe.model.lora else ", trained in full"),
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "placement": {
            "workers": placement.workers,
            "threads": threads_per_worker(placement),
            "device": placement.device,
        },
        "stages": plan,
        "memory_bytes": _memory(recipe, model),
    }


def format_plan(plan: dict[str, Any]) -> str:
    lines = [
        f"Run directory: {plan['out']}",
        f"Model: {plan['parameters']:,} parameters; {plan['model']}",
        "Placement: {workers} Ray worker(s) on {device}, {threads} thread(s) each".format(**plan["placement"]),
        "Stages:",
    ]
    for name, stage in plan["stages"].items():
        steps = f" of {stage['steps']} steps" if stage["steps"] else ""
        lines.append(f"  {name:<8} {stage['jobs']} job(s){steps}, {stage['placement']}; {stage['finished']} finished")
    lines.append("Memory of each worker, before activations, the cache and Python itself:")
    lines += [
        f"  {name.replace('_', ' '):<24} {size / 2**20:>12,.1f} MiB" for name, size in plan["memory_bytes"].items()
    ]
    return "\n".join(lines)
