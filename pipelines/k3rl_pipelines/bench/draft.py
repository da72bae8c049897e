"""Speculative against plain decoding of held-out tasks, one request at a time, with a draft for each loss.

The target is a finished run's model, or else a K3 of 12 layers that is first trained on `tiny`'s tasks.
"""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import cast

from k3rl.chat import load_chat
from k3rl.engine import BuiltinEngine, Request
from k3rl.engine.speculation import Tally
from k3rl.errors import InputError
from k3rl.model.k3 import K3Model
from k3rl.seeds import derive
from k3rl_pipelines.api import train
from k3rl_pipelines.bench.harness import Bench, Figures
from k3rl_pipelines.config.recipe import Recipe
from k3rl_pipelines.recipes import load_recipe
from k3rl_pipelines.runs.directory import RunDirectory
from k3rl_pipelines.stages import draft as drafting
from k3rl_pipelines.stages.pipeline import Pipeline
from k3rl_pipelines.stages.worker import Worker

LOSSES = "acceptance", "kl"
TASKS = 6
BATCH = 32
#: The release's mix of layers, and enough blocks for three different taps.
_SIZES = {"layers": 12, "mla_layers": [4, 8, 12], "hidden": 128, "kda_heads": 4, "dense_width": 256}
_TARGET = {
    "extends": "tiny",
    "stages": ["sft"],
    "model": {"k3": _SIZES},
    "synth": {"tasks": 300},
    "sft": {"steps": 240, "batch_tokens": 1200},
    "eval": {"tasks": 10},
    "draft": {"episodes": 360, "steps": 120},
}
_TINY_TARGET = [
    *("model.k3.layers=2", "model.k3.hidden=32", "model.k3.kda_heads=1", "model.k3.mla_layers=[2]", "efforts=[max]"),
    *("synth.tasks=4", "sft.steps=1", "sft.batch_tokens=1", "rollout.max_tokens=4", "eval.tasks=1"),
    *("draft.episodes=1", "draft.steps=1", "draft.batch_tokens=1", "tracking.enabled=false"),
    *("draft.unroll=2", "engine.draft_tokens=2", "engine.cache_gib=0.01", "placement.threads=1"),
]


def _target(bench: Bench) -> Recipe:
    if not bench.tiny:
        return load_recipe(_TARGET)
    recipe = load_recipe(_TARGET, _TINY_TARGET)
    return recipe.model_copy(update={"domains": {"general": recipe.domains["general"]}})


def _requests(worker: Worker, model: K3Model, path: str, tasks: int) -> list[Request]:
    """The turns of episodes that the model rolls out. They are then asked for again, so that no tool is timed."""
    chat = load_chat(path)
    limit, stops = worker.recipe.rollout.max_tokens, frozenset(chat.stop_tokens)
    episodes = list(drafting.held_out_episodes(worker, tasks))
    worker.runner(model, chat).run(episodes, verify=False)
    requests: list[Request] = []
    for segment in (segment for episode in episodes for segment in episode.trajectory.segments):
        for end, (before, after) in enumerate(pairwise(segment.loss_mask), 1):
            if after and not before:
                key = len(requests)
                requests += [Request(key, segment.tokens[:end], limit, stops, seed=derive(key), images=segment.images)]
    return requests


def _generate(engine: BuiltinEngine, requests: Sequence[Request]) -> list[int]:
    for request in requests:
        engine.submit(request)
    done = []
    while engine.busy:
        done += engine.step()
    return [token for completion in done for token in completion.tokens]


def _speeds(engines: dict[str, BuiltinEngine], requests: Sequence[Request], batch: int) -> dict[str, float]:
    """Tokens a second, prompts included. The engines take turns, so a change in the machine's load falls on all."""
    tokens, seconds = dict.fromkeys(engines, 0), dict.fromkeys(engines, 0.0)
    for engine in engines.values():
        _generate(engine, requests[:batch])
        engine.weights_changed(0)  # warm, but with nothing cached
        if engine.drafter:
            engine.drafter.tally = Tally()
    for first in range(0, len(requests), batch):
        for name, engine in engines.items():
            started = time.perf_counter()
            tokens[name] += len(_generate(engine, requests[first : first + batch]))
            seconds[name] += time.perf_counter() - started
    return {name: tokens[name] / seconds[name] for name in engines}


def _decoding(scratch: Path, tasks: int) -> Figures:
    recipe = RunDirectory(scratch / LOSSES[0]).recipe()
    worker, path = Worker(recipe), str(recipe.model.path)
    model = cast(K3Model, worker.open(path, masters=True))  # as RL holds it
    requests = _requests(worker, model, path, tasks)
    drafts = {"plain": None} | {loss: scratch / loss / "draft/model" for loss in LOSSES}
    engines = {
        name: BuiltinEngine(model, recipe.engine.model_copy(update={"draft_path": d})) for name, d in drafts.items()
    }
    batched, alone = _speeds(engines, requests, BATCH), _speeds(engines, requests, 1)
    figures: Figures = {name: {"speed": alone[name], f"speed_at_batch_{BATCH}": batched[name]} for name in engines}
    greedy = [replace(request, temperature=0) for request in requests[::8]]
    expected = [_generate(engines["plain"], [request]) for request in greedy]
    for name, engine in engines.items():
        if engine.drafter:
            figures[name] |= {"ratio": alone[name] / alone["plain"]} | engine.drafter.tally.per_step()
            figures[name]["greedy_is_equal"] = [_generate(engine, [request]) for request in greedy] == expected
    sizes = {"layers": model.config.layers, "parameters": model.parameter_counts()[0]}
    return figures | {"target": sizes, "requests": len(requests), "proposed": recipe.engine.draft_tokens}


def run(bench: Bench, finished: Path | None = None) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        if not finished:
            finished = Path(folder, "target")
            train(_target(bench), finished, until="eval", local=bench.tiny)
        directory = RunDirectory(finished)
        recipe = directory.recipe()
        export = Pipeline(recipe).export
        target = export.before.sole
        if not (recipe.domains and target and all(map(directory.is_done, target.needs))):
            raise InputError(f"--run: {finished} must have domains, and have finished training one final model.")
        settings = recipe.model_dump(mode="json", exclude={"branch", "distill", "rl", "parallel", *recipe.added_stages})
        settings["engine"] |= {"backend": "builtin", "separate": False, "draft_path": None, "lookup_tokens": 0}
        settings["model"]["path"] = str(target.path(directory))
        for loss in LOSSES:
            overrides = ["stages=[draft]", f"draft.loss={loss}", "draft.eval_tasks=0"]
            train(load_recipe(settings, overrides), Path(folder, loss), only="draft", local=bench.tiny)
        figures = bench.run(partial(_decoding, Path(folder), 1 if bench.tiny else TASKS))
        scores = export.subject(target, directory).scores
    figures["target"]["success"] = {name: cell["success"] for name, cell in scores.items()}
    ours, kl = figures["acceptance"], figures["kl"]
    return {
        "ours": ours["speed"],
        "peer": figures["plain"]["speed"],
        "peer_name": "plain decoding",
        "unit": "tokens per second at batch size 1",
        **{key: ours[key] for key in ("ratio", "accepted", "tokens")},
        "kl": {"ours": kl["speed"]} | {key: kl[key] for key in ("ratio", "accepted", "tokens")},
        "details": figures,
    }
