"""The records of a JSONL, JSON, CSV or TSV file, however it was saved."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from k3rl.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_HEADER_WITHIN = 20  # rows
# Numbers keep their spelling: an answer of 1.50 or 1e3 is text.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str)
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell one, but no tokenizer takes it
_BETWEEN = re.compile(r"[\s,\ufeff]*")


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]  # names are stripped and in lower case


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8 JSONL, JSON, CSV or TSV.") from None


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, or inside one array."""
    at, end = 0, len(text.rstrip())
    if text.lstrip().startswith("["):
        if text[end - 1] != "]":
            raise InputError(f"{path}, line {text.count(chr(10), 0, end) + 1}: the array never ends. Is the file cut?")
        at, end = text.index("[") + 1, end - 1
    line, counted = 1, 0
    while (gap := _BETWEEN.match(text, at)) and (at := gap.end()) < end:
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = _JSON.raw_decode(text, at)
        except (json.JSONDecodeError, RecursionError) as error:
            reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "nested too deeply"
            raise InputError(f"{path}, line {line}: not valid JSON ({reason}). Mend or remove the row.") from None
        if not isinstance(value, dict):
            raise InputError(f"{path}, line {line}: each row must be a JSON object.")
        yield Row(line, {name.strip().lower(): field for name, field in value.items()})


def _table_rows(path: Path, text: str, columns: Collection[str]) -> Iterator[Row]:
    """The header is the first row that names `columns`, under whichever separator makes it do so."""
    csv.field_size_limit(2**31 - 1)
    for separator in ",\t;|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
        header, line = None, 1
        try:
            for cells in reader:
                if header is None:
                    names = [cell.strip().lower() for cell in cells]
                    header = names if set(columns) <= set(names) else None
                    if header is None and line > _HEADER_WITHIN:
                        break
                elif any(cell.strip() for cell in cells[len(header) :]):
                    raise InputError(
                        f"{path}, line {line}: more cells than the header. Quote text that holds {separator!r}."
                    )
                elif any(cell.strip() for cell in cells) and [c.strip().lower() for c in cells] != header:
                    yield Row(line, dict(zip(header, cells)))
                line = reader.line_num + 1
        except csv.Error as error:
            if header is not None:
                raise InputError(f"{path}, line {line}: broken quoting ({error}).") from None
        if header is not None:
            return
    raise InputError(f"{path}: expected JSON rows, or a table whose header names {' and '.join(columns)}.")


def read_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """Each row, checked to hold text under all of `columns`."""
    text = read_text(path)
    is_json = text.lstrip().startswith(("{", "[")) and path.suffix.lower() not in (".csv", ".tsv")
    for row in _json_rows(path, text) if is_json else _table_rows(path, text, columns):
        for column in columns:
            if not isinstance(row.fields.get(column), str):
                problem = "must be text or a number" if row.fields.get(column) is not None else "is missing"
                raise InputError(f"{path}, line {row.line}: '{column}' {problem}. Mend or remove the row.")
            if _HALF_CHARACTER.search(row.fields[column]):
                raise InputError(f"{path}, line {row.line}: '{column}' holds half a character. Mend or remove the row.")
        yield row
