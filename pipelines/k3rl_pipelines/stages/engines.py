"""Gives a job the engine that its recipe asks for."""

import logging
import uuid
from collections.abc import Mapping
from pathlib import Path

from k3rl.engine import BuiltinEngine, Engine
from k3rl.engine.backend import Spec
from k3rl.engine.remote.pool import EnginePool, local_pool
from k3rl.engine.remote.teachers import VllmTeachers
from k3rl.engine.vllm.launch import check_installation
from k3rl.model import sharding
from k3rl.model.base import LanguageModel
from k3rl.team import Team
from k3rl_pipelines.config.recipe import Recipe
from k3rl_pipelines.stages.engine_actors import EngineActors, gpus_on_a_node, nodes_of_engine, on_ray

_log = logging.getLogger(__name__)


def resources(recipe: Recipe) -> list[dict[str, int]]:
    """What each running job that samples asks Ray for beyond its workers: an entry for each node of each engine."""
    config = recipe.engine
    if not config.separate:
        return []
    entries = config.replicas * nodes_of_engine(config)
    return [{"CPU": 0, "GPU": gpus_on_a_node(config, recipe.placement.device)}] * entries


class Engines:
    """A worker's engines. Every rank of a job makes the same calls."""

    def __init__(self, recipe: Recipe) -> None:
        if recipe.engine.backend == "vllm" and on_ray():
            check_installation(recipe.engine)  # now, rather than after SFT
        self.log_folder: Path | None = None  # for vLLM's logs
        self._recipe = recipe
        self._actors = EngineActors()
        self._pool: EnginePool | None = None
        self._pool_spec: Spec | None = None  # as it was asked for
        self._pool_name = ""  # the same on all ranks that share the pool's servers
        self._is_open = False

    def match_precision(self, model: LanguageModel) -> None:
        """Give the experts the inputs that the engine's will have."""
        config = self._recipe.engine
        if config.backend == "vllm" and config.vllm.expert_inputs == "bf16":
            model.quantize_expert_inputs(False)

    def open(self, model: LanguageModel, team: Team, drafts: bool = True) -> Engine:
        """An engine for `model`. The one that was opened before must not be used again."""
        recipe, config = self._recipe, self._recipe.engine
        if not drafts:
            config = config.model_copy(update={"draft_path": None})
        if recipe.deterministic:  # rounding depends on the guesses, and a restart forgets where they came from
            config = config.model_copy(update={"lookup_tokens": 0})
        is_sharded = any(map(sharding.is_sharded, model.parameters()))
        if not (config.backend == "vllm" or config.separate or is_sharded):
            self.stop()
            return BuiltinEngine(model, config)
        context, device = recipe.rollout.max_context, recipe.placement.device
        spec = Spec.of(model, config, context, device, recipe.model.trust_remote_code, self.log_folder)
        pool = self._reusable(spec, team) or self._start(spec, team)
        self._is_open = True
        pool.attach(model)
        return pool

    def _reusable(self, spec: Spec, team: Team) -> EnginePool | None:
        """The last pool, if every rank has it and it suits. No rank uses it any more once this returns."""
        suits = self._pool and (self._pool_spec, self._pool.team) == (spec, team)
        names = set(team.gather([self._pool_name if suits else None]))
        return self._pool if suits and len(names) == 1 else None

    def _start(self, spec: Spec, team: Team) -> EnginePool:
        self.stop()
        if self._recipe.deterministic and team.is_rank_zero:
            _log.warning("An engine in another process batches requests as they come, so runs may differ.")
        self._pool_spec, self._pool_name = spec, team.gather([uuid.uuid4().hex])[0]
        if on_ray():
            self._pool = self._actors.start(spec, team, is_one_machine=not self._recipe.ray.address)
        else:
            self._pool = local_pool(spec, replicas=1)
        return self._pool

    def detach(self) -> None:
        """Let go of the model of the engine that was opened last, which must not be used again."""
        if self._pool:
            self._pool.detach()

    def teachers(self, folders: Mapping[str, Path]) -> VllmTeachers | None:
        """Teachers on the open engines, if those are vLLM's and can take them."""
        pool = self._pool
        if not pool or not pool.spec.is_vllm or (pool.spec.adapter and pool.spec.merges_adapter):
            return None
        if pool.spec.transport == "nccl":  # a teacher would displace weights that the engine cannot fetch again
            return None
        return VllmTeachers(pool, folders)

    def close(self) -> None:
        """After a job that went well. vLLM is slow to start, so if the next job has these workers too, it sleeps."""
        pool, placement = self._pool, self._recipe.placement
        if not (pool and self._is_open):
            return
        self._is_open = False
        has_same_workers = pool.team.size == 1 or placement.workers == placement.expert_workers
        if has_same_workers and not self._recipe.engine.separate and not pool.team.any(pool.busy):
            pool.sleep()
            pool.detach()
        else:
            pool.team.barrier()  # until no rank uses the engines that this one started
            self.stop()

    def stop(self) -> None:
        """End every engine that this worker started. It is no collective, so a rank that has failed may call it."""
        if self._pool and on_ray():
            self._pool.disconnect()
        elif self._pool:
            self._pool.close()
        self._actors.stop()
        self._pool, self._is_open = None, False
