"""Time per SFT step against TRL's SFTTrainer, on the same batches of conversations with loss on the replies."""

import random
from statistics import fmean

from k3rl.chat import Conversation, Message, load_chat, render
from k3rl.model.store import load_model
from k3rl.optim.optimizer import OptimizerConfig
from k3rl.train.trainer import Trainer, TrainerConfig
from k3rl_pipelines.bench.harness import MODEL, SYSTEM, Figures, compare, isolated, time_steps, time_trl, word_problem

STEPS, WARM_UP, BATCH, LR = 3, 1, 8, 1e-5
PAIRS = [word_problem(random.Random(n)) for n in range(STEPS * BATCH)]
#: TRL is timed in each of these, and its fastest counts.
TRL_LAYOUTS: dict[str, Figures] = {
    "one conversation at a time": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
    "padding-free": {"per_device_train_batch_size": BATCH, "padding_free": True},
    "padded": {"per_device_train_batch_size": BATCH},
}


def _k3rl() -> Figures:
    chat = load_chat(MODEL)
    data = [render(chat, Conversation([Message("user", q), Message("assistant", a)])) for q, a in PAIRS]
    trainer = Trainer(load_model(MODEL), TrainerConfig(optimizer=OptimizerConfig(name="adamw", lr=LR)), STEPS)
    batches = (data[step * BATCH : (step + 1) * BATCH] for step in range(STEPS))
    updates = (
        trainer.update(step, batch, lambda logprobs, _: -logprobs, sum(s.loss_tokens for s in batch))[1]
        for step, batch in enumerate(batches)
    )
    seconds, steps = time_steps(updates, WARM_UP)
    return {"seconds": seconds, "loss": fmean(step["loss"] for step in steps)}


def _trl(layout: str) -> Figures:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = [
        {"prompt": [SYSTEM, {"role": "user", "content": q}], "completion": [{"role": "assistant", "content": a}]}
        for q, a in PAIRS
    ]
    settings = {
        "max_steps": STEPS,
        "learning_rate": LR,
        "max_length": None,
        "pad_to_multiple_of": None,
        "train_sampling_strategy": "sequential",
    }
    seconds, steps = time_trl(
        SFTTrainer, SFTConfig, settings | TRL_LAYOUTS[layout], WARM_UP, train_dataset=Dataset.from_list(rows)
    )
    return {"seconds": seconds, "loss": fmean(step["loss"] for step in steps), "layout": layout}


def run() -> Figures:
    tried = [isolated(_trl, layout) for layout in TRL_LAYOUTS]
    best = min(tried, key=lambda figures: figures["seconds"])
    return compare(isolated(_k3rl), best | {"tried": {t["layout"]: t["seconds"] for t in tried}}, "TRL SFTTrainer")
