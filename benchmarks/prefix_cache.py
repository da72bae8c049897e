"""What the prefix cache saves in a long episode, and how the engine's time and cache grow with its work.

Usage: python benchmarks/prefix_cache.py [MODEL]. Without a model, it uses a K3 model of `tiny`'s sizes with random
weights, since the work does not depend on what is said.
"""

import json
import random
import sys
import time

from k3rl.engine import BuiltinEngine, EngineConfig, Request
from k3rl.model.base import LanguageModel
from k3rl.model.k3 import K3Model
from k3rl.model.store import load_model
from k3rl.process import available_cores, tune_process
from k3rl_kernels import int16_products
from k3rl_pipelines.recipes import load_recipe

REPLY = 32  # tokens of a tool call


def play(
    model: LanguageModel, prompts: int, samples: int, turns: int, result: int, **settings: object
) -> dict[str, float]:
    """Groups of episodes in which every reply and every tool result has the same length."""
    engine, rng = BuiltinEngine(model, EngineConfig.model_validate(settings)), random.Random(0)
    openings = [rng.choices(range(256), k=result) for _ in range(prompts)]
    talks = {key: list(openings[key // samples]) for key in range(prompts * samples)}
    left, most, started = dict.fromkeys(talks, turns), 0, time.perf_counter()
    for key, tokens in talks.items():
        engine.submit(Request(key, tokens, REPLY, seed=key))
    while engine.busy:
        for completion in engine.step():
            left[key := completion.key] -= 1
            if left[key]:
                talks[key] += completion.tokens + rng.choices(range(256), k=result)
                engine.submit(Request(key, talks[key], REPLY, seed=key))
            else:
                engine.release(key)
        most = max(most, engine.cache_bytes)
    return {"seconds": round(time.perf_counter() - started, 2), "cache_mib": round(most / 2**20, 1)}


def compare(name: str, first: dict[str, float], second: dict[str, float]) -> None:
    print(json.dumps({name: [first, second], "ratio": round(second["seconds"] / first["seconds"], 2)}), flush=True)


def main() -> None:
    tune_process(available_cores())
    if sys.argv[1:]:
        model = load_model(sys.argv[1])
    else:
        sizes = load_recipe("tiny", []).model.k3
        assert sizes
        model = K3Model(sizes).randomize(0)
    play(model, 1, 2, 2, 64)
    for samples, result in [(1, 256)] if sys.argv[1:] else [(1, 256), (1, 1024), (8, 256)]:
        cached, uncached = (play(model, 1, samples, 20, result, prefix_cache=on) for on in (True, False))
        compare(f"{samples} x 20 turns with results of {result} tokens, cached and not", cached, uncached)
    if not sys.argv[1:]:
        fixed = {"cache_gib": 2**-6, "host_cache_gib": 0}
        compare("64 and 640 prompts", *(play(model, prompts, 8, 1, 256, **fixed) for prompts in (64, 640)))
        compare("20 and 200 turns", *(play(model, 1, 1, turns, 64, **fixed) for turns in (20, 200)))


if __name__ == "__main__":
    with int16_products():  # as in a run
        main()
