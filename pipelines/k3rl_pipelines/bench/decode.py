"""Generated tokens a second against transformers, vLLM and llama.cpp, for groups of 8 samples with uneven lengths.

Every side reads the same prompts, samples at temperature 1, and stops each sample at the same length.
"""

import math
import random
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from k3rl.chat import Conversation, Message, load_chat
from k3rl.engine import BuiltinEngine, Engine, EngineConfig, Request
from k3rl.engine.remote.pool import local_engine
from k3rl.errors import RunError
from k3rl.model.store import load_model
from k3rl_kernels import int16_products
from k3rl_pipelines.bench import llama_cpp_peer
from k3rl_pipelines.bench.harness import Bench, Figures, Side
from k3rl_pipelines.bench.workload import model_folder, our_dtype, vllm_python, word_problem

GROUPS = 4
SAMPLES = 8
MEDIAN, SIGMA, MAX_TOKENS = 64, 0.7, 192  # of the replies' log-normal lengths
Samples = list[tuple[list[int], int]]  # a prompt, and how many tokens to sample after it


@dataclass(frozen=True)
class Workload:
    folder: Path
    warm_up: Samples
    timed: Samples

    def measure(self, generate: Callable[[Samples], int]) -> Figures:
        """`generate` returns the number of tokens that it sampled."""
        generate(self.warm_up)
        started = time.perf_counter()
        tokens = generate(self.timed)
        seconds = time.perf_counter() - started
        wanted = sum(length for _, length in self.timed)
        if tokens != wanted:
            raise RunError(f"{tokens} tokens were sampled instead of {wanted}.")
        return {"tokens_per_second": tokens / seconds, "seconds": seconds, "tokens": tokens}


def _samples(folder: Path, seed: int, longest: int) -> Samples:
    rng, chat = random.Random(seed), load_chat(folder)
    prompts = [chat.prompt(Conversation([Message("user", word_problem(rng)[0])])) for _ in range(GROUPS)]
    lengths = (math.ceil(rng.lognormvariate(math.log(MEDIAN), SIGMA)) for _ in range(GROUPS * SAMPLES))
    return [(prompts[number // SAMPLES], min(length, longest)) for number, length in enumerate(lengths)]


def _generate_on(engine: Engine, samples: Samples) -> int:
    for key, (prompt, length) in enumerate(samples):
        engine.submit(Request(key, prompt, length, seed=key))
    tokens = 0
    while engine.busy:
        tokens += sum(len(completion.tokens) for completion in engine.step())
    return tokens


def _k3rl(work: Workload) -> Figures:
    engine = BuiltinEngine(load_model(work.folder, our_dtype()), EngineConfig())
    with int16_products():
        return work.measure(partial(_generate_on, engine))


def _vllm(python: str, work: Workload, dtype: torch.dtype, eager: bool) -> Figures:
    vllm = {"python": python, "eager": eager}
    config = EngineConfig.model_validate({"backend": "vllm", "cache_gib": 1, "vllm": vllm})
    with closing(local_engine(load_model(work.folder, dtype), config, 1024)) as engine:
        return work.measure(partial(_generate_on, engine))


def _llama_cpp(work: Workload, flash_attention: str) -> Figures:
    sequences, options = GROUPS * SAMPLES, ["--flash-attn", flash_attention]
    with llama_cpp_peer.serving(work.folder, sequences, options) as complete, ThreadPoolExecutor(sequences) as clients:

        def generate(samples: Samples) -> int:
            replies = [clients.submit(complete, prompt, {"n_predict": length}) for prompt, length in samples]
            return sum(len(reply.result()) for reply in replies)

        return work.measure(generate)


def _transformers_model(folder: Path, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=MAX_TOKENS, pad_token_id=0)
    return model


def _generate(work: Workload, dtype: torch.dtype) -> Figures:
    model = _transformers_model(work.folder, dtype)

    def generate(samples: Samples) -> int:
        widest = max(len(prompt) for prompt, _ in samples)
        lengths = torch.tensor([length for _, length in samples])
        ids = torch.tensor([[0] * (widest - len(prompt)) + prompt for prompt, _ in samples])
        mask = torch.tensor([[0] * (widest - len(prompt)) + [1] * len(prompt) for prompt, _ in samples])
        out = model.generate(ids, attention_mask=mask, max_new_tokens=int(lengths.max()))
        return int(lengths.clamp(max=out.shape[1] - widest).sum())  # it computes finished rows too, stopped or not

    return work.measure(generate)


def _continuous_batching(work: Workload, dtype: torch.dtype) -> Figures:
    from transformers import ContinuousBatchingConfig

    config = ContinuousBatchingConfig(page_size=16, num_blocks=1024, max_batch_tokens=256)
    model = _transformers_model(work.folder, dtype)
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:

        def generate(samples: Samples) -> int:
            for prompt, length in samples:
                manager.add_request(prompt, max_new_tokens=length, eos_token_id=-1)
            return sum(len(manager.get_result(timeout=3600).generated_tokens) for _ in samples)

        return work.measure(generate)


def run(bench: Bench) -> Figures:
    python = vllm_python(bench)
    with model_folder(bench) as folder:
        warm_up = _samples(folder, seed=1, longest=2)[: SAMPLES + 1]
        work = Workload(folder, warm_up, warm_up if bench.tiny else _samples(folder, seed=0, longest=MAX_TOKENS))
        peers: dict[str, Side] = {}
        for precision, dtype in bench.peer_precisions().items():
            peers[f"transformers' generate in {precision}"] = partial(_generate, work, dtype)
            peers[f"transformers' continuous batching in {precision}"] = partial(_continuous_batching, work, dtype)
            if python:
                peers[f"vLLM in {precision}"] = partial(_vllm, python, work, dtype, eager=True)
                peers[f"vLLM in {precision}, compiled"] = partial(_vllm, python, work, dtype, eager=False)
        if shutil.which(llama_cpp_peer.SERVER) and not bench.tiny:
            for choice in "on", "off":
                peers[f"llama.cpp in FP16, with flash attention {choice}"] = partial(_llama_cpp, work, choice)
        result = bench.race(partial(_k3rl, work), peers, "tokens_per_second", "tokens per second")

    def best_of(engine: str) -> float | None:
        return max((speed for name, speed in result["medians"].items() if name.startswith(engine)), default=None)

    return result | {"vllm": best_of("vLLM"), "llama_cpp": best_of("llama.cpp")}
