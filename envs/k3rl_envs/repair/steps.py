"""The functions that generated projects are made of. Each maps a list of integers to another."""

from typing import NamedTuple


class Step(NamedTuple):
    """N stands for a small number. In `body`, each «right¦wrong» is a place for a bug."""

    name: str
    doc: str
    body: str


STEPS = [
    Step("at_least", "Keep the values of N or more.", "return [x for x in xs if x «>=¦>» N«¦ and x % 2»]"),
    Step("clamp", "Limit each value to -N..N.", "return [max(«-N¦0», min(x, «N¦N - 1»)) for x in xs]"),
    Step("drop_multiples", "Drop the multiples of N.", "return [x for x in xs if x «%¦//» N «!=¦>» «0¦1»]"),
    Step("largest", "The N largest values, largest first.", "return sorted(«xs¦set(xs)»)«[::-1]¦»[:N]"),
    Step("differences", "Each value minus the one before.", "return [«b - a¦a - b» for a, b in zip(xs, xs[«1¦2»:])]"),
    Step("every_nth", "The first value, and one in N after it.", "return xs[«¦1»::N«¦ + 1»]"),
    Step("round_up", "Round up to multiples of N.", "return [(x + N« - 1¦») // N« * N¦» for x in xs]"),
    Step("weigh", "Multiply by the position, from N.", "return [i «*¦+» x for i, x in enumerate(xs«, N¦»)]"),
    Step("pad", "Append zeros up to a multiple of N items.", "return xs + [«0¦1»] * («-¦»len(xs) % N)"),
    Step("by_size", "Sort by absolute value, then by value.", "return sorted(xs, key=lambda x: («abs(x)¦x», «¦-»x))"),
    Step(
        "window_sums",
        "The sum of each run of N neighbours.",
        "return [sum(xs[i : i + N«¦ - 1»]) for i in range(len(xs) - N« + 1¦»)]",
    ),
    Step(
        "chunk_peaks",
        "The maximum of each chunk of N values. The last chunk may be short.",
        "return [«max¦min»(xs[i : i + N]) for i in range(0, len(xs)«¦ - N + 1», N)]",
    ),
    Step(
        "rotate",
        "Rotate left by N places, wrapping around.",
        "if not xs:\n    return []\nshift = «N % len(xs)¦N»\nreturn xs[shift:] + xs[:shift«¦ - 1»]",
    ),
    Step(
        "running_total",
        "The total after each value, on top of an opening balance of N.",
        "total, out = «N¦0», []\nfor x in xs:\n    total «+=¦=» x\n    out.append(total)\nreturn out",
    ),
    Step(
        "records",
        "The values that are greater than all before them.",
        "out = []\nfor x in xs:\n    if not out or x «>¦>=» out[«-1¦0»]:\n        out.append(x)\nreturn out",
    ),
    Step(
        "squeeze",
        "Collapse each run of equal neighbours to one value.",
        "out = []\nfor x in xs:\n    if x not in out[«-1¦0»:]:\n        out.append(x)\nreturn out«¦[1:]»",
    ),
    Step(
        "fill_gaps",
        "Replace each zero by the last value that was not zero, or by N if there was none.",
        "last, out = «N¦0», []\nfor x in xs:\n    if x «!=¦>» 0:\n        last = x\n    out.append(last)\nreturn out",
    ),
    Step(
        "within_budget",
        "The longest prefix whose running total never exceeds 3 * N.",
        "out = []\nfor x in xs:\n    if sum(out)« + x¦» > 3 * N:\n        «break¦continue»\n    out.append(x)\n"
        "return out",
    ),
]
