"""Does a response's final answer equal the gold one?"""

import re
from fractions import Fraction

from k3rl_envs.verifiers.symbolic import symbolic_equal

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_IN_PROSE = re.compile(rf"(?:(?<![\w)])-)?\$?(?:{_NUMBER})(?:/\d+)?")
_PLAIN = re.compile(rf"(-?)\\?\$?({_NUMBER})(?:/(\d*[1-9]\d*))?")
_DECLARED = re.compile(r"(?:^####|^A:|\banswer(?: is:?|\**:))", re.IGNORECASE | re.MULTILINE)
_ALTERNATIVE = re.compile(r"[\s$,/]*(?:\(?\s*(?:or|and)\b(?: (?:maybe|perhaps|possibly))?)?[\s$]*", re.IGNORECASE)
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


def _last_unless_hedged(text: str, candidates: list[tuple[int, int, str]]) -> str | None:
    """The last candidate, unless only "or" or a comma parts it from a different one."""
    for (_, end, earlier), (start, _, later) in zip(candidates[-2::-1], candidates[::-1]):
        if not _ALTERNATIVE.fullmatch(text[end:start][:100]):
            break
        if earlier.strip() != later.strip():
            return None
    return candidates[-1][2].strip() if candidates else None


def _numbers(text: str) -> list[tuple[int, int, str]]:
    return [(match.start(), match.end(), match[0]) for match in _IN_PROSE.finditer(text)]


def final_answer(response: str) -> str | None:
    """After any thinking: the last box, else what the last "the answer is" declares, else the last number."""
    text = response.rpartition("</think>")[2].partition("<think>")[0].replace("\u2212", "-")
    boxes, declared = _boxes(text), list(_DECLARED.finditer(text))
    if boxes and not (declared and declared[-1].start() > boxes[-1][1] and _numbers(text[declared[-1].end() :])):
        return _last_unless_hedged(text, boxes)
    if declared:
        sentence = re.split(r"\.\s|\n", text[declared[-1].end() :].strip())[0].strip(" .*")
        if "\\" in sentence.replace("\\$", "") or "^" in sentence or not _numbers(sentence):
            return sentence.strip("$") or None
        sentence = sentence.rpartition("=")[2]
        numbers = _numbers(sentence)
        if not numbers or (re.search(r"\bor\b", sentence) and len({number for *_, number in numbers}) > 1):
            return None
        return numbers[0][2] if _last_unless_hedged(sentence, numbers[:2]) else None
    return _last_unless_hedged(text, _numbers(text))


def gold_answer(answer: str) -> str:
    """The answer itself, whether it is given bare, boxed or after a worked solution's ####."""
    if "####" in answer:
        return answer.rpartition("####")[2].strip()
    boxes = _boxes(answer)
    return (boxes[-1][2] if boxes else answer).strip()


def _plain_value(text: str) -> Fraction | None:
    if not (match := _PLAIN.fullmatch(text)):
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
    return float(given == gold or symbolic_equal(given, gold))
