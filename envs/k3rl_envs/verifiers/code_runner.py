"""Runs inside the sandbox, with only the standard library.

It forks before it reads the tests. The child runs the solution; the parent runs the tests and never
imports it. Only plain data and exceptions cross between them, so the solution can neither read the
tests nor answer with an object of its own. The parent prints a secret once the tests have ended.
"""

import builtins
import ctypes
import marshal
import os
import sys

# Importing typing would double this program's start-up time.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, BinaryIO

_CONTAINERS: "dict[str, Any]" = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_PR_SET_DUMPABLE, _NOBODY = 4, 65534


def encode(value: object) -> "Iterator[str]":
    """Plain data as words. Not marshal or pickle, since the reader must be safe from hostile bytes."""
    if value is None or isinstance(value, bool):
        yield str(value)
    elif isinstance(value, int):
        yield f"int:{value:x}"
    elif isinstance(value, float):
        yield f"float:{value.hex()}"
    elif isinstance(value, complex):
        yield f"complex:{value}"
    elif isinstance(value, str):
        yield f"str:{value.encode(errors='surrogatepass').hex()}"
    elif isinstance(value, (bytes, bytearray)):
        yield f"bytes:{value.hex()}"
    elif isinstance(value, dict):
        yield "dict"
        yield from encode(list(value.items()))
    else:
        name = next((name for name, kind in _CONTAINERS.items() if isinstance(value, kind)), None)
        if name is None:
            raise TypeError(f"{type(value).__name__} is not plain data")
        items = list(value)  # type: ignore[call-overload]
        yield f"{name}:{len(items)}"
        for item in items:
            yield from encode(item)


def decode(words: "Iterator[str]") -> "Any":
    kind, _, text = next(words).partition(":")
    if kind in _CONTAINERS:
        return _CONTAINERS[kind]([decode(words) for _ in range(int(text))])
    readers: dict[str, Callable[[str], object]] = {
        "None": lambda _: None,
        "True": lambda _: True,
        "False": lambda _: False,
        "int": lambda digits: int(digits, 16),
        "float": float.fromhex,
        "complex": complex,
        "str": lambda digits: bytes.fromhex(digits).decode(errors="surrogatepass"),
        "bytes": bytes.fromhex,
        "dict": lambda _: dict(decode(words)),
    }
    return readers[kind](text)


class Link:
    """If the other side is gone or talks nonsense, this process ends: no test can catch that."""

    def __init__(self, incoming: "BinaryIO", outgoing: "BinaryIO") -> None:
        self.incoming, self.outgoing = incoming, outgoing

    def send(self, value: object) -> None:
        try:
            self.outgoing.write(" ".join(encode(value)).encode() + b"\n")
            self.outgoing.flush()
        except BaseException:
            os._exit(1)

    def receive(self) -> "Any":
        try:
            return decode(iter(self.incoming.readline().decode().split()))
        except BaseException:
            os._exit(1)


def redirect(stream: int, content: bytes) -> None:
    if stream:
        sys.stdout.flush()
    os.pwrite(file := os.memfd_create("stream"), content, 0)
    if file != stream:
        os.dup2(file, stream)
        os.close(file)


def serve_solution(link: Link) -> None:
    module = sys.modules["solution"] = type(sys)("solution")
    exec(link.receive(), vars(module))
    functions, constants = [], {}
    for name, value in list(vars(module).items()):
        if callable(value):
            functions.append(name)
        elif isinstance(value, (int, float, str, bytes)):
            constants[name] = value
    link.send((functions, constants))
    while True:
        name, args, kwargs, typed, captured = link.receive()
        if typed:
            redirect(0, b"")
            sys.stdin.read()  # what an earlier call left in its buffer
            redirect(0, typed.encode())
        if captured:
            redirect(1, b"")
        try:
            raised, value = None, getattr(module, name)(*args, **kwargs)
        except Exception as error:
            raised, value = [kind.__name__ for kind in type(error).__mro__], str(error)
        printed = b""
        if captured:
            sys.stdout.flush()
            printed = os.pread(1, os.fstat(1).st_size, 0)
        link.send((raised, value, printed.decode(errors="replace")))


def remote_function(link: Link, name: str) -> "Callable[..., object]":
    def call(*args: object, **kwargs: object) -> object:
        # Tests that replace sys.stdin or sys.stdout replace the solution's too.
        typed, captured = sys.stdin is not sys.__stdin__ and sys.stdin.read(), sys.stdout is not sys.__stdout__
        link.send((name, args, kwargs, typed, captured))
        raised, value, printed = link.receive()
        if captured:
            sys.stdout.write(printed)
        if raised is None:
            return value
        for kind in (getattr(builtins, kind_name, None) for kind_name in raised):
            # StopIteration would end a test's loop quietly instead of failing it.
            if isinstance(kind, type) and issubclass(kind, Exception) and kind is not StopIteration:
                raise kind(value)
        os._exit(1)

    return call


def run_tests(link: Link) -> None:
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):  # the solution cannot trace or read this process
        sys.exit("prctl failed")
    solution, tests, secret = marshal.loads(sys.stdin.buffer.read())
    print("ready", flush=True)
    link.send(solution)
    functions, constants = link.receive()
    names = {**constants, **{name: remote_function(link, name) for name in functions}}
    # The solution may not replace a built-in that the tests rely on, such as abs or len.
    usable = {name: value for name, value in names.items() if not hasattr(builtins, name) and name[:2] != "__"}
    module = sys.modules["__main__"] = type(sys)("__main__")  # where unittest.main() looks for tests
    vars(module).update(usable)
    try:
        exec(tests, vars(module))
    except SystemExit as ending:  # the tests' own, since only an Exception crosses the link
        if ending.code:
            raise
    os.write(1, secret.encode())
    os._exit(0)


def main() -> None:
    (from_tests, to_solution), (from_solution, to_tests) = os.pipe(), os.pipe()
    if os.fork():
        os.close(from_tests)
        os.close(to_tests)
        run_tests(Link(os.fdopen(from_solution, "rb"), os.fdopen(to_solution, "wb")))
    os.close(from_solution)
    os.close(to_solution)
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    try:  # noqa: SIM105
        os.setuid(_NOBODY)  # as a microVM's root, the solution could rewrite a module that the tests import
    except OSError:
        pass  # not root, or bubblewrap, whose /usr is read-only
    serve_solution(Link(os.fdopen(from_tests, "rb"), os.fdopen(to_tests, "wb")))


if __name__ == "__main__":
    main()
