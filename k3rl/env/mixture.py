"""Several environments as one domain."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, repeat

from k3rl.chat import Message
from k3rl.env.environment import Environment, Split
from k3rl.env.hooks import call_hook
from k3rl.env.state import State, Task
from k3rl.interleaving import interleave
from k3rl.seeds import derive


class Mixture(Environment):
    """`parts` maps a name to an environment and its weight. Each task is run by the one that made it."""

    def __init__(self, parts: Mapping[str, tuple[Environment, float]]) -> None:
        self.parts = dict(parts)

    def for_task(self, task: Task) -> Environment:
        return self.parts[task.source][0]

    def tasks(self, split: Split, seed: int) -> Iterator[Task]:
        """In proportion to the weights, until a part runs out; the others then go on."""
        return self._interleave({name: part.tasks(split, seed) for name, (part, _) in self.parts.items()})

    def training_stream(self, seed: int) -> Iterator[Task]:
        """A small part goes round again, so the proportions hold."""
        stream = self._interleave(self._training_streams(seed))
        rng = random.Random(seed)
        while True:
            block = list(islice(stream, 2 * len(self.parts) + 3))
            yield from rng.sample(block, len(block))  # or a part could fall in step with the efforts, which take turns

    def training_tasks(self, count: int, seed: int) -> list[Task]:
        """In proportion for any count."""
        blanks = self._interleave({name: repeat(Task("")) for name in self.parts})
        order = [task.source for task in islice(blanks, count)]
        random.Random(seed).shuffle(order)
        streams = self._training_streams(seed)
        return [replace(next(streams[name]), source=name) for name in order]

    def _training_streams(self, seed: int) -> dict[str, Iterator[Task]]:
        return {name: part.training_stream(derive(seed, name)) for name, (part, _) in self.parts.items()}

    def _interleave(self, streams: dict[str, Iterator[Task]]) -> Iterator[Task]:
        weights = {name: weight for name, (_, weight) in self.parts.items()}
        return (replace(task, source=name) for name, task in interleave(streams, weights))

    async def score(self, state: State, reply: Message) -> float:
        return await call_hook(self.for_task(state.task).score, state, reply)
