"""What a worker's device and its host hold in each phase of a stage. Phases take turns."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from k3rl.chat import EFFORTS
from k3rl.model.shards import SHARD_BYTES
from k3rl.parallel.config import ParallelConfig
from k3rl_pipelines.plan.activations import FP32
from k3rl_pipelines.plan.engines import GIB, Engine
from k3rl_pipelines.plan.sizes import Sizes
from k3rl_pipelines.plan.trainer import Rank, Terms
from k3rl_pipelines.recipe import Recipe

TRAINING = "sft", "rl", "distill"
#: An allowance, not a measurement: a process's CUDA context, NCCL's buffers and the allocator's gaps.
RUNTIME = 2 * GIB


class Phase(NamedTuple):
    device: Terms
    host: Terms  # for each worker


def _sum(*parts: Terms) -> Terms:
    terms = Counter[str]()
    for part in parts:
        terms.update(part)
    return {name: size for name, size in terms.items() if size}


def _join(*parts: Phase) -> Phase:
    return Phase(_sum(*(part.device for part in parts)), _sum(*(part.host for part in parts)))


class Stage:
    """One job of the stage `name`, on a team of `team` workers. The recipe's `auto`s must be resolved."""

    def __init__(self, recipe: Recipe, sizes: Sizes, name: str, team: int) -> None:
        self.recipe, self.sizes, self.name, self.team = recipe, sizes, name, team
        model, self._gpu = recipe.model, recipe.placement.device == "cuda"
        self.longest = min(recipe.rollout.max_context, sizes.context_length)
        # A new model's SFT is in full, and evaluation merges an adapter as it loads.
        adapts = name in ("rl", "distill") or (name == "sft" and model.path)
        adapter = model.lora.rank if model.lora and adapts else 0
        self.rank = Rank(sizes, recipe.parallel, team, self._gpu, model.qat, adapter, frozen=name not in TRAINING)
        self.engine = Engine(recipe, sizes, self.rank.shards > 1, adapter)
        self.samples = name not in ("sft", "export") and (name != "synth" or bool(model.path))

    def _placed(self, terms: Terms) -> Phase:
        """With parallel.offload, what lasts is on the host. A whole model's weights stay on the device."""
        away = ("gradients", "optimiser", *["weights"] * (self.rank.shards > 1)) * self.recipe.parallel.offload
        return Phase({k: v for k, v in terms.items() if k not in away}, {k: v for k, v in terms.items() if k in away})

    def phases(self) -> dict[str, Phase]:
        """`engine` and `teacher` are on devices of their own. On a CPU, device and host are one memory."""
        recipe, engine, runtime = self.recipe, self.engine, Phase({"runtime": RUNTIME * self._gpu}, {})
        trains, separate = self.name in TRAINING, recipe.engine.separate
        held = {"weights": self.rank.weights()}
        if trains:
            held["optimiser"] = self.rank.optimiser(getattr(recipe, self.name))
        always, asleep, phases, apart = [runtime], Phase({}, {}), {}, {}
        if self.name == "distill":
            always.append(self._waiting_teachers())
        if self.samples:
            always.append(Phase({}, {"weights in transit": engine.shelved(trains) // self.team}))
            awake = Phase(engine.awake(self.longest), engine.host(asleep=False))
            if separate:
                apart["engine"] = _join(runtime, awake)
            else:
                always += [runtime] * engine.has_copy  # the engine's process
                asleep = Phase({}, engine.host(asleep=True))
            phases["generate"] = [self._placed(held), *[awake] * (not separate)]
        if self.name == "distill":
            limit = recipe.distill.micro_batch_tokens
            phases["teach"] = [self._placed(held), asleep, Phase(self._scoring(limit), {})]
            if self._engines_teach:  # vLLM's own accounts leave out the logits of a prompt
                logits = recipe.engine.prefill_tokens * self.sizes.config.vocab_size * (self.sizes.size + 2 * FP32)
                if separate:
                    apart["teacher"] = _join(apart["engine"], Phase({"logits": logits}, {}))
                else:
                    phases["teach"] = [*phases["generate"], Phase({"logits": logits}, {})]
            elif recipe.placement.teacher_workers:
                apart["teacher"] = _join(runtime, self._whole_teacher(limit))
            elif self.rank.shards == 1:
                phases["teach"] = [self._placed(held), asleep, self._whole_teacher(limit)]
        if trains:
            steps = self.rank.training(getattr(recipe, self.name), self.longest)
            phases |= {name: [self._placed(terms), asleep] for name, terms in steps.items()}
        if trains or not self.samples:
            file = min(SHARD_BYTES, self.sizes.stored(recipe.model.qat))
            phases["save"] = [self._placed({"weights": held["weights"]}), asleep, Phase({}, {"a file": file})]
        return {name: _join(*parts, *always) for name, parts in phases.items()} | apart

    @property
    def _engines_teach(self) -> bool:
        return self.engine.is_vllm and not self.engine.merges_adapter and not self.recipe.placement.teacher_workers

    def _scoring(self, limit: int) -> Terms:
        return replace(self.rank, adapter=0, frozen=True).scoring(*self.rank.divided(limit, self.longest))

    def _waiting_teachers(self) -> Phase:
        recipe, count = self.recipe, len(self.recipe.domains) * len(EFFORTS)
        adapters, whole = count * self.sizes.adapter_bytes(self.rank.adapter), self.sizes.stored(recipe.model.qat)
        if self._engines_teach:  # they read each from the run directory
            return Phase({}, {})
        if actors := min(count, recipe.placement.teacher_workers):
            models = actors if adapters else count
            return Phase({}, {"teachers": (models * whole + adapters) // self.team})
        if self.rank.shards == 1:
            return Phase({}, {"teachers": whole + adapters if adapters else count * whole})
        if adapters:  # on the student's own base
            return Phase({"teachers": adapters}, {})
        return Phase({}, {"teachers": count * replace(self.rank, frozen=True).weights()})

    def _whole_teacher(self, limit: int) -> Phase:
        """One that has come to the device, where it reads whole sequences."""
        model = Rank(self.sizes, ParallelConfig(), 1, self._gpu, self.recipe.model.qat, frozen=True)
        adapters = len(self.recipe.domains) * len(EFFORTS) * self.sizes.adapter_bytes(self.rank.adapter)
        return Phase(
            {"teachers": (model.weights() + adapters) * self._gpu} | model.scoring(max(limit, self.longest)), {}
        )
