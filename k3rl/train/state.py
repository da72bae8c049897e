"""The trainer's tensors in a checkpoint, through torch.distributed.checkpoint. Any layout reads what another wrote."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from k3rl.errors import InputError
from k3rl.team import Team

_FOLDER = "trainer"


@contextmanager
def _plain_errors() -> Iterator[None]:
    """The library's own error is no Exception, and holds a traceback for each rank."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as failed:
        error = next(iter(failed.failures.values()))[0]
        raise OSError(str(error.__context__ if isinstance(error.__context__, OSError) else error)) from None


def save(tensors: dict[str, Tensor], checkpoint: Path, team: Team) -> None:
    """Each member writes its shards and a share of the rest. If one cannot, all raise OSError."""
    import torch.distributed.checkpoint as dcp

    folder = checkpoint / _FOLDER
    with _plain_errors():
        dcp.save({name: x.detach() for name, x in tensors.items()}, checkpoint_id=folder, no_dist=team.size == 1)


def load(tensors: dict[str, Tensor], checkpoint: Path) -> None:
    """Fill `tensors` in place. Each rank reads only its own rows, and needs no other."""
    import torch.distributed.checkpoint as dcp

    folder = checkpoint / _FOLDER
    try:
        with _plain_errors():
            dcp.load({name: x.detach() for name, x in tensors.items()}, checkpoint_id=folder, no_dist=True)
    except OSError as error:
        raise InputError(
            f"{folder} is damaged or belongs to another model ({error}). Delete {checkpoint} to do without it."
        ) from None
    torch.autograd.graph.increment_version(list(tensors.values()))
