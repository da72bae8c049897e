"""Real ranks on gloo, and the training that they and a single process both do."""

import multiprocessing
import os
import random
import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.distributed as dist

import k3rl_kernels
from k3rl.errors import RunError
from k3rl.model import attention, layout, sharding
from k3rl.model.k3 import K3Model
from k3rl.model.store import load_model, save_model
from k3rl.optim import muon
from k3rl.optim.optimizer import OptimizerConfig
from k3rl.parallel import balancing
from k3rl.parallel.config import ParallelConfig
from k3rl.parallel.spread import parallelize
from k3rl.process import join_process_group
from k3rl.team import SOLO, Team
from k3rl.train import scoring
from k3rl.train.trainer import Trainer, TrainerConfig
from k3rl.types import Segment
from support import SMALL_VISION, noise


def grouped_segments():
    """Two groups that share a prompt and one loner, each with an unscored stretch in the middle."""
    rng, segments = random.Random(0), []
    for prompt_length, copies in (25, 3), (1, 1), (18, 2):
        prompt = [rng.randrange(64) for _ in range(prompt_length)]
        for _ in range(copies):
            segments.append(Segment(list(prompt), [False] * prompt_length))
            for loss in True, False, True:
                segments[-1].add([rng.randrange(64) for _ in range(rng.randint(1, 9))], loss)
    return segments


@dataclass
class Case:
    """A layout, and the model and settings that it is tried with."""

    ranks: int
    model: str
    layout: dict = field(default_factory=dict)
    adapter: bool = False
    qat: bool = False
    dtype: torch.dtype = torch.float32
    long: bool = False  # whether the ranks treat any past as a long one

    @property
    def task(self):
        """What a single process must do for comparison."""
        flags = [name for name in ("adapter", "qat") if getattr(self, name)]
        return "-".join([self.model, *flags, str(self.dtype).removeprefix("torch.")])

    @property
    def name(self):
        layout = (key if value is True else f"{key}{value}" for key, value in self.layout.items())
        return "-".join([str(self.ranks), self.task, *layout])

    def trainer(self, folder, team=SOLO):
        config = ParallelConfig(**self.layout if team.size > 1 else {})

        def spread(model):
            if self.adapter:
                from k3rl.model import lora

                lora.add_adapter(model, 3, 6, 0)
            parallelize(model, config, team, torch.device("cpu"))

        shard = spread if config.shard else None
        model = load_model(folder / self.model, self.dtype, training_state=not self.adapter, shard=shard)
        if not shard:
            spread(model)
        if self.qat:
            model.set_qat(True)
        # Small micro-batches give the ranks unequal numbers of passes.
        tokens = 1000 if team.size == 1 else 70 // config.context
        clip = 0.5 if isinstance(model, K3Model) else None
        settings = TrainerConfig(optimizer=OptimizerConfig(lr=1e-2), micro_batch_tokens=tokens, qk_clip=clip)
        return Trainer(model, settings, 2, team)


#: For each step, the rank of 4 that has each segment. Then ranks have nothing, and a sequence spans them all.
OWNERS = [0, 0, 0, 1, 2, 3, 3], [None, None, 1, None, None, None, 3], [None] * 6 + [0]


