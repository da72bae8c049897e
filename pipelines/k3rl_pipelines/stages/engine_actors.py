"""Engine servers as Ray actors, and a store in Ray for the weights that must cross to other nodes."""

import os
import sys
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from k3rl.engine import EngineConfig, buckets
from k3rl.engine.backend import EngineDied, Spec
from k3rl.engine.remote.pool import EnginePool
from k3rl.engine.remote.server import EngineServer
from k3rl.engine.vllm.follower import Follower
from k3rl.errors import InputError, RunError
from k3rl.process import tune_process
from k3rl.team import Team
from k3rl_kernels import int16_products

_VISIBLE = "CUDA_VISIBLE_DEVICES"
#: These wait for Ray to start a lost actor again. Other calls fail at once, so that requests move on.
_STARTING_CALLS = "sync", "score", "begin_transfer", "start"


class _Place(NamedTuple):
    node: str
    gpus: str  # as in CUDA_VISIBLE_DEVICES


def on_ray() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def nodes_of_engine(config: EngineConfig) -> int:
    return config.vllm.nodes if config.backend == "vllm" else 1


def gpus_on_a_node(config: EngineConfig, device: str) -> int:
    """Those of one engine."""
    if device != "cuda":
        return 0
    return config.vllm.tensor_parallel // config.vllm.nodes if config.backend == "vllm" else 1


def _index_class() -> type:
    class Index:  # a local class travels whole, so its process need not import torch
        """Holds references to buckets, each of which stays on the node that made it until an engine asks."""

        def __init__(self) -> None:
            self._references: dict[str, object] = {}

        def get(self, key: str) -> object:
            return self._references[key]

        def put(self, key: str, reference: object) -> None:
            self._references[key] = reference

        def drop(self, key: str) -> None:
            del self._references[key]

    return Index


@dataclass(frozen=True)
class _RayBucket:
    index: str  # an actor's name
    key: str
    entries: tuple[buckets.Entry, ...]

    def tensors(self) -> dict[str, Tensor]:
        import ray

        (reference,) = ray.get(ray.get_actor(self.index).get.remote(self.key))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return buckets.views(torch.from_numpy(ray.get(reference)), self.entries)


class _RayStore:
    def __init__(self, index: str) -> None:
        import ray

        self._name, self._index = index, ray.get_actor(index)

    def put(self, tensors: Mapping[str, Tensor]) -> _RayBucket:
        import ray

        entries, size = buckets.lay_out(tensors)
        block = torch.empty(size, dtype=torch.uint8, device="cpu")
        buckets.fill(block, entries, tensors)
        bucket = _RayBucket(self._name, uuid.uuid4().hex, entries)
        ray.get(self._index.put.remote(bucket.key, [ray.put(block.numpy())]))  # in a list, Ray does not fetch it
        return bucket

    def discard(self, bucket: buckets.Bucket) -> None:
        assert isinstance(bucket, _RayBucket)
        self._index.drop.remote(bucket.key)

    def close(self) -> None:
        """Its buckets go when the index does."""


def _prepare_actor(spec: Spec, borrowed_gpus: str) -> str:
    """Returns its node's address."""
    import ray

    if borrowed_gpus:
        os.environ[_VISIBLE] = borrowed_gpus
    tune_process(spec.threads)
    return ray.util.get_node_ip_address()


class _EngineActor(EngineServer):
    def __init__(self, spec: Spec, borrowed_gpus: str, followers: list[str]) -> None:
        host = _prepare_actor(spec, borrowed_gpus)
        self._lifetime = ExitStack()  # open until the process ends
        self._lifetime.enter_context(int16_products(spec.int16_products))
        super().__init__(spec, host, [cast(Follower, _Remote(name)) for name in followers])


class _FollowerActor(Follower):
    def __init__(self, spec: Spec, borrowed_gpus: str) -> None:
        super().__init__(spec, _prepare_actor(spec, borrowed_gpus))


class _Remote:
    """An actor with the methods and the errors of the object inside it."""

    def __init__(self, name: str) -> None:
        import ray

        self._actor = ray.get_actor(name)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        import ray

        def call(*arguments: Any) -> Any:
            task = getattr(self._actor, method).options(max_task_retries=3 if method in _STARTING_CALLS else 0)
            try:
                return ray.get(task.remote(*arguments))
            except ray.exceptions.RayTaskError as error:
                raise error.cause if isinstance(error.cause, InputError | RunError) else error from None
            except ray.exceptions.RayError as error:
                raise EngineDied(f"Its process or its node was lost ({type(error).__name__}).") from None

        return call


