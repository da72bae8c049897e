"""Seconds to sample batches of episodes with `engine.lookup_tokens=8` and without, and how many are the same.

python benchmarks/lookup.py RECIPE MODEL PROBLEMS SAMPLES [key=value ...]

Each domain of the recipe has six batches of new held-out problems. The first two are not timed.
"""

import sys
import time
from collections import Counter

from k3rl.chat import load_chat
from k3rl.engine import BuiltinEngine
from k3rl.evaluation import held_out_episodes
from k3rl.process import available_cores, tune_process
from k3rl_kernels import int16_products
from k3rl_pipelines.recipes import load_recipe
from k3rl_pipelines.stages.worker import Worker

BATCHES, WARM_UP, LOOKUP_TOKENS = 6, 2, 8


def compare(worker: Worker, path: str, domain: str, problems: int, samples: int) -> str:
    model, chat, size = worker.open(path), load_chat(path), problems * samples
    sides = {}
    for tokens in 0, LOOKUP_TOKENS:
        engine = BuiltinEngine(model, worker.recipe.engine.model_copy(update={"lookup_tokens": tokens}))
        episodes = held_out_episodes(worker.environments[domain], domain, "max", BATCHES * problems, 0, samples)
        sides[tokens] = worker.runner(model, chat, engine), episodes
    seconds = dict.fromkeys(sides, 0.0)
    for batch in range(BATCHES):
        for tokens, (runner, episodes) in sides.items():
            runner.engine.weights_changed(batch)  # as after an update, nothing is cached
            started = time.perf_counter()
            runner.run(episodes[batch * size : (batch + 1) * size], verify=False)
            if batch >= WARM_UP:
                seconds[tokens] += time.perf_counter() - started
    said = ([[segment.tokens for segment in e.trajectory.segments] for e in episodes] for _, episodes in sides.values())
    same = Counter(plain == guessed for plain, guessed in zip(*said, strict=True))
    without, with_them = seconds.values()
    return (
        f"{domain}: {with_them:.2f} s with lookups, {without:.2f} s without, ratio {without / with_them:.2f}; "
        f"{same[True]} of {same.total()} episodes are the same"
    )


def main() -> None:
    name, path, problems, samples, *settings = sys.argv[1:]
    recipe = load_recipe(name, settings).resolved()
    tune_process(recipe.placement.threads or available_cores())
    for domain in recipe.domains:
        print(compare(Worker(recipe), path, domain, int(problems), int(samples)), flush=True)


if __name__ == "__main__":
    with int16_products():  # as in a run
        main()