def share(step, team, sees=False):
    """This rank's segments, by their number. The last is shorter than a team, and the fifth replays routes."""
    segments = [*grouped_segments(), Segment([5, 6, 7], [False, True, True])]
    routes = np.random.default_rng(0).permuted(np.tile(np.arange(4, dtype=np.int16), (9, 2, 1)), axis=2)[..., :2]
    segments[3].routes = [route.tobytes() for route in routes]
    if sees:  # an image that the ranks of a context divide, and a rank that has none
        for n, image in (0, noise(0, 16, 20)), (2, noise(1, frames=3)):
            tokens = SMALL_VISION.image_processor.tokens(image)
            segments[n].tokens[2 : 2 + len(tokens)], segments[n].images = tokens, [image]
    owners = [None if owner is None else owner * team.size // 4 for owner in OWNERS[step]]
    return {n: segment for n, (segment, owner) in enumerate(zip(segments, owners)) if owner == team.rank}


def step(trainer, number):
    """The update's metrics and each segment's log-probabilities. Every token has a weight of its own."""
    own = share(number, trainer.team, isinstance(trainer.model, K3Model) and bool(trainer.model.config.vision))
    gains = torch.cat([torch.empty(0), *(1 + (torch.arange(s.loss_tokens) + n).sin() / 2 for n, s in own.items())])
    logprobs, metrics = trainer.update(number, list(own.values()), lambda x, at: -x * gains[at], 60, 0.8)
    parts = logprobs.split([segment.loss_tokens for segment in own.values()])
    return {"metrics": metrics, "logprobs": dict(trainer.team.gather(list(zip(own, parts))))}


def state(trainer):
    """Weights, biases and moments. After one step the first moments are the gradients, scaled."""
    tensors = dict(trainer.model.named_buffers()) | trainer._optimizer.state()
    return {name: sharding.whole(x).clone() for name, x in tensors.items() if x.is_floating_point()}


def scores(model, team=SOLO):
    parts = [(number, share(number, team)) for number in (0, 2)]
    own = [((number, n), x) for number, s in parts for n, x in zip(s, scoring.score(model, [*s.values()], 1.0, 100))]
    return dict(team.gather(own))


def train(case, folder, team):
    """A step from the start; then one from the single process's checkpoint, which is saved both ways."""
    trainer, out = case.trainer(folder, team), folder / case.name
    patch = pytest.MonkeyPatch()
    if case.long:
        patch.setitem(layout.MOST_EXPANDED, "cpu", 0)
        patch.setattr(attention, "MOST_MASKED", 0)
        patch.setattr(balancing, "LEAST_SAVED_KEYS", 0)
    held = sum(sharding.local(x).numel() for x in trainer.model.state_dict().values())
    with pytest.raises(RunError, match="non-finite"):  # on one rank, and all must stop with nothing changed
        trainer.update(0, list(share(2, team).values()), lambda x, _: x * torch.nan, 60)
    result = {"first": step(trainer, 0), "state": state(trainer), "held": max(team.gather([held]))}
    result["agree"] = len(set(team.gather([sum(x.double().sum().item() for x in result["state"].values())]))) == 1
    trainer.load(folder / case.task)
    result["second"] = step(trainer, 1)
    trainer.save(out)
    result["scores"] = scores(trainer.model, team)
    if sharding.is_sharded(trainer.model.head):
        if case.adapter:
            from k3rl.model import lora

            lora.save_adapter(trainer.model, out / "adapter", f"../../{case.model}")
            lora.merge_adapter(trainer.model)
        save_model(trainer.model, out / "model", training_state=True)
    patch.undo()
    if team.is_rank_zero:
        torch.save(result, out / "result.pt")


def one_step(case, folder, team):
    """A Hugging Face model is saved as it was read, and then takes a step."""
    trainer, out = case.trainer(folder, team), folder / case.name
    if not case.adapter:
        save_model(trainer.model, out / "model")
    held = sum(sharding.local(x).numel() for x in trainer.model.decoder.state_dict().values())
    result = {"step": step(trainer, 0), "state": state(trainer), "held": held}
    if team.is_rank_zero:
        out.mkdir(exist_ok=True)
        torch.save(result, out / "result.pt")


def watch_work(folder, team):
    """The rows that each rank's experts multiply, the blocks that it orthogonalises, and the calls of a layer."""
    trainer = Case(team.size, "k3", {"shard": True, "experts": team.size, "recompute": True}).trainer(folder, team)
    trainer.model.model.layers[1].block_sparse_moe.gate.e_score_correction_bias[0] = 9  # every token wants expert 0
    seen = {"rows": [], "orthogonalised": 0, "norms": 0}
    product, orthogonalize = k3rl_kernels.grouped_matmul, muon.orthogonalize

    def spied_product(x, *arguments, **options):
        seen["rows"].append(len(x))
        return product(x, *arguments, **options)

    def spied_orthogonalize(x, *steps):
        seen["orthogonalised"] += 0 if steps else x.numel()  # it calls itself with them
        return orthogonalize(x, *steps)

    trainer.model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: seen.update(norms=seen["norms"] + 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(k3rl_kernels, "grouped_matmul", spied_product)
        patch.setattr(muon, "orthogonalize", spied_orthogonalize)
        trainer.update(0, grouped_segments()[:1] if team.is_rank_zero else [], lambda x, _: -x, 60)
    torch.save(seen, folder / f"work-{team.rank}.pt")


def score_adapters(case, folder, team):
    """A saved adapter, given to a student that is already sharded and merged into a base as it is read."""
    from k3rl.model import lora

    trainer, path = case.trainer(folder, team), folder / case.name / "adapter"
    lora.load_adapter(trainer.model, path, "teacher")
    result = {"added": scores(trainer.model, team)}
    lora.select_adapter(trainer.model, "default")
    result["student"] = step(trainer, 0)
    config = ParallelConfig(**case.layout)
    merged = load_model(path, shard=lambda model: parallelize(model, config, team, torch.device("cpu")))
    result["merged"] = scores(merged, team)
    if team.is_rank_zero:
        torch.save(result, folder / "adapters.pt")


def _member(rank, size, folder, work):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)
    for number, (function, *arguments) in enumerate(work):
        team = Team((rank + number) % size, size)  # as in a run, where a worker's rank differs from job to job
        store = dist.FileStore(f"{folder}/meeting-{size}-{number}", size)
        join_process_group(store, team.rank, size, "cpu", gpu_timeout=None)
        function(*arguments, folder, team)
        dist.barrier()
        dist.destroy_process_group()


def run_ranks(size, folder, work):
    """Each rank calls every (function, *arguments) of `work` with the folder and the team added."""
    # Ranks are forks of one process, which pays for the imports once.
    preload = ["ranks", "k3rl.model.lora", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
    multiprocessing.set_forkserver_preload([*preload, "transformers.models.llama.modeling_llama"])
    torch.multiprocessing.start_processes(_member, (size, folder, work), size, start_method="forkserver")
