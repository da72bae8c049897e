"""The built-in engine: continuous batching over the trainer's own model."""

from collections import deque
from dataclasses import dataclass, replace

import torch

from k3rl.engine.config import EngineConfig
from k3rl.engine.interface import Completion, Finish, Request
from k3rl.engine.sampling import sample, uniforms
from k3rl.model.base import LanguageModel
from k3rl.model.decoding import Decoding
from k3rl.model.layout import Memory, Packed

Tokens = tuple[int, ...]


@dataclass
class _Running:
    request: Request
    completion: Completion
    next_input: int


class BuiltinEngine:
    """Requests with equal prompts are prefilled once, and a conversation's next turn reads only its new tokens."""

    def __init__(self, model: LanguageModel, config: EngineConfig) -> None:
        self._model, self._config, self._version = model, config, 0
        self._waiting: deque[Request] = deque()
        self._steps_waited = 0
        self._running: list[_Running] = []  # in the order of the cache's rows
        self._cache = Decoding(model.device)
        self._between_turns: dict[int, tuple[Tokens, Memory]] = {}
        self._latest_prompt: dict[Tokens, Memory] = {}  # for a group that was admitted in two parts

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, request: Request) -> None:
        if len(request.tokens) < 2 or request.max_tokens < 1:
            raise ValueError("A request needs at least two prompt tokens, and room for one more.")
        self._waiting.append(request)

    def abort(self) -> list[Completion]:
        cut = [row.completion for row in self._running] + [Completion(request.key) for request in self._waiting]
        self._running, self._waiting, self._steps_waited = [], deque(), 0
        self._cache = Decoding(self._model.device)
        return [replace(completion, finish=Finish.ABORTED) for completion in cut]

    def release(self, key: int) -> None:
        self._between_turns.pop(key, None)

    def sleep(self) -> None:
        self.weights_changed(self._version)

    def weights_changed(self, version: int) -> None:
        if self._running:
            raise RuntimeError("The weights changed while requests were being decoded.")
        self._version, self._between_turns, self._latest_prompt = version, {}, {}
        self._cache = Decoding(self._model.device)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        ready = min(len(self._waiting), self._config.max_sequences - len(self._running))
        self._steps_waited += ready
        # A prefill holds up every running row, so newcomers gather until they have lost as many steps.
        if ready and self._steps_waited >= len(self._running):
            self._admit([self._waiting.popleft() for _ in range(ready)])
            self._steps_waited = 0
        return self._decode() if self._running else []

    def _admit(self, requests: list[Request]) -> None:
        """Prefill all but each prompt's last token; the next decoding step reads that one."""
        groups: dict[Tokens, list[Request]] = {}
        memories: dict[Tokens, Memory] = {}
        for request in requests:
            prompt = tuple(request.tokens[:-1])
            groups.setdefault(prompt, []).append(request)
            known, memory = self._between_turns.pop(request.key, ((), Memory()))
            memories.setdefault(prompt, memory if prompt[: len(known)] == known else Memory())
        memories |= {prompt: memory for prompt, memory in self._latest_prompt.items() if prompt in memories}
        self._prefill(memories)
        for prompt, group in groups.items():
            self._cache.add(memories[prompt], len(group))
            self._running += [_Running(request, Completion(request.key), request.tokens[-1]) for request in group]
            self._latest_prompt = {prompt: memories[prompt]}

    def _prefill(self, memories: dict[Tokens, Memory]) -> None:
        """Extend each memory to the end of its prompt, `prefill_tokens` at a time."""
        while True:
            chunks, room = {}, self._config.prefill_tokens
            for prompt, memory in memories.items():
                if chunk := prompt[memory.length : memory.length + room]:
                    chunks[prompt], room = chunk, room - len(chunk)
            if not chunks:
                return
            device, past = self._model.device, [memories[prompt] for prompt in chunks]
            layout = Packed([len(chunk) for chunk in chunks.values()], device, past, remember=True)
            self._model.features(torch.tensor([t for c in chunks.values() for t in c], device=device), layout)
            memories |= zip(chunks, layout.memories)

    def _decode(self) -> list[Completion]:
        model, rows = self._model, self._running
        self._cache.advance()
        inputs = torch.tensor([row.next_input for row in rows], device=model.device)
        draws = uniforms([row.request.seed for row in rows], self._cache.lengths)
        logits = model.logits(model.features(inputs, self._cache))
        tokens, logprobs = sample(logits, [row.request.temperature for row in rows], draws)

        finished = []
        for index in reversed(range(len(rows))):  # from the end, because the last row fills a gap
            request, completion = rows[index].request, rows[index].completion
            rows[index].next_input = tokens[index]
            completion.tokens.append(tokens[index])
            completion.logprobs.append(logprobs[index])
            completion.versions.append(self._version)
            if tokens[index] in request.stop_tokens:
                completion.finish = Finish.STOP
                known = (*request.tokens, *completion.tokens[:-1])
                self._between_turns[request.key] = known, self._cache.memory(index)
            elif len(completion.tokens) < request.max_tokens:
                continue
            finished.append(completion)
            self._cache.remove(index)
            rows[index] = rows[-1]
            rows.pop()
        return finished
