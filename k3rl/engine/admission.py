"""The requests that wait, and whose turn it is."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from k3rl.engine.cache import Row
from k3rl.engine.pages import Capacity, pages_for


class Queue:
    """First come, first served, except that a class which has used up its share lets the others pass."""

    def __init__(self, shares: Mapping[str, float], capacity: Capacity) -> None:
        self._shares, self._capacity = shares, capacity
        self._classes: dict[str, deque[Row]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._classes.values()))

    def __iter__(self) -> Iterator[Row]:
        return (row for rows in self._classes.values() for row in rows)

    def add(self, row: Row, first: bool = False) -> None:
        rows = self._classes.setdefault(row.request.kind, deque())
        rows.insert(0 if first else len(rows), row)

    def remove(self, row: Row) -> None:
        self._classes[row.request.kind].remove(row)

    def turns(self, admitted: Iterable[Row]) -> Iterator[Row]:
        """Rows in their turn. Each counts against its class once it has been yielded."""
        rows, pages = Counter[str](), Counter[str]()

        def count(row: Row) -> None:
            rows[row.request.kind] += 1
            pages[row.request.kind] += pages_for(len(row.tokens))

        def fits(row: Row) -> bool:
            kind = row.request.kind
            share = self._shares.get(kind)
            if share is None or not rows[kind]:
                return True
            wanted = pages[kind] + pages_for(len(row.tokens))
            return rows[kind] + 1 <= share * self._capacity.rows and wanted <= share * self._capacity.pages

        for row in admitted if self._shares else ():
            count(row)
        lines = [deque(islice(line, self._capacity.rows)) for line in self._classes.values()]
        while True:
            ready = [line for line in lines if line and fits(line[0])]
            if not ready:
                return
            row = min(ready, key=lambda line: line[0].arrival).popleft()
            count(row)
            yield row
