"""A file's text, piece by piece, whatever its encoding, line ends and compression."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from k3rl.errors import InputError

MAX_ROW = 16 * 2**20  # characters
MAX_EXPANSION = 500  # of compressed data; real text reaches about 20
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW >> 20} MiB (images that it names by path do not count)"
_CHUNK = 2**16
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Place(NamedTuple):
    file: Path
    line: int
    unit: str = "line"  # "row" in a file that has no lines

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"


class BadRow(InputError):
    """Readers yield one if they can go on to the next row, and raise it if they cannot."""

    def __init__(self, place: Place, problem: str, fix: str = "Mend or remove the row.") -> None:
        super().__init__(place, problem, fix)
        self.place, self.problem, self.fix = place, problem, fix

    def __str__(self) -> str:
        return f"{self.place}: {self.problem}. {self.fix}"


def _unpacked(path: Path, raw: io.BufferedReader) -> Any:
    head = raw.peek(10)[:10]
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a zip archive or a spreadsheet. Unpack it, or save it as CSV.")
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow  # whose reader, unlike zstandard's, notices a cut file

        return pyarrow.CompressedInputStream(raw, "zstd")
    if head.startswith(b"BZh") and head.endswith(b"1AY&SY"):
        return bz2.open(raw)
    return gzip.open(raw) if head.startswith(b"\x1f\x8b") else lzma.open(raw) if head.startswith(b"\xfd7zXZ") else raw


def _blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            stream, size = _unpacked(path, raw), 0
            while block := stream.read(_CHUNK):
                size += len(block)
                if stream is not raw and size > MAX_ROW // 2 and raw.seekable() and size > MAX_EXPANSION * raw.tell():
                    raise InputError(f"{path} expands over {MAX_EXPANSION} times. If that is right, unpack it first.")
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or f"the file is cut or damaged ({error}). Copy it again"
        raise InputError(f"{path}: {reason}.") from None


def _encoding(head: bytes) -> str:
    unmarked = "utf-8-sig" if b"\0" not in head[:2] else "utf-16-be" if head[0] == 0 else "utf-16-le"
    return next((name for mark, name in _MARKS if head.startswith(mark)), unmarked)


def chunks(path: Path) -> Iterator[str]:
    """The text in pieces, none empty, with every line end as a line feed."""
    blocks, line = _blocks(path), 1
    block = next(blocks, b"")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(_encoding(block))(), translate=True)
    while block:
        following = next(blocks, b"")
        try:
            text = decoder.decode(block, final=not following)
        except UnicodeDecodeError as error:
            place = Place(path, line + error.object.count(b"\n", 0, error.start))
            raise BadRow(place, "not UTF-8 text", "Save the file as UTF-8.") from None
        if text := text if following else text.rstrip("\x1a"):  # DOS's mark of the end
            yield text
        block, line = following, line + text.count("\n")


def lines(path: Path, text: Iterator[str]) -> Iterator[str]:
    """Each line of `text`, with its end."""
    pieces: list[str] = []
    number, size = 1, 0
    for chunk in text:
        *whole, rest = chunk.split("\n")
        if size + len(whole[0] if whole else rest) > MAX_ROW:
            raise BadRow(Place(path, number), TOO_LARGE)
        if whole:
            whole[0], pieces, size = "".join([*pieces, whole[0]]), [], 0
            yield from (line + "\n" for line in whole)
        pieces.append(rest)
        number, size = number + len(whole), size + len(rest)
    if size:
        yield "".join(pieces)


def read_text(path: Path) -> str:
    return "".join(chunks(path))
