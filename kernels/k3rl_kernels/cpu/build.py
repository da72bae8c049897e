"""Compiles a C kernel for this CPU and for given sizes, once. It takes about a second."""

import ctypes
import hashlib
import logging
import os
import platform
import subprocess
import tempfile
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_FOLDER = Path(__file__).parent
_FLAGS = [
    *("-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"),
    # For AMD's processors GCC leaves some multiply-adds unfused, and a row would be rounded differently in each batch.
    "--param=avoid-fma-max-bits=0",
]

_PLAIN = Tensor, torch.nn.Parameter
LEAST_WIDTH = 128  # below which a model stays in the processor's cache, and is not worth compiling for
Kernel = Callable[..., int]


def is_plain(x: Tensor) -> bool:
    """Whether a kernel can read it by its address."""
    return type(x) in _PLAIN and x.is_cpu and x.dtype is torch.float32


def addresses(tensors: Sequence[Tensor | None]) -> "ctypes.Array[ctypes.c_int64]":
    """An array of pointers, for a kernel to read while the caller holds it and the tensors."""
    return (ctypes.c_int64 * len(tensors))(*(0 if x is None else x.data_ptr() for x in tensors))


def address_of(numbers: "array[Any]") -> int:
    return numbers.buffer_info()[0]


def _compile(*arguments: str) -> bytes:
    command = [os.environ.get("CC", "cc"), *_FLAGS, *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout


@cache
def _target() -> bytes:
    """The compiler's own macros name its version and this CPU's instructions. Nodes may share a home folder."""
    return _compile("-dM", "-E", "-x", "c", "-")


@cache
def has_instructions(name: str) -> bool:
    """Whether kernels are compiled with an instruction set, such as AVX2."""
    try:
        return f"#define __{name}__ ".encode() in _target()
    except (OSError, subprocess.CalledProcessError):
        return False


def compiler_works() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _compile("-include", "omp.h", "-include", "stdlib.h", "-x", "c", "-", "-o", f"{scratch}/built")
        except (OSError, subprocess.CalledProcessError):
            return False
    return True


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _warn_of_failure(source: Path, error: OSError | subprocess.CalledProcessError) -> None:
    if compiler_works():
        reason = error if isinstance(error, OSError) else error.stderr.decode(errors="replace").strip()
        _warn_once(f"The kernel {source.name} could not be built, so PyTorch's slower version runs instead: {reason}")
    elif platform.system() == "Linux":  # elsewhere the system's compiler has no OpenMP
        _warn_once("This model runs faster on a CPU with a C compiler. Install gcc, or set CC.")


@cache
def kernel(name: str, arguments: int, **sizes: int) -> Kernel | None:
    """The function `run` of `name`.c, which takes addresses and 64-bit numbers. None if it cannot be built."""
    source = _FOLDER / f"{name}.c"
    defined = [f"-D{size}={value}" for size, value in sizes.items()]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "k3rl/kernels"
    try:
        texts = [file.read_bytes() for file in (source, *sorted(_FOLDER.glob("*.h")))]
        inputs = *texts, _target(), str(_FLAGS + defined).encode()
        path = folder / f"{name}-{hashlib.sha256(b''.join(inputs)).hexdigest()[:24]}.so"
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                _compile(*defined, str(source), "-o", f"{scratch}/built")
                Path(scratch, "built").replace(path)
        function = ctypes.CDLL(str(path)).run
    except (OSError, subprocess.CalledProcessError) as error:
        _warn_of_failure(source, error)
        return None
    function.argtypes = [ctypes.c_int64] * arguments
    return function
