"""Question and answer files."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

from k3rl.data.rows import read_rows
from k3rl.errors import InputError


class Problem(NamedTuple):
    question: str
    answer: str


def read_problems(path: Path) -> list[Problem]:
    problems = []
    for line, fields in read_rows(path, Problem._fields):
        texts = [unicodedata.normalize("NFC", fields[name].replace("\r\n", "\n")).strip() for name in Problem._fields]
        for name, text in zip(Problem._fields, texts):
            if not text:
                raise InputError(f"{path}, line {line}: '{name}' is empty. Mend or remove the row.")
        problems.append(Problem(*texts))
    if not problems:
        raise InputError(f"{path} has no rows.")
    return problems
