"""Time per RL step against TRL's GRPOTrainer, with one model, prompts, group size and length limit.

There are two workloads: every weight trained on long replies, and an adapter trained on short replies to long prompts.
"""

import random
import zlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from k3rl.chat import Message, load_chat
from k3rl.engine import BuiltinEngine, EngineConfig
from k3rl.env import Environment, State, Task
from k3rl.model.store import load_model
from k3rl.optim.optimizer import OptimizerConfig
from k3rl.rollout import Episode, Group, RolloutConfig, Runner
from k3rl.train.loop import PolicyConfig, PolicyLoop
from k3rl_kernels import int16_products
from k3rl_pipelines.bench import trl_vllm_peer
from k3rl_pipelines.bench.harness import Bench, Figures, Side, in_other_python, matmul_peak, time_steps
from k3rl_pipelines.bench.trl_peer import time_trl
from k3rl_pipelines.bench.workload import (
    SYSTEM,
    GivenProblems,
    model_folder,
    our_dtype,
    tool_schemas,
    vllm_python,
    word_problem,
)
from k3rl_sandbox import Sandboxes

LR = 1e-6
STEPS = 2
WARM_UP = 1  # of those steps. It is a whole one, since memory is slow when it is first written to.
TRL_MICRO_BATCH = 4  # it is slower with all 16 at once, and with its continuous batching


@dataclass(frozen=True)
class Workload:
    """One step."""

    problems: int
    samples: int
    max_tokens: int
    tools: int = 0  # whose schemas begin every prompt
    lora_rank: int = 0

    @property
    def prompts(self) -> list[str]:
        preamble = f"{tool_schemas(self.tools)}\n\n" if self.tools else ""
        return [preamble + word_problem(random.Random(number))[0] for number in range(STEPS * self.problems)]

    @property
    def tiny(self) -> "Workload":
        return replace(self, problems=1, samples=TRL_MICRO_BATCH, max_tokens=4, tools=min(1, self.tools))


FULL = Workload(problems=2, samples=8, max_tokens=192)
LORA = Workload(problems=2, samples=8, max_tokens=32, tools=6, lora_rank=16)


def _reward(text: str) -> float:
    """A coin toss on the text, so that groups have something to train on."""
    return zlib.crc32(text.encode()) % 2


class _Toss(Environment):
    async def score(self, state: State, reply: Message) -> float:
        return _reward(reply.content)


def _k3rl_step(folder: Path, work: Workload) -> Figures:
    model = load_model(folder, our_dtype())
    weights = sum(x.numel() for x in model.parameters())
    if work.lora_rank:
        from k3rl.model import lora

        lora.add_adapter(model, work.lora_rank, 2 * work.lora_rank, seed=0)
    rollout = RolloutConfig(max_tokens=work.max_tokens)
    runner = Runner(BuiltinEngine(model, EngineConfig()), load_chat(folder), {"bench": _Toss()}, rollout, Sandboxes())
    config = PolicyConfig(
        steps=STEPS,
        problems=work.problems,
        samples=work.samples,
        optimizer=OptimizerConfig(name="adamw", lr=LR),
        skip_zero_advantage=False,
    )

    def problem(number: int) -> Group:
        task = Task(work.prompts[number])
        return [Episode("bench", task, "max", number * work.samples + sample) for sample in range(work.samples)]

    with int16_products():
        loop = PolicyLoop(model, runner, GivenProblems(runner, problem), config)
        seconds, (step,) = time_steps(loop.steps(), WARM_UP)
    kept = "mean_tokens", "rollout_seconds", "update_seconds", "logprob_gap_max"
    return {"seconds": seconds, "weights": weights} | {name: step[name] for name in kept}


def _k3rl(folder: Path, work: Workload) -> Figures:
    figures = _k3rl_step(folder, work)
    if work == work.tiny:
        return figures
    with int16_products():
        peak = matmul_peak(our_dtype())
    figures["matmul_peak_gflops"] = peak / 1e9
    # Useful work for each weight and sampled token is 2 operations to generate, and 6 to train, or 4 if it is frozen.
    tokens = figures["mean_tokens"] * work.problems * work.samples
    for part, name, operations in ("rollout", "generation", 2), ("update", "training", 4 if work.lora_rank else 6):
        speed = tokens / figures[f"{part}_seconds"]
        figures[f"{name}_tokens_per_second"] = speed
        figures[f"{name}_share_of_peak"] = speed * operations * figures["weights"] / peak
    return figures


def _trl(folder: Path, work: Workload, dtype: torch.dtype, sampling: Figures) -> Figures:
    """`sampling` has TRL's settings for its sampler."""
    from datasets import Dataset
    from peft import LoraConfig

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [_reward(completion[0]["content"]) for completion in completions]

    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": TRL_MICRO_BATCH,
        "gradient_accumulation_steps": work.problems * work.samples // TRL_MICRO_BATCH,
        "num_generations": work.samples,
        "max_completion_length": work.max_tokens,
        "learning_rate": LR,
        "beta": 0.0,  # no reference model
        "shuffle_dataset": False,
    }
    rank = work.lora_rank
    adapter = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
    prompts = Dataset.from_list([{"prompt": [SYSTEM, {"role": "user", "content": text}]} for text in work.prompts])
    inputs = {"reward_funcs": reward, "train_dataset": prompts, "peft_config": adapter}
    seconds, (step,) = time_trl("GRPO", folder, dtype, settings | sampling, WARM_UP, **inputs)
    return {"seconds": seconds, "mean_tokens": step["completions/mean_length"]}


def _trl_with_vllm(folder: Path, work: Workload, dtype: torch.dtype, eager: bool) -> Figures:
    with trl_vllm_peer.on_a_cpu(dtype, eager):
        return _trl(folder, work, dtype, trl_vllm_peer.SETTINGS)


def run(bench: Bench) -> Figures:
    precisions = bench.peer_precisions()
    python = vllm_python(bench)

    def race(folder: Path, work: Workload) -> Figures:
        work = work.tiny if bench.tiny else work
        peers: dict[str, Side] = {}
        for precision, dtype in precisions.items():
            peers[f"TRL GRPOTrainer in {precision}"] = partial(_trl, folder, work, dtype, {})
            if python:
                for vllm, eager in ("vLLM", True), ("compiled vLLM", False):
                    side = partial(_trl_with_vllm, folder, work, dtype, eager)
                    peers[f"TRL GRPOTrainer with {vllm} in {precision}"] = partial(in_other_python, python, side)
        return bench.race(partial(_k3rl, folder, work), peers, "seconds", "seconds per step")

    with model_folder(bench) as folder:
        return race(folder, FULL) | {"lora": race(folder, LORA)}
