"""Writing tasks. A program can check their rules; only a judge can tell whether the result is any good."""

import random
import re
from collections.abc import Callable
from typing import Any

from k3rl.env import Task

_FORMS = ["an invitation to", "a reminder of", "a poster for", "a radio notice of", "a newsletter item on"]
_EVENTS = ["book swap", "repair cafe", "chess night", "seed market", "choir concert", "river walk", "science fair"]
_READERS = ["neighbours", "students", "parents", "colleagues", "newcomers", "volunteers"]
_CLICHES = ["fun", "great", "exciting", "amazing", "special", "very"]
_FACTS = {
    "We meet on {}.": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    "You will find us at the {}.": ["library", "town hall", "old mill", "boathouse", "school gym"],
    "We start at {} sharp.": [f"{hour}:{minute}" for hour in range(9, 20) for minute in ("15", "30", "45")],
    "A ticket costs {}.": [f"{price} euros" for price in range(2, 13)],
    "There will be {} for all.": ["soup", "lemonade", "apple cake", "tea", "pancakes"],
    "Please bring {} with you.": ["a cup", "a cushion", "a friend", "a notebook", "a raincoat"],
}
_STYLES = {
    "title": 'Begin with a title line that starts with "# ".',
    "bullets": 'Have exactly {} lines that start with "- ".',
    "question": "End with a question.",
    "commas": "Use no commas.",
    "short": "Let no sentence exceed {} words.",
}


def _words(text: str) -> int:
    return sum(any(map(str.isalnum, word)) for word in text.split())


def _has(text: str, phrase: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", " ".join(text.split()), re.IGNORECASE))


_RULES: dict[str, Callable[[str, Any], bool]] = {
    "mention": lambda text, phrases: all(_has(text, phrase) for phrase in phrases),
    "avoid": lambda text, word: not _has(text, word),
    "words": lambda text, bounds: bounds[0] <= _words(text) <= bounds[1],
    "title": lambda text, _: text.startswith("# "),
    "bullets": lambda text, count: sum(line.startswith("- ") for line in text.splitlines()) == count,
    "question": lambda text, _: text.endswith("?"),
    "commas": lambda text, _: "," not in text,
    "short": lambda text, most: all(_words(sentence) <= most for sentence in re.split(r"[.!?\n]", text)),
}


def broken_rules(text: str, rules: dict[str, Any]) -> list[str]:
    return [name for name, argument in rules.items() if not _RULES[name](text.strip(), argument)]


def writing_task(rng: random.Random, difficulty: int) -> Task:
    """Each level adds a fact and a rule of style, and narrows the length."""
    form, event, readers, cliche = map(rng.choice, (_FORMS, _EVENTS, _READERS, _CLICHES))
    facts = {line: rng.choice(_FACTS[line]) for line in list(_FACTS)[: difficulty + 1]}
    amounts = {"bullets": rng.randint(2, len(facts)), "short": rng.randint(9, 12)}
    styles = {name: amounts.get(name) for name in sorted(rng.sample(list(_STYLES), difficulty - 1))}

    lines = [f"# The {event}"] * ("title" in styles) + [f"All {readers} are welcome at our {event}."]
    lines += ["- " * (n < (styles.get("bullets") or 0)) + line.format(facts[line]) for n, line in enumerate(facts)]
    reference = "\n".join([*lines, "Will we see you there?" if "question" in styles else "See you there."])

    slack, mention = 30 // difficulty, [event, *facts.values()]
    least = _words(reference) - rng.randint(0, min(slack, 8))
    rules = {"mention": mention, "avoid": cliche, "words": [least, least + slack]} | styles
    quoted = ", ".join(f'"{phrase}"' for phrase in mention)
    prompt = [f"Write {form} a {event}, for {readers}. Include {quoted}. Use {least} to {least + slack} words."]
    prompt += [f'Avoid the word "{cliche}".', *(_STYLES[name].format(amount) for name, amount in styles.items())]
    return Task(" ".join(prompt), {"rules": rules, "reference": reference})
