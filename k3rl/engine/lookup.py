"""N-gram speculative decoding: the next tokens are guessed from what followed the last few in earlier replies.

The model checks the guesses in one pass. Each position is sampled with plain decoding's own draw, and a guess counts
only if that gives the same token. So the reply is plain decoding's, up to rounding.
"""

from collections.abc import Collection, Sequence

_CONTEXTS = (16, 6, 4, 2)  # lengths; a long one is seldom seen again, and a short one is often ambiguous
_MOST_TRUST = 7
_RATE = 0.02  # at which a chance moves towards each new outcome
_LEAST_CHANCE = 0.3  # that a guess and all before it are right, below which checking it costs more than it saves
_MOST_ENTRIES = 2**16  # of each length, which makes about 35 MiB in all


class _Table:
    """The token that follows each context of one length, and a trust in it that rises whenever it does."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._entries: dict[int, tuple[int, int]] = {}  # by hash: if two contexts collide, a guess is only wrong
        self._chances = [0.5] * (_MOST_TRUST + 1)  # how often the entries with each trust have lately been right

    def learn(self, before: Sequence[int], token: int) -> None:
        if len(self._entries) >= _MOST_ENTRIES:
            self._entries.clear()
        context = hash(tuple(before[-self._length :]))
        if context not in self._entries:
            self._entries[context] = token, 0
            return
        expected, trust = self._entries[context]
        self._chances[trust] += _RATE * ((token == expected) - self._chances[trust])
        if token == expected:
            self._entries[context] = token, min(trust + 1, _MOST_TRUST)
        else:
            self._entries[context] = (expected, trust // 2) if trust else (token, 0)

    def expect(self, before: Sequence[int]) -> tuple[float, int]:
        """The chance that a token is next, and that token."""
        entry = self._entries.get(hash(tuple(before[-self._length :])))
        if entry is None:
            return 0.0, 0
        token, trust = entry
        return self._chances[trust], token


class Lookup:
    def __init__(self) -> None:
        self._tables = [_Table(length) for length in _CONTEXTS]

    def learn(self, before: Sequence[int], token: int) -> None:
        for table in self._tables:
            table.learn(before, token)

    def guess(self, tokens: Sequence[int], most: int, stop_tokens: Collection[int]) -> list[int]:
        """Up to `most` tokens. A stop token is never one, since nothing is sampled after it."""
        last = list(tokens[-max(_CONTEXTS) :])
        guesses: list[int] = []
        chance_of_all = 1.0
        while len(guesses) < most:
            chance, token = max([table.expect(last) for table in self._tables])
            chance_of_all *= chance
            if chance_of_all < _LEAST_CHANCE or token in stop_tokens:
                break
            guesses.append(token)
            last.append(token)
        return guesses
