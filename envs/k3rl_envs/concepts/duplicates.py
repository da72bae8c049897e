"""Questions that were asked before, in the same words or nearly."""

from collections import Counter, defaultdict
from itertools import pairwise

from k3rl_envs.concepts.corpus import words

_NEAR, _NEAR_WITH_EQUAL_ANSWERS = 0.9, 0.5  # Jaccard similarity of words and pairs of words


class Duplicates:
    def __init__(self) -> None:
        self._exact: set[str] = set()
        self._kept: list[tuple[int, list[str]]] = []  # each question's number of features, and its answer
        self._holders: defaultdict[object, list[int]] = defaultdict(list)

    def add(self, question: str, answer: str) -> str | None:
        """Remember a new question, or else say which kind of duplicate it is."""
        if (plain := " ".join(question.casefold().split())) in self._exact:
            return "duplicate"
        features, said = {*words(question), *pairwise(words(question))}, words(answer)
        for n, shared in Counter(n for feature in features for n in self._holders[feature]).items():
            size, other = self._kept[n]
            if shared / (size + len(features) - shared) >= (_NEAR_WITH_EQUAL_ANSWERS if said == other else _NEAR):
                return "near_duplicate"
        for feature in features:
            self._holders[feature].append(len(self._kept))
        self._kept.append((len(features), said))
        self._exact.add(plain)
        return None
