"""Whether a CSV file holds a table, however it is spelt."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Sequence

_LARGEST = 2**17  # bytes


def _text(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).casefold().split())


def _value(cell: str) -> str | float:
    """A number to four places, which forgives floating-point dust but not a cent, or else the text."""
    number = re.sub(r"^([-+]?)\$", r"\1", cell.strip())
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", number):
        number = number.replace(",", "")
    elif re.fullmatch(r"[-+]?\d+,\d\d?", number):
        number = number.replace(",", ".")
    elif bracketed := re.fullmatch(r"\((\$?[\d,.]+)\)", number):
        return _value(f"-{bracketed[1]}")
    is_number = re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", number)
    return round(float(number), 4) + 0.0 if is_number else _text(cell)


def matches(data: bytes, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Exactly these columns and rows, each in any order."""
    if len(data) > _LARGEST:
        return False
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    for separator in ",;\t":
        try:
            reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
            lines = [line for line in reader if any(map(str.strip, line))]
        except csv.Error:
            continue
        if lines and sorted(header := list(map(_text, lines[0]))) == sorted(columns):
            if any(len(line) != len(header) for line in lines):
                return False
            given = [[_value(line[header.index(column)]) for column in columns] for line in lines[1:]]
            return sorted(given, key=repr) == sorted(([_value(cell) for cell in row] for row in rows), key=repr)
    return False
