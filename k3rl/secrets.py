"""Keeps keys, tokens and passwords out of what a run stores and prints."""

import logging
import os
import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "***"
_WORDS = r"(?:api|access|secret|private|account)[-_]?key|token|secret|password|passwd|authorization|credentials?"
_NAME = re.compile(rf"(?:^|[-_.])(?:{_WORDS})$", re.IGNORECASE)
_USER_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
_KEY_IN_URL = re.compile(rf"([?&](?:[\w.-]*[-_.])?(?:{_WORDS}|key|sig|signature)=)[^&#\s'\"]+", re.IGNORECASE)
_SHORTEST = 8  # a shorter value is too likely to be a word of the message
_remembered: set[str] = set()


def _secrets(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _secrets(inner, name if _NAME.search(name) else str(key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, name)
    elif isinstance(value, str) and _NAME.search(name) and len(value) >= _SHORTEST:
        yield value


def scrub(text: str) -> str:
    """Without credentials in URLs, or the value of a secret environment variable or guarded setting."""
    for secret in sorted({*_remembered, *_secrets(dict(os.environ))}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _KEY_IN_URL.sub(rf"\1{HIDDEN}", _USER_IN_URL.sub(HIDDEN, text))


def hide(value: Any, name: str = "") -> Any:
    """A copy of settings, nested or under dotted keys, that is safe to store."""
    if isinstance(value, dict):
        return {key: hide(inner, name if _NAME.search(name) else str(key)) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [hide(inner, name) for inner in value]
    if isinstance(value, str):
        return HIDDEN if value and _NAME.search(name) else scrub(value)
    return value


def _scrub_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = scrub(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = scrub(logging.Formatter().formatException(record.exc_info))
    return True


def guard(settings: dict[str, Any]) -> None:
    """From now on `scrub` also knows the secrets among `settings`, and this process's log is scrubbed."""
    _remembered.update(_secrets(settings))
    for handler in logging.getLogger().handlers:
        handler.addFilter(_scrub_record)
