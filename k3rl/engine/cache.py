"""Sequences in the paged cache: starting one from a cached prefix, growing it, and leaving its prefix for others."""

from dataclasses import dataclass, field

from k3rl.engine.config import EngineConfig
from k3rl.engine.interface import Completion, Request
from k3rl.engine.pages import PAGE, CacheShape, Capacity, Pages, Slot, States, pages_for
from k3rl.engine.prefixes import Block, Prefixes


@dataclass(eq=False)
class Row:
    """A request on its way through the engine."""

    request: Request
    completion: Completion
    tokens: list[int]  # the prompt and what has been sampled
    arrival: int
    length: int = 0  # of those tokens, the ones in the cache
    table: list[int] = field(default_factory=list)  # their pages
    blocks: list[Block] = field(default_factory=list)  # the root, and the whole pages that are in the prefix cache
    states: States = field(default_factory=dict)  # after them; a decoding row's are in `Pages.states` instead

    @property
    def next_slot(self) -> Slot:
        """Where the first token that is not in the cache will go."""
        return self.table[self.length // PAGE], self.length % PAGE


class Cache:
    def __init__(self, shape: CacheShape, capacity: Capacity, config: EngineConfig) -> None:
        self.pages = Pages(shape, capacity)
        self._keeps_prefixes = config.prefix_cache
        self.prefixes = Prefixes(self.pages, int(config.host_cache_gib * 2**30))

    def start(self, row: Row, spare: int) -> bool:
        """Give `row` pages for all its tokens, filled as far as they are cached. False unless `spare` would be left."""
        found = self.prefixes.match(row.request.adapter, row.tokens, len(row.tokens) - 1)
        path = found.path()
        states = found.states or self.pages.shape.states
        whole = found.end // PAGE  # of the path's blocks, those that fill a page
        in_use = sum(block.users > 0 for block in path)
        if self.prefixes.available < pages_for(len(row.tokens)) + len(path) - whole - in_use + spare:
            return False
        root = path[0].parent if path else found
        assert root
        row.table = self.prefixes.use(path)
        row.length = found.end
        row.blocks = [root, *path[:whole]]
        row.states = {key: x.to(self.pages.device) for key, x in states.items()}
        if len(path) > whole:  # a leaf's page is shared, so the row writes to a copy
            shared = row.table[-1]
            row.table[-1] = self.prefixes.new_page(self.pages.content(shared))
            self.pages.let_go(shared)
            self.prefixes.unuse(path[whole:])
        row.table += [self.prefixes.new_page() for _ in range(pages_for(len(row.tokens)) - len(row.table))]
        return True

    def grow(self, row: Row, tokens: int) -> bool:
        """Make room for so many more of the row's tokens, if there is any."""
        while row.length + tokens > PAGE * len(row.table):
            if not self.prefixes.available:
                return False
            row.table.append(self.prefixes.new_page())
        return True

    def publish(self, row: Row, owner: int | None, goes_on: bool) -> None:
        """Put the row's cached tokens and its `states` into the prefix cache."""
        if not self._keeps_prefixes:
            return
        for number in range(len(row.blocks) - 1, row.length // PAGE):
            tokens = tuple(row.tokens[number * PAGE : (number + 1) * PAGE])
            own = row.table[number]
            block = self.prefixes.extend(row.blocks[-1], tokens, own, owner)
            row.blocks.append(block)
            assert block.page is not None
            row.table[number] = self.pages.hold(block.page)  # another's, if that computed the same tokens first
            self.pages.let_go(own)
        rest = tuple(row.tokens[row.blocks[-1].end : row.length])
        if not rest:
            if row.length:
                self.prefixes.checkpoint(row.blocks[-1], row.states)
        elif not goes_on or self.prefixes.available:
            page = row.table[row.length // PAGE]
            page = self.prefixes.new_page(self.pages.content(page)) if goes_on else self.pages.hold(page)
            leaf = self.prefixes.extend(row.blocks[-1], rest, page, owner)
            self.pages.let_go(page)
            self.prefixes.checkpoint(leaf, row.states)
            self.prefixes.unuse([leaf])

    def leave(self, row: Row) -> None:
        for page in row.table:
            self.pages.let_go(page)
        self.prefixes.unuse(row.blocks[1:])
        row.length = 0
        row.table, row.blocks = [], []
        row.states = {}

    def routes(self, row: Row) -> list[bytes]:
        """Those of the row's cached tokens that its completion does not have yet."""
        if not self.pages.shape.routes:
            return []
        first = row.request.routed + len(row.completion.routes)
        routes = self.pages.routes[row.table[first // PAGE :]].flatten(0, 1)[first % PAGE :]
        return [route.tobytes() for route in routes[: max(0, row.length - first)].cpu().numpy()]
