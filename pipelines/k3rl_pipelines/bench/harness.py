"""What the CPU benchmarks share: a fresh process for each side, the workload's text, and TRL's set-up."""

import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from k3rl.model.locate import locate
from k3rl.process import available_cores, tune_process
from k3rl_kernels.cpu.products import product

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "Reasoning effort: max"}  # what k3rl's prompts begin with
Figures = dict[str, Any]


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def matmul_peak() -> float:
    """FP32 operations a second, in the best of twenty large products by the faster library."""
    x, times = torch.randn(2048, 2048), []
    for _ in range(20):
        started = time.perf_counter()
        product(x, x)
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def _side(work: Callable[..., Figures], *arguments: object) -> Figures:
    sys.stdout = sys.stderr
    tune_process(available_cores())  # the peer gets the same threads and the same allocator
    return work(*arguments) | {"peak_gib": peak_gib()}


def isolated(work: Callable[..., Figures], *arguments: object) -> Figures:
    print(f"timing {work.__name__.strip('_')}{list(arguments) or ''}", file=sys.stderr)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_side, work, *arguments).result()


def compare(ours: Figures, peer: Figures, peer_name: str, unit: str = "seconds per step") -> Figures:
    return {
        "ours": ours["seconds"],
        "peer": peer["seconds"],
        "peer_name": peer_name,
        "unit": unit,
        "ratio": peer["seconds"] / ours["seconds"],
        "details": {"threads": available_cores(), "ours": ours, "peer": peer},
    }


def _mean_gap(moments: list[float]) -> float:
    return (moments[-1] - moments[0]) / (len(moments) - 1)


def time_steps(steps: Iterable[dict[str, float]], warm_up: int) -> tuple[float, list[dict[str, float]]]:
    """The mean seconds, and the metrics, of the steps after the first `warm_up`."""
    moments, rows = [time.perf_counter()], []
    for metrics in steps:
        moments.append(time.perf_counter())
        rows.append(metrics)
    return _mean_gap(moments[warm_up:]), rows[warm_up:]


def time_trl(trainer: Any, config: Any, settings: Figures, warm_up: int, **inputs: Any) -> tuple[float, list[Figures]]:
    """The same for a TRL trainer, with all that would slow it on a CPU turned off."""
    from transformers import AutoModelForCausalLM, TrainerCallback

    moments = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            moments.append(time.perf_counter())

        on_train_begin = on_step_end

    model = AutoModelForCausalLM.from_pretrained(locate(MODEL), dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        fast = {"gradient_checkpointing": False, "bf16": False, "optim": "adamw_torch_fused", "use_cpu": True}
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
        built = trainer(model, args=config(folder, **fast, **quiet, **settings), callbacks=[Clock()], **inputs)
        built.train()
    return _mean_gap(moments[warm_up:]), built.state.log_history[warm_up : len(moments) - 1]


def word_problem(rng: random.Random) -> tuple[str, str]:
    """A question and its worked answer, about as long and as varied in length as GSM8K's."""
    who = rng.choice(["Maya", "Omar", "Lena", "Ravi", "Tess", "Jonas"])
    goods = rng.sample(["notebooks", "melons", "candles", "tickets", "brushes", "lamps", "scarves"], rng.randint(1, 6))
    bought = [(item, rng.randint(2, 12), rng.randint(2, 30)) for item in goods]
    total = sum(count * price for _, count, price in bought)
    question = (
        f"{who} goes to the market with ${total + 17}. "
        + " ".join(f"{who} buys {count} {item} for ${price} each." for item, count, price in bought)
        + f" How much money does {who} have left?"
    )
    lines = [f"The {item} cost {count} * {price} = ${count * price}." for item, count, price in bought]
    lines.append(f"Together that is ${total}, so {who} has {total + 17} - {total} = $17 left.")
    return question, "\n".join([*lines, "The answer is 17."])
