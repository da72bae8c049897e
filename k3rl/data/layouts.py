"""Recognising which columns a row has, and reading it as an example."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from k3rl.data.pictures import COLUMNS, Pictures
from k3rl.data.rows import Found, Headers, file_rows, suffix
from k3rl.data.sources import Data, as_source, source_files
from k3rl.data.text import BadRow, Place
from k3rl.data.values import Fields, as_nested
from k3rl.errors import InputError, suggest

_log = logging.getLogger(__name__)
_OPTIONAL = ("system", "tools", "input", "history", "effort", *COLUMNS)
_MAP = "Mend the row, or map the columns, as in --column question=NAME or with `columns` in a recipe."


class Layout(NamedTuple):
    kind: str
    name: str
    columns: tuple[str, ...]  # those that it needs
    read: Callable[[Fields, Pictures], Any]  # raises ValueError


class Example(NamedTuple):
    place: Place
    layout: Layout
    value: Any


def _mapped(fields: Fields, columns: dict[str, str]) -> Fields:
    found = {}
    for ours, theirs in columns.items():
        first, *inside = [theirs] if theirs.lower() in fields else theirs.split(".")
        value = fields.get(first.lower())
        for key in inside:
            value = as_nested(value, dict, first).get(key)
        if value is None and ours not in _OPTIONAL:
            raise ValueError(f"'{theirs}' is missing; the row has {', '.join(fields)}")
        found[ours] = value
    return fields | found


def _layout(fields: Fields, layouts: Sequence[Layout], usual: Layout | None) -> Layout | None:
    """The rows' usual layout if it fits, else the first that does, else the one that can say what is missing."""
    for layout in chain([usual] if usual else [], layouts):
        if all(fields.get(column) not in (None, "") for column in layout.columns):
            return layout
    nearest = max(layouts, key=lambda layout: sum(column in fields for column in layout.columns))
    return usual or (nearest if any(column in fields for column in nearest.columns) else None)


def _rows(file: Path, headers: Headers, alone: bool) -> Iterator[Found]:
    """Among other files, a JSON object that has none of the columns is their metadata."""
    rows = file_rows(file, headers)
    if alone or suffix(file) != ".json":
        return rows
    match top := list(islice(rows, 2)):
        case [(_, dict(fields))] if not any(column in fields for header in headers for column in header):
            _log.warning("%s holds no rows, and is not read.", file)
            return rows
    return chain(top, rows)


def scan(data: Data, layouts: Sequence[Layout]) -> Iterator[Example | BadRow]:
    """Every row, good or bad. The first good one settles the kind."""
    source = as_source(data)
    columns = {ours.strip().lower(): theirs.strip() for ours, theirs in source.columns.items()}
    known = {*_OPTIONAL, *(column for layout in layouts for column in layout.columns)}
    if unknown := sorted(set(columns) - known):
        raise InputError(f"k3rl reads no column '{unknown[0]}'. {suggest(unknown[0], known)} Put k3rl's name first.")
    layouts = sorted(layouts, key=lambda layout: -len(set(layout.columns) & set(columns)))
    headers = [[columns.get(name, name).lower() for name in layout.columns] for layout in layouts]
    headers += [[name.partition(".")[0] for name in header] for header in headers if "." in "".join(header)]
    files, empty = source_files(source), True
    for file in files:
        usual, looked_at = None, {name.lower() for name in columns.values()}
        try:
            for found in _rows(file, headers, len(files) == 1):
                empty = False
                if isinstance(found, BadRow):
                    yield found
                    continue
                place, fields = found
                try:
                    fields = _mapped(fields, columns) if columns else fields
                    if not (layout := _layout(fields, layouts, usual)):
                        yield BadRow(place, f"no known layout has the columns {', '.join(fields)[:200]}", _MAP)
                        continue
                    pictures = Pictures(fields, file)
                    if new := [name for name in fields.keys() - looked_at if fields[name]]:
                        pictures.warn_of_unread({name: fields[name] for name in new if name not in layout.columns})
                        looked_at.update(new)
                    example = Example(place, layout, layout.read(fields, pictures))
                except ValueError as error:
                    misnamed = usual is None and re.match(r"'\w+' is missing", str(error))
                    yield BadRow(place, str(error), _MAP) if misnamed else BadRow(place, str(error).rstrip("."))
                    continue
                if usual is None:
                    usual, layouts = layout, [other for other in layouts if other.kind == layout.kind]
                yield example
        except BadRow as error:
            empty = False
            yield BadRow(error.place, error.problem, f"{error.fix} The rest of the file was not read.")
    if empty:
        raise InputError(f"{source} has no rows.")


def examples(data: Data, layouts: Sequence[Layout]) -> Iterator[Example]:
    """Every row. The first bad one is raised."""
    for found in scan(data, layouts):
        if isinstance(found, BadRow):
            raise found
        yield found
