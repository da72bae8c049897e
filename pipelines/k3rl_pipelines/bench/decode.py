"""Generated tokens a second against transformers and vLLM, for groups of 8 samples with uneven lengths.

Every side reads the same prompts in FP32, samples at temperature 1, and stops each sample at the same length.
"""

import importlib.util
import math
import random
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from k3rl.chat import Conversation, Message, load_chat
from k3rl.engine import BuiltinEngine, Engine, EngineConfig, Request
from k3rl.engine.remote.pool import local_engine
from k3rl.model.locate import locate
from k3rl.model.store import load_model
from k3rl_pipelines.bench.harness import MODEL, Figures, isolated, word_problem

GROUPS, SAMPLES, MEDIAN, SIGMA, MAX_TOKENS = 4, 8, 64, 0.7, 192
Work = list[tuple[list[int], int]]  # a prompt, and how many tokens to sample after it


def _work(seed: int, longest: int) -> Work:
    rng, chat = random.Random(seed), load_chat(MODEL)
    prompts = [chat.prompt(Conversation([Message("user", word_problem(rng)[0])])) for _ in range(GROUPS)]
    lengths = (math.ceil(rng.lognormvariate(math.log(MEDIAN), SIGMA)) for _ in range(GROUPS * SAMPLES))
    return [(prompts[n // SAMPLES], min(length, longest)) for n, length in enumerate(lengths)]


def _timed(generate: Callable[[Work], int]) -> Figures:
    """`generate` returns the number of tokens that it sampled. Other prompts warm it up."""
    generate(_work(1, 2)[: SAMPLES + 1])
    work = _work(0, MAX_TOKENS)
    started = time.perf_counter()
    tokens, seconds = generate(work), time.perf_counter() - started
    if tokens != (wanted := sum(length for _, length in work)):
        raise RuntimeError(f"{tokens} tokens were sampled instead of {wanted}.")
    return {"tokens_per_second": tokens / seconds, "seconds": seconds, "tokens": tokens}


def _time_engine(engine: Engine) -> Figures:
    def generate(work: Work) -> int:
        for key, (prompt, length) in enumerate(work):
            engine.submit(Request(key, prompt, length, seed=key))
        tokens = 0
        while engine.busy:
            tokens += sum(len(completion.tokens) for completion in engine.step())
        return tokens

    return _timed(generate)


def _k3rl() -> Figures:
    return _time_engine(BuiltinEngine(load_model(MODEL), EngineConfig()))


def _vllm_python() -> str | None:
    """This interpreter if it has vLLM, or else the one that scripts/setup-vllm puts beside it."""
    beside = Path(sys.prefix).parent / ".venv-vllm/bin/python"
    return sys.executable if importlib.util.find_spec("vllm") else str(beside) if beside.exists() else None


def _vllm() -> Figures:
    config = EngineConfig.model_validate({"backend": "vllm", "cache_gib": 1, "vllm": {"python": _vllm_python()}})
    with closing(local_engine(load_model(MODEL), config, 1024)) as engine:
        return _time_engine(engine)


def _peer_model() -> Any:
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(locate(MODEL), dtype=torch.float32)
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=MAX_TOKENS, pad_token_id=0)
    return model


def _generate() -> Figures:
    model = _peer_model()

    def generate(work: Work) -> int:
        widest, lengths = max(len(prompt) for prompt, _ in work), torch.tensor([length for _, length in work])
        ids = torch.tensor([[0] * (widest - len(prompt)) + prompt for prompt, _ in work])
        mask = torch.tensor([[0] * (widest - len(prompt)) + [1] * len(prompt) for prompt, _ in work])
        out = model.generate(ids, attention_mask=mask, max_new_tokens=int(lengths.max()))
        return int(lengths.clamp(max=out.shape[1] - widest).sum())  # it computes finished rows too, stopped or not

    return _timed(generate)


def _continuous_batching() -> Figures:
    from transformers import ContinuousBatchingConfig

    config = ContinuousBatchingConfig(page_size=16, num_blocks=1024, max_batch_tokens=256)
    with _peer_model().continuous_batching_context_manager(continuous_batching_config=config) as manager:

        def generate(work: Work) -> int:
            for prompt, length in work:
                manager.add_request(prompt, max_new_tokens=length, eos_token_id=-1)
            return sum(len(manager.get_result(timeout=3600).generated_tokens) for _ in work)

        return _timed(generate)


def run() -> Figures:
    ours = isolated(_k3rl)
    peers = {"generate": isolated(_generate), "continuous batching": isolated(_continuous_batching)}
    best = max(peers, key=lambda name: peers[name]["tokens_per_second"])
    speed, peer = ours["tokens_per_second"], peers[best]["tokens_per_second"]
    result = {"ours": speed, "peer": peer, "peer_name": f"transformers' {best}", "unit": "tokens per second"}
    vllm = isolated(_vllm)["tokens_per_second"] if _vllm_python() else None
    return result | {"ratio": speed / peer, "vllm": vllm, "details": {"ours": ours} | peers}