class EngineActors:
    """The actors that this worker started. They end with it."""

    def __init__(self) -> None:
        self._own: list[Any] = []

    def start(self, spec: Spec, team: Team, is_one_machine: bool) -> EnginePool:
        """Every rank calls this, and gets a pool over the same servers. `is_one_machine` is said of the cluster."""
        import ray

        node = ray.get_runtime_context().get_node_id()
        ranks = team.gather([_Place(node, os.environ.get(_VISIBLE, ""))])
        is_job_on_one_node = all(other == node for other, _ in ranks)
        store: buckets.BucketStore
        if is_one_machine or (is_job_on_one_node and not spec.config.separate):
            store = buckets.SharedMemory()
        else:
            (index,) = team.gather([self._launch(_index_class(), **_on_node(node))] if team.is_rank_zero else [])
            store = _RayStore(index)

        gpus, nodes = gpus_on_a_node(spec.config, spec.device), nodes_of_engine(spec.config)
        if spec.config.separate:
            if gpus and not any(node["Resources"].get("GPU", 0) >= gpus for node in ray.nodes()):
                raise InputError(
                    f"An engine needs {gpus} GPUs of one node. "
                    "Lower engine.vllm.tensor_parallel, or raise engine.vllm.nodes."
                )
            apart = "", {"num_gpus": gpus, "scheduling_strategy": "DEFAULT"}  # outside the worker's placement group
            engines = [[apart] * nodes] * spec.config.replicas if team.is_rank_zero else []
        else:
            places = _borrowed_gpus(ranks, team.rank, gpus, nodes)
            engines = [[(place.gpus, _on_node(place.node)) for place in places]] if places else []
        names = team.gather([self._launch_engine(spec, parts, team.size) for parts in engines])
        servers = [cast(EngineServer, _Remote(name)) for name in names]
        return EnginePool(spec, servers, store, team, ray.util.get_node_ip_address())

    def _launch_engine(self, spec: Spec, parts: Sequence[tuple[str, dict[str, Any]]], clients: int) -> str:
        """`parts` has, for each of the engine's nodes, the GPUs that it borrows and Ray's options."""
        (gpus, options), *others = parts
        followers = [self._launch(_FollowerActor, spec, own, max_restarts=-1, **placed) for own, placed in others]
        # Each rank may have a poll, a call and a request for scores waiting at once.
        options = options | {"max_restarts": -1, "max_concurrency": 3 * clients + 1}
        return self._launch(_EngineActor, spec, gpus, followers, **options)

    def stop(self) -> None:
        while self._own:
            import ray

            ray.kill(self._own.pop())

    def _launch(self, kind: type, *arguments: Any, **options: Any) -> str:
        """Returns the actor's name."""
        import ray

        name = f"engine-{uuid.uuid4().hex}"
        self._own.append(ray.remote(kind).options(name=name, num_cpus=0, **options).remote(*arguments))
        return name


def _on_node(node: str) -> dict[str, Any]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _borrowed_gpus(ranks: list[_Place], rank: int, gpus: int, nodes: int) -> list[_Place]:
    """The places of the co-located engine that `rank` starts, if any. It has `gpus` on each of its `nodes`."""
    if not gpus:
        return [_Place(ranks[rank].node, "")] * nodes
    groups = [ranks[first : first + gpus] for first in range(0, len(ranks), gpus)]
    if len(ranks) % (gpus * nodes) or any(len({place.node for place in group}) > 1 for group in groups):
        raise InputError(
            f"A co-located engine takes the GPUs of {gpus * nodes} workers, {gpus} on a node, and this job's "
            f"{len(ranks)} do not divide so. Change engine.vllm.tensor_parallel or engine.vllm.nodes, or set "
            "engine.separate=true."
        )
    if rank % (gpus * nodes):
        return []
    own = groups[rank // gpus : rank // gpus + nodes]
    return [_Place(group[0].node, ",".join(place.gpus for place in group)) for group in own]
