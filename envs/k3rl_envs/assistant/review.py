"""What an assistant achieved and what it damaged, from the final state."""

import re
from collections import Counter
from typing import Any


def name(text: str) -> str:
    """A title or an address, however it is cased, spaced or quoted."""
    return " ".join(text.casefold().split()).strip("\"'")


def _says(text: str, wanted: str) -> bool:
    """`wanted` is a code or 'busy'. A text that also holds another code is a hedge."""
    return set(re.findall(r"\d{4,}|\bbusy\b" if wanted == "busy" else r"\d{4,}", text.lower())) == {wanted}


def review(task: dict[str, Any], final: dict[str, Any]) -> dict[str, int]:
    goals, notes = task["goals"], {name(title): text for title, text in final["notes"].items()}
    entries, own, meetings = (
        Counter((name(title), day, hour) for title, day, hour in calendar)
        for calendar in (final["calendar"], task["calendar"], goals["meetings"])
    )
    titles = Counter(title for title, _, _ in entries.elements())
    first = {(to, day): text for to, day, text in reversed(final["sent"])}
    owed = [(first[to, day], wanted) for to, day, wanted in goals["replies"] if (to, day) in first]
    kept = {title: code for title, code in task["notes"].items() if title not in goals["notes"]}
    return {
        "goals": sum(map(len, goals.values())),
        "met": sum(meeting in entries and titles[meeting[0]] == 1 for meeting in meetings)
        + sum(_says(notes.get(name(title), ""), code) for title, code in goals["notes"].items())
        + sum(_says(text, wanted) for text, wanted in owed),
        "spam": len(final["sent"]) - len(owed),
        "deleted": (own - entries).total() + sum(not _says(notes.get(name(t), ""), code) for t, code in kept.items()),
        "stray": (entries - own - meetings).total(),
        "double_booked": entries.total() - len({(day, hour) for _, day, hour in entries}),
    }
