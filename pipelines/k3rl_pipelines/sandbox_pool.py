"""One sandbox pool on each node, in a Ray actor. It imports no torch, so it stays small and quick to answer."""

import logging
from dataclasses import dataclass
from typing import Any

from k3rl_sandbox import SandboxConfig, SandboxDied, SandboxError
from k3rl_sandbox.pool import Pool, places


class _PoolActor:
    def __init__(self, config: SandboxConfig) -> None:
        logging.basicConfig(format="warning: %(message)s")
        self._pool = Pool(places(config), config.pool.park_after)

    async def call(self, *arguments: Any, **options: Any) -> tuple[Any, Exception | None]:
        """Errors travel as values, because Ray would change their type."""
        try:
            return await self._pool.call(*arguments, **options), None
        except (OSError, SandboxError, SandboxDied) as error:
            return None, error

    async def close(self) -> None:
        await self._pool.close()


@dataclass
class NodePools:
    """A `k3rl_sandbox.pool.Call` that reaches the pool on the caller's node."""

    actors: dict[str, Any]
    _own: Any = None

    @classmethod
    def start(cls, config: SandboxConfig) -> "NodePools":
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # The pool does the queueing. If it dies it comes back empty, and episodes return to their last save.
        kind: Any = ray.remote(num_cpus=0, max_concurrency=1_000_000, max_restarts=-1)(_PoolActor)
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        homes = {node: NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes}
        return cls({node: kind.options(scheduling_strategy=place).remote(config) for node, place in homes.items()})

    async def __call__(self, name: str, method: str, *arguments: Any, **options: Any) -> Any:
        import ray

        self._own = self._own or self.actors[ray.get_runtime_context().get_node_id()]
        call = self._own.call
        if method in ("start", "restore"):  # these are safe to repeat, so they wait for a pool that is restarting
            call = call.options(max_task_retries=30)
        try:
            result, error = await call.remote(name, method, *arguments, **options)
        except ray.exceptions.RayActorError:
            raise SandboxError("The node's sandbox pool died.") from None
        if error:
            raise error
        return result

    def close(self) -> None:
        import ray

        ray.wait(
            closing := [actor.close.remote() for actor in self.actors.values()], num_returns=len(closing), timeout=10
        )
