"""The rows of one JSONL, JSON, CSV, TSV, Parquet or Arrow file, as a stream, however it was saved."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from k3rl.data.text import MAX_ROW, TOO_LARGE, BadRow, Place, chunks, lines
from k3rl.data.values import DECODER, MAX_DEPTH, TOO_DEEP, Fields, as_json, as_text, named, too_deep
from k3rl.errors import InputError

PACKED = (".gz", ".bz2", ".xz", ".zst")
JSON_SUFFIXES, TABLE_SUFFIXES, ARROW_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow")
_HEADER_WITHIN = 20  # lines
_CONTENT = re.compile(r"[^\s,\ufeff]")
_NEXT_ROW = re.compile(r"(?<=\n)[^\s\]}]")  # an indented line belongs to the row above
Found = tuple[Place, Fields] | BadRow
Headers = Sequence[Collection[str]]  # a table's header must name all of one of these


class Row(NamedTuple):
    line: int
    fields: Fields  # names are stripped and in lower case


def suffix(path: Path) -> str:
    """The suffix that tells the format, under any that tells the compression."""
    return (path.with_suffix("") if path.suffix.lower() in PACKED else path).suffix.lower()


class _Cursor:
    """A place in a stream of JSON text. Only the row that it is in is held in memory."""

    def __init__(self, text: Iterator[str]) -> None:
        self._chunks, self._text, self._at, self.line = text, "", 0, 1

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        more = "".join(islice(self._chunks, 1 + len(rest) // 2**16))  # doubling, so that a long row costs linear time
        self._text, self._at = rest + more, 0
        return bool(more)

    def move(self, characters: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + characters)
        self._at += characters

    def seek(self, pattern: re.Pattern[str]) -> str:
        """Move to the next character that matches, and return it; at the end, nothing."""
        while not (found := pattern.search(self._text, self._at)):
            self.move(len(self._text) - self._at)
            if not (more := next(self._chunks, "")):
                return ""
            last = self._text[-1:]  # a pattern may look behind
            self._text, self._at = last + more, len(last)
        self.move(found.start() - self._at)
        return found[0]

    def row(self, tidy: Callable[[Fields], Fields]) -> Fields:
        """Read one row, or raise a ValueError and stay at its start. One that is too large is an OverflowError."""
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise ValueError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_go_on and len(self._text) - self._at > MAX_ROW:
                    raise OverflowError from None
                if not (may_go_on and self._read_more()):
                    cut = self._text.startswith("\n", error.pos)
                    reason = "the line ends inside a string" if cut else error.msg.removesuffix(" at")
                    raise ValueError(f"not valid JSON ({reason})") from None
        if end - self._at > MAX_ROW:
            raise OverflowError
        if not isinstance(value, dict):
            raise ValueError("each row must be a JSON object")
        if self._text.count("{", self._at, end) + self._text.count("[", self._at, end) > MAX_DEPTH and too_deep(value):
            raise ValueError(TOO_DEEP)
        fields = tidy(value)
        self.move(end - self._at)
        return fields


def _json_rows(path: Path, text: Iterator[str], tidy: Callable[[Fields], Fields] = named) -> Iterator[Found]:
    """Objects one after another, or inside one array."""
    cursor = _Cursor(text)
    if in_array := cursor.seek(_CONTENT) == "[":
        cursor.move(1)
    while character := cursor.seek(_CONTENT):
        place = Place(path, cursor.line)
        if in_array and character == "]":
            cursor.move(1)
            if cursor.seek(_CONTENT):
                raise BadRow(
                    Place(path, cursor.line), "more follows the array", "Keep one array, or one object a line."
                )
            return
        try:
            yield place, cursor.row(tidy)
        except OverflowError:
            raise BadRow(place, TOO_LARGE) from None
        except InputError:  # of the text beneath
            raise
        except ValueError as error:
            if in_array:  # nothing tells where its next row starts
                raise BadRow(place, str(error)) from None
            yield BadRow(place, str(error))
            cursor.move(1)
            cursor.seek(_NEXT_ROW)
    if in_array:
        raise BadRow(Place(path, cursor.line), "the array never ends", "Is the file cut?")


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff").lower() for cell in cells]


def _find_header(path: Path, top: list[str], headers: Headers) -> tuple[int, str, list[str]]:
    """The first line that names the columns under some separator: its number, that separator, and the names."""
    for number, line in enumerate(top, 1):
        for separator in ",\t;|":
            names = _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            for header in headers:
                if set(header) <= set(names):
                    if twice := [name for name in header if names.count(name) > 1]:
                        raise BadRow(Place(path, number), f"two columns are named '{twice[0]}'", "Rename one.")
                    return number, separator, names
    wanted = "; or ".join(" and ".join(header) for header in headers[:5])
    first = next(line for line in [*top, "..."] if line.strip()).strip()[:80]
    raise InputError(f"{path}: expected JSON rows, or a table whose header names {wanted}. It begins {first!r}.")


def _table_rows(path: Path, text: Iterator[str], headers: Headers) -> Iterator[Found]:
    csv.field_size_limit(MAX_ROW)
    rest = lines(path, text)
    top = list(islice(rest, _HEADER_WITHIN))
    above, separator, header = _find_header(path, top, headers)
    padded = f"{separator} " in top[above - 1]  # otherwise a cell's leading spaces are its own
    reader = csv.reader(chain(top[above:], rest), delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        place = Place(path, above + reader.line_num + 1)
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise BadRow(place, f"{TOO_LARGE}, or a quote is never closed") from None
            yield BadRow(place, f"broken quoting ({error})")
            continue
        if "".join(cells[len(header) :]).strip():
            yield BadRow(place, "more cells than the header", f"Quote text that holds {separator!r}.")
        elif "".join(cells).strip() and _names(cells) != header:  # files that were joined repeat it
            yield place, dict(zip(header, cells))


def _is_arrow(path: Path) -> bool:
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            return file.read(6).startswith((b"PAR1\x15", b"ARROW1")) or path.suffix.lower() in ARROW_SUFFIXES
    except OSError:
        return False


def file_rows(path: Path, headers: Headers) -> Iterator[Found]:
    if _is_arrow(path):
        from k3rl.data.arrow import arrow_rows

        yield from arrow_rows(path)
        return
    text = chunks(path)
    if not (first := next(text, "")):
        return
    text = chain([first], text)
    looks_like_json = first.lstrip()[:1] in ("{", "[", "")
    if suffix(path) in JSON_SUFFIXES or (looks_like_json and suffix(path) not in TABLE_SUFFIXES):
        yield from _json_rows(path, text)
    else:
        yield from _table_rows(path, text, headers)


def read_objects(path: Path) -> Iterator[tuple[Place, Fields]]:
    """The rows of a JSON or JSONL file for a user's own code: names keep their case, and numbers are numbers."""
    for found in _json_rows(path, chunks(path), lambda row: as_json(row, "the row")):
        if isinstance(found, BadRow):
            raise found
        yield found


def read_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """Each row, checked to hold text under all of `columns`. The first bad one is raised."""
    for found in file_rows(path, [columns]):
        if isinstance(found, BadRow):
            raise found
        place, fields = found
        try:
            row = Row(place.line, fields | {name: as_text(fields.get(name), name) for name in columns})
        except ValueError as error:
            raise BadRow(place, str(error)) from None
        yield row
