"""The built-in engine: continuous batching over the trainer's own model and a paged cache."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import count, islice, repeat

import torch
from torch import Tensor

import k3rl_kernels as kernels
from k3rl.engine.admission import Queue
from k3rl.engine.cache import Cache, Row
from k3rl.engine.config import EngineConfig
from k3rl.engine.interface import Completion, Finish, Request
from k3rl.engine.layouts import Decoding, Prefill, Verifying
from k3rl.engine.lookup import Lookup
from k3rl.engine.own_caches import OwnCaches
from k3rl.engine.pages import PAGE, CacheShape, Capacity
from k3rl.engine.sampling import sample, uniforms
from k3rl.engine.speculation import Drafter
from k3rl.errors import InputError
from k3rl.images import Image
from k3rl.model import sharding
from k3rl.model.adapters import Adapters
from k3rl.model.base import DecodingStep, KeepsOwnCache, LanguageModel
from k3rl.model.layout import Memory


class BuiltinEngine:
    """A row waits, is prefilled up to its last token but one, and then decodes. A step does some of each."""

    def __init__(self, model: LanguageModel, config: EngineConfig) -> None:
        self._model, self._config = model, config
        self._version = 0
        self._adapters = Adapters(model)
        self._shape = CacheShape.of(model, config.routing_replay)
        self._own_caches: OwnCaches | None = None
        if isinstance(model, KeepsOwnCache):  # pages then only count its tokens, and hold no prefix to reuse
            self._own_caches = OwnCaches(model, self._adapters, config.prefill_tokens)
            self._config = config.model_copy(update={"prefix_cache": False})
        self.drafter = Drafter(model, config.draft_path, config.draft_tokens) if config.draft_path else None
        if self.drafter:
            self._shape = self.drafter.extend(self._shape)
        self._lookup = Lookup() if config.lookup_tokens and not (self.drafter or self._own_caches) else None
        # The most tokens of a row in a decoding step.
        self._width = 1 + config.draft_tokens * bool(self.drafter) + config.lookup_tokens * bool(self._lookup)
        self._capacity = Capacity.within(config.cache_gib, self._shape, config.max_sequences)
        self._rows: dict[int, Row] = {}  # all that are unfinished, by key
        self._waiting = Queue(config.shares, self._capacity)
        self._arrivals = count()
        self._prefilling: list[Row] = []
        self._decoding: list[Row] = []  # in the order of their states
        self._steps_waited = 0  # by the prompts that wait for a prefill, summed
        self._overfull = False  # whether a row was sent back for want of pages, and none has ended since
        self._encoded: dict[Image, Tensor] = {}  # kept while a prompt that has the image is being read
        # A copy of every weight would undo the sharding of a model.
        self._packed_weights: kernels.KeptWeights | None = None if sharding.is_sharded(model.head) else {}
        self._fused_steps: dict[str, DecodingStep | None] = {}  # by the active adapter
        #: The most tokens of one sequence. Room is kept for the copy of a shared page, and for drafted tokens.
        self.longest = min(model.context_length, PAGE * (self._capacity.pages - 1) - (self._width - 1))

    @cached_property
    def _cache(self) -> Cache:
        """With 16-bit products it is FP16, but holds no more tokens, so an exact evaluation has the same limits."""
        is_rounded = kernels.rounds_products_with(self._model.head)
        return Cache(self._shape.with_fp16_entries() if is_rounded else self._shape, self._capacity, self._config)

    @property
    def busy(self) -> bool:
        return bool(self._rows)

    @property
    def decoding(self) -> bool:
        return bool(self._decoding)

    @property
    def unread(self) -> dict[int, int]:
        """The tokens that are left of each prompt that is being prefilled, by key."""
        return {row.request.key: len(row.tokens) - 1 - row.length for row in self._prefilling}

    @property
    def cache_bytes(self) -> int:
        """In use on the device, by running sequences and by cached prefixes."""
        pages = self._capacity.pages - self._cache.pages.free
        states = len(self._prefilling) + len(self._decoding) + self._cache.prefixes.checkpoints
        return pages * self._cache.pages.shape.page_bytes + states * self._shape.state_bytes

    def submit(self, request: Request) -> None:
        if not request.tokens or request.max_tokens < 1 or request.key in self._rows:
            raise ValueError("A request needs a prompt, room for one more token, and a key that is not running.")
        if len(request.tokens) >= self.longest:
            cause = "the model's context" if self.longest == self._model.context_length else "engine.cache_gib"
            raise InputError(f"A sequence has {len(request.tokens)} tokens, but {cause} allows {self.longest} in all.")
        self._adapters.check(request.adapter)
        row = Row(request, Completion(request.key), list(request.tokens), next(self._arrivals))
        self._rows[request.key] = row
        self._waiting.add(row)

    def progress(self, key: int) -> Completion:
        """What an unfinished request has so far."""
        return self._rows[key].completion

    @torch.inference_mode()
    def cancel(self, key: int) -> Completion:
        row = self._rows.pop(key)
        self._take_out(row)
        return replace(row.completion, finish=Finish.ABORTED)

    def abort(self) -> list[Completion]:
        return [self.cancel(key) for key in list(self._rows)]

    def release(self, key: int) -> None:
        if "_cache" in vars(self):
            self._cache.prefixes.forget(key)

    def sleep(self) -> None:
        if self._prefilling or self._decoding:
            raise RuntimeError("The cache is dropped while requests are being decoded.")
        if "_cache" in vars(self):
            self._cache.prefixes.clear()
            del self._cache
        if self._own_caches:
            self._own_caches.clear()
        if self._packed_weights:
            self._packed_weights.clear()
        self._fused_steps.clear()
        self._steps_waited = 0
        self._overfull = False
        self._encoded = {}

    def weights_changed(self, version: int) -> None:
        self.sleep()
        self._version = version

    @torch.inference_mode()
    def step(self, limits: Mapping[int, int] | None = None) -> list[Completion]:
        """`limits` has the most tokens to prefill in this step, for the keys that it names."""
        with kernels.keeping_weights(self._packed_weights):
            return self._step(limits or {})

    def _step(self, limits: Mapping[int, int]) -> list[Completion]:
        self._admit()
        if self._prefilling:
            self._steps_waited += len(self._prefilling)
            # A prefill holds up every decoding row, so a few short prompts gather until they have lost as many steps.
            is_due = any(limits.values()) or self._steps_waited >= len(self._decoding)
            if is_due or sum(self.unread.values()) >= self._config.prefill_tokens:
                self._prefill(limits)
                self._admit()  # those that waited for one of these prompts
        self._make_room()
        return self._decode() if self._decoding else []

    def _admit(self) -> None:
        admitted = self._prefilling + self._decoding
        if not self._waiting or len(admitted) == self._capacity.rows or (self._overfull and admitted):
            return
        for row in self._waiting.turns(admitted):
            if self._config.prefix_cache and any(self._can_reuse(row, other) for other in self._prefilling):
                continue
            rows = len(self._prefilling) + len(self._decoding)
            if rows == self._capacity.rows or not self._cache.start(row, spare=rows):  # each will soon need a page
                return
            self._waiting.remove(row)
            if not row.completion.tokens:
                row.completion.cached = row.length
            if self._own_caches:  # it reads the prompt in the row's first decoding step
                row.length = len(row.tokens) - 1
            if row.length < len(row.tokens) - 1:
                self._prefilling.append(row)
            else:
                self._start_decoding(row)

    def _can_reuse(self, row: Row, other: Row) -> bool:
        """Whether `row` does better to wait until the prompt that `other` is reading is in the prefix cache."""
        if row.request.adapter != other.request.adapter:
            return False
        if row.tokens == other.tokens:
            return True
        if self._shape.states:  # a hit needs a checkpoint, which only the prompt's end will have
            return False
        next_page_end = other.blocks[-1].end + PAGE
        both_fill_it = next_page_end < min(len(row.tokens), len(other.tokens))
        return both_fill_it and row.tokens[:next_page_end] == other.tokens[:next_page_end]

    def _features(
        self, rows: Sequence[Row], lengths: Sequence[int], layout: Prefill | Decoding, tokens: Tensor
    ) -> Tensor:
        """The model's features of the flat `tokens`. `lengths` says how many of them each row has."""
        drafting = self.drafter.following(layout) if self.drafter else nullcontext()
        with self._adapters.mixed([row.request.adapter for row in rows], lengths), drafting:
            return self._model.features(tokens, layout)

    def _prefill(self, limits: Mapping[int, int]) -> None:
        """Read `prefill_tokens` of the prompts. Each one's last token is left to the decoding step."""
        rows: list[Row] = []
        lengths: list[int] = []
        room = self._config.prefill_tokens
        for row in sorted(self._prefilling, key=lambda row: row.request.key in limits):
            length = min(room, len(row.tokens) - 1 - row.length, limits.get(row.request.key, room))
            if length:
                rows.append(row)
                lengths.append(length)
                room -= length
        if not rows:
            return
        past = [Memory(row.length, row.states) for row in rows]
        layout = Prefill(self._cache.pages, [row.table for row in rows], past, lengths)
        layout.images = [image for row in rows for image in row.request.images]
        layout.encoded = self._encoded
        unread_tokens = [token for row, n in zip(rows, lengths) for token in row.tokens[row.length : row.length + n]]
        self._features(rows, lengths, layout, torch.tensor(unread_tokens, device=self._model.device))
        for row, memory in zip(rows, layout.memories):
            row.length, row.states = memory.length, memory.states
            if row.length == len(row.tokens) - 1:
                key = row.request.key  # a first prompt outlives its conversation, for the rest of its group
                self._cache.publish(row, key if self._cache.prefixes.knows(key) else None, goes_on=True)
                self._prefilling.remove(row)
                self._start_decoding(row)
        unread = {image for row in self._prefilling for image in row.request.images}
        self._encoded = {image: x for image, x in self._encoded.items() if image in unread}
        self._steps_waited = 0

    def _start_decoding(self, row: Row) -> None:
        for key, store in self._cache.pages.states.items():
            store[len(self._decoding)] = row.states[key]
        row.states = {}
        self._decoding.append(row)

    def _take_out(self, row: Row) -> None:
        """What the row has computed stays in the prefix cache."""
        if not row.table:
            return self._waiting.remove(row)
        cache = self._cache
        place = None if row in self._prefilling else self._decoding.index(row)
        if place is not None:
            row.states = {key: store[place] for key, store in cache.pages.states.items()}
            row.completion.routes += cache.routes(row)
        cache.publish(row, row.request.key, goes_on=False)
        cache.leave(row)
        self._overfull = False
        if place is None:
            return self._prefilling.remove(row)
        self._decoding[place] = self._decoding[-1]
        self._decoding.pop()
        if place < len(self._decoding):
            for store in cache.pages.states.values():
                store[place] = store[len(self._decoding)]

    def _make_room(self) -> None:
        """When pages run out, the newest row goes back to wait, and none is admitted until another has ended."""
        while not all(self._cache.grow(row, self._width) for row in self._decoding):
            newest = max(self._prefilling + self._decoding, key=lambda row: row.arrival)
            self._take_out(newest)
            self._waiting.add(newest, first=True)
            self._overfull = True

    def _decode(self) -> list[Completion]:
        rows = self._decoding
        if self.drafter:
            going_on = self._speculate(rows, self.drafter)
        elif any(guesses := [self._guess(row) for row in rows]):
            going_on = self._check_guesses(rows, guesses)
        else:
            going_on = self._sample(rows)
        finished = [self._rows.pop(row.request.key) for row, goes_on in zip(rows, going_on) if not goes_on]
        for row in finished:
            self._take_out(row)
        return [row.completion for row in finished]

    def _last_features(self, rows: Sequence[Row]) -> tuple[Tensor, list[Row], list[int]]:
        """Rows that are equal so far, as a group's often are, go through the model once. See `_distinct`."""
        pages = self._cache.pages
        # Recurrent states and a model's own caches are updated row by row, so every row is then computed.
        distinct, sources = (
            (list(rows), list(range(len(rows)))) if pages.states or self._own_caches else _distinct(rows)
        )
        if self._own_caches:
            return self._own_caches.features(rows), distinct, sources
        layout = Decoding(pages, [row.table for row in distinct], [row.length for row in distinct])
        features = self._step_features(distinct, [row.tokens[-1:] for row in distinct], layout)
        pairs = zip(rows, (distinct[source] for source in sources))
        pages.copy_tokens([(source.next_slot, row.next_slot) for row, source in pairs if row is not source])
        return features, distinct, sources

    def _step_features(self, rows: Sequence[Row], read: Sequence[list[int]], layout: Decoding) -> Tensor:
        """The features of a decoding step, in which each row reads its list of `read`."""
        tokens = torch.tensor([token for own in read for token in own], device=self._model.device)
        fused = self._fused_step(rows)
        if fused:
            return fused(tokens, layout.positions, layout.table)
        return self._features(rows, list(map(len, read)), layout, tokens)

    def _fused_step(self, rows: Sequence[Row]) -> DecodingStep | None:
        """The model's decoding step in one call, if it has one. Its weights hold only the active adapter."""
        if not (self._model.device.type == "cpu" and kernels.keeps_weights()):
            return None
        if any(row.request.adapter is not None for row in rows):
            return None
        active = self._adapters.active
        if active not in self._fused_steps:
            self._fused_steps[active] = self._model.fused_decoding(self._cache.pages.layers)
        return self._fused_steps[active]

    def _sample(self, rows: Sequence[Row]) -> list[bool]:
        """Give each row a token. Returns whether each goes on."""
        features, distinct, sources = self._last_features(rows)
        logits = self._model.logits(features)
        draws = uniforms([row.request.seed for row in rows], [len(row.tokens) for row in rows])
        tokens, logprobs = _sample_as_requested(logits, [row.request for row in distinct], draws, sources)
        return list(map(self._extend, rows, tokens, logprobs))

    def _speculate(self, rows: Sequence[Row], drafter: Drafter) -> list[bool]:
        pages = self._cache.pages
        before = [row.length for row in rows]
        read, q = drafter.propose(pages, rows)
        widths = [self._width] * len(rows)
        layout = Verifying(pages, [row.table for row in rows], before, widths)
        logits = self._model.logits(self._features(rows, widths, layout, read.flatten()))
        going_on = []
        for row, length, (tokens, logprobs) in zip(rows, before, drafter.verify(rows, logits, read, q)):
            going_on.append(all(map(self._extend, repeat(row), tokens, logprobs)))  # stops where the row ends
            drafter.count(len(tokens), row.length - length)
        layout.keep([row.length - length for row, length in zip(rows, before)])
        return going_on

    def _guess(self, row: Row) -> list[int]:
        if not self._lookup:
            return []
        left = min(row.request.max_tokens - len(row.completion.tokens), self.longest - len(row.tokens))
        return self._lookup.guess(row.tokens, min(self._width, left) - 1, row.request.stop_tokens)

    def _check_guesses(self, rows: Sequence[Row], guesses: Sequence[list[int]]) -> list[bool]:
        """Give each row tokens, up to the first that was not guessed. Returns whether each goes on."""
        before = [row.length for row in rows]
        read = [row.tokens[-1:] + own for row, own in zip(rows, guesses)]
        layout = Verifying(self._cache.pages, [row.table for row in rows], before, list(map(len, read)))
        logits = self._model.logits(self._step_features(rows, read, layout))
        requests = [row.request for row, own in zip(rows, read) for _ in own]
        positions = [len(row.tokens) + n for row, own in zip(rows, read) for n in range(len(own))]
        draws = uniforms([request.seed for request in requests], positions)
        sampled = zip(*_sample_as_requested(logits, requests, draws))
        going_on = []
        for row, own in zip(rows, guesses):
            drawn = list(islice(sampled, len(own) + 1))  # one for each guess, and one after the last
            for guess, (token, logprob) in zip([*own, None], drawn):
                goes_on = self._extend(row, token, logprob)
                if token != guess:
                    break
            going_on.append(goes_on)
        layout.keep([row.length - length for row, length in zip(rows, before)])
        return going_on

    def _extend(self, row: Row, token: int, logprob: float) -> bool:
        """The row's last token is in the cache now, and this one follows it. Returns whether the row goes on."""
        request, completion = row.request, row.completion
        if self._lookup:
            self._lookup.learn(row.tokens, token)
        row.length += 1
        row.tokens.append(token)
        completion.tokens.append(token)
        completion.logprobs.append(logprob)
        completion.versions.append(self._version)
        if token in request.stop_tokens:
            completion.finish = Finish.STOP
            return False
        return len(completion.tokens) < request.max_tokens and len(row.tokens) < self.longest


def _sample_as_requested(
    logits: Tensor, requests: Sequence[Request], draws: Tensor, rows: Sequence[int] | None = None
) -> tuple[list[int], list[float]]:
    """`sample`, where each row of `logits` has its request's temperature, top-k and top-p."""
    temperatures = [request.temperature for request in requests]
    cuts = [(request.top_k, request.top_p) for request in requests]
    return sample(logits, temperatures, draws, cuts, rows)


def _distinct(rows: Sequence[Row]) -> tuple[list[Row], list[int]]:
    """One row for each distribution that is to be sampled, and the place among those of each row's."""
    distinct: list[Row] = []
    sources: list[int] = []
    alike: dict[tuple[object, ...], list[int]] = {}
    for row in rows:
        request = row.request
        key = request.adapter, request.temperature, request.top_k, request.top_p, len(row.tokens), *row.tokens[-8:]
        candidates = alike.setdefault(key, [])
        source = next((place for place in candidates if distinct[place].tokens == row.tokens), len(distinct))
        if source == len(distinct):
            candidates.append(source)
            distinct.append(row)
        sources.append(source)
    return distinct, sources
