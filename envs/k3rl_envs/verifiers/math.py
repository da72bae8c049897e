"""Does a response's final answer equal the gold one?"""

import re
from fractions import Fraction

from k3rl_envs.verifiers.symbolic import symbolic_equal

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_IN_PROSE = re.compile(rf"(?:(?<![\w)])-)?\$?(?:{_NUMBER})(?:/\d+)?")
_PLAIN = re.compile(rf"(-?)\\?\$?({_NUMBER})(?:/(\d*[1-9]\d*))?")
_DECLARED = re.compile(r"(?:^####|^A:|\banswer(?: is:?|\**:))", re.IGNORECASE | re.MULTILINE)
_ALTERNATIVE = re.compile(r"[\s$,/]*(?:\(?\s*(?:or|and)\b(?: (?:maybe|perhaps|possibly))?)?[\s$]*", re.IGNORECASE)
_OR = r"\b(?:or|alternatively)\b(?! rather)"
# What parts two hedged numbers, two hedged boxes, and an answer from a hedge that follows it.
_BETWEEN_NUMBERS = re.compile(rf"{_ALTERNATIVE.pattern}|[^.=\n]{{0,20}}{_OR}[^.\n]{{0,25}}", re.IGNORECASE)
_BETWEEN_BOXES = re.compile(
    rf"(?:[^\w=]|\\q?quad|\\text|\band\b|\b[a-z] ?=)*|.{{0,40}}(?:{_OR}|\b(?:maybe|perhaps|possibly)\b).{{0,40}}",
    re.IGNORECASE | re.DOTALL,
)
_AFTERTHOUGHT = re.compile(
    rf"\W{{0,8}}(?:text\W+)?{_OR}\W*?(?:(?:maybe|perhaps|possibly) )?({_IN_PROSE.pattern})", re.IGNORECASE
)
_WORDS = re.compile(r"(?:\\text\{)?((?:[^\W\d_]| ){3,})\}?")
_LONGEST = 1000  # characters of an answer


def _boxes(text: str) -> list[tuple[int, int, str]]:
    """Where each \\boxed{...} starts and ends, and what it holds."""
    boxes, unclosed = [], list[re.Match[str]]()
    for brace in re.finditer(r"\\boxed\s*\{|\\[{}]|[{}]", text):
        if brace[0] == "}" and unclosed:
            opening = unclosed.pop()
            if opening[0] != "{":
                boxes.append((opening.start(), brace.end(), text[opening.end() : brace.start()][: _LONGEST + 1]))
        elif brace[0] not in ("}", "\\{", "\\}"):
            unclosed.append(brace)
    return boxes


def _differ(one: str, other: str) -> bool:
    one, other = one.strip(), other.strip()
    return one != other and (_plain_value(one) is None or _plain_value(one) != _plain_value(other))


def _unless_hedged_by(rest: str, answer: str | None) -> str | None:
    """`answer`, unless `rest` goes on with "or" and another number. "\\frac12, or 0.5" is not a hedge."""
    other = _AFTERTHOUGHT.match(rest[:100])
    return None if answer and other and _plain_value(answer) is not None and _differ(answer, other[1]) else answer


def _last_unless_hedged(text: str, candidates: list[tuple[int, int, str]], between: re.Pattern[str]) -> str | None:
    """The last candidate, unless only `between` parts it from a different one."""
    for (_, end, earlier), (start, _, later) in zip(candidates[-2::-1], candidates[::-1]):
        if not between.fullmatch(text[end:start][:100]):
            break
        if _differ(earlier, later):
            return None
    return candidates[-1][2].strip() if candidates else None


def _numbers(text: str) -> list[tuple[int, int, str]]:
    return [(match.start(), match.end(), match[0]) for match in _IN_PROSE.finditer(text)]


def final_answer(response: str) -> str | None:
    """After any thinking: the last box, else what the last "the answer is" declares, else the last number."""
    text = response.rpartition("</think>")[2].partition("<think>")[0].replace("\u2212", "-")
    boxes, declared = _boxes(text), list(_DECLARED.finditer(text))
    if boxes and not (declared and declared[-1].start() > boxes[-1][1] and _numbers(text[declared[-1].end() :])):
        return _unless_hedged_by(text[boxes[-1][1] :], _last_unless_hedged(text, boxes, _BETWEEN_BOXES))
    if declared:
        if (boxes or declared[1:]) and re.search(rf"{_OR}[\w ,]{{0,20}}$", text[: declared[-1].start()][-40:], re.I):
            return None
        sentence, *rest = re.split(r"\.\s|\n", text[declared[-1].end() :].strip(), maxsplit=1)
        sentence = sentence.strip(" .*")
        if "\\" in sentence.replace("\\$", "") or "^" in sentence or not _numbers(sentence):
            return sentence.strip("$") or None
        sentence = " or ".join(part.rpartition("=")[2] for part in re.split(r"\bor\b", sentence))
        numbers = _numbers(sentence)
        if not numbers or (re.search(r"\bor\b", sentence) and len({number for *_, number in numbers}) > 1):
            return None
        first = numbers[0][2] if _last_unless_hedged(sentence, numbers[:2], _BETWEEN_NUMBERS) else None
        return _unless_hedged_by("".join(rest), first)
    return _last_unless_hedged(text, _numbers(text), _BETWEEN_NUMBERS)


def gold_answer(answer: str) -> str:
    """The answer itself, whether it is given bare, boxed or after a worked solution's ####."""
    if "####" in answer:
        return answer.rpartition("####")[2].strip()
    boxes = _boxes(answer)
    return (boxes[-1][2] if boxes else answer).strip()


def _plain_value(text: str) -> Fraction | None:
    if len(text) > _LONGEST or not (match := _PLAIN.fullmatch(text)):
        return None
    return Fraction(match[1] + match[2].replace(",", "")) / int(match[3] or 1)


def verify_math(response: str, answer: str) -> float:
    """Plain numbers are compared exactly here; anything else goes to math-verify, under a time limit."""
    given, gold = final_answer(response), gold_answer(answer)
    if not given or max(len(given), len(gold)) > _LONGEST:
        return 0.0
    values = _plain_value(given), _plain_value(gold)
    if None not in values:
        return float(values[0] == values[1])
    words = [_WORDS.fullmatch(text) for text in (given, gold)]
    if words[0] and words[1]:  # as a product of letters, every anagram would be equal
        return float(words[0][1].casefold().split() == words[1][1].casefold().split())
    return float(given == gold or symbolic_equal(given, gold))
