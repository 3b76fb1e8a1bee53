"""Reads and writes the checkpoint file, which is one `.npz` with no pickle."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scg._utils.files import FilePath, replacing
from scg.errors import GraphError

FORMAT_VERSION = 1


class Checkpoint(NamedTuple):
    """All that a run needs to resume.

    The step is the length of the history. With the seed, it gives the position in the data and in the random stream.
    """

    identity: dict[str, Any]
    seed: int
    history: np.ndarray
    arrays: dict[Any, np.ndarray]  # each parameter by its name, and the other variables by tuples
    previous: dict[Any, np.ndarray]  # the variables a step earlier, if no gradient has been found at these yet

    @property
    def params(self) -> dict[str, np.ndarray]:
        return {key: x for key, x in self.arrays.items() if isinstance(key, str)}


def load(path: FilePath) -> dict[str, np.ndarray]:
    """Return the parameters in a checkpoint that `fit` wrote, as a dict by name.

    Args:
        path: The checkpoint's file.

    Raises:
        GraphError: If the file is damaged, is no checkpoint, or has a newer format.
    """
    return read(as_path(path)).params


def as_path(path: FilePath) -> Path:
    """Return the absolute path that the user's argument names, and refuse any other kind of value."""
    if not isinstance(path, str | os.PathLike):
        raise GraphError(f'A checkpoint is named by its path, such as "run.npz", not by {path!r}.')
    return Path(path).expanduser().resolve()


def read(path: Path, with_arrays: bool = True) -> Checkpoint:
    """Read a checkpoint. Without `with_arrays` its variables are skipped, which is quick."""
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                version = int(archive["format_version"])
                if version <= FORMAT_VERSION:
                    header = json.loads(archive["header"].tobytes())
                    arrays = _arrays(archive, "array", header["arrays"] * with_arrays)
                    previous = _arrays(archive, "previous", header.get("previous", []) * with_arrays)
                    return Checkpoint(header["identity"], header["seed"], archive["history"], arrays, previous)
        except MemoryError:
            raise
        except Exception as error:  # a damaged archive can raise nearly anything
            raise GraphError(
                f"{path} is truncated, damaged or not a checkpoint of scg: {error}. It is left as it is."
            ) from error
    raise GraphError(
        f"The checkpoint {path} has format version {version}, which is newer than this scg's {FORMAT_VERSION}. "
        "Upgrade scg."
    )


def _arrays(archive: np.lib.npyio.NpzFile, prefix: str, keys: list[Any]) -> dict[Any, np.ndarray]:
    """Read the arrays for these keys. JSON has turned the keys that were tuples into lists."""
    return {key if isinstance(key, str) else tuple(key): archive[f"{prefix}_{k}"] for k, key in enumerate(keys)}


def write(path: Path, checkpoint: Checkpoint) -> None:
    """Replace the file atomically, so that a crash leaves the old checkpoint or the new."""
    header = {"identity": checkpoint.identity, "seed": checkpoint.seed, "arrays": list(checkpoint.arrays)}
    header |= {"previous": list(checkpoint.previous)}
    contents: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
        "history": checkpoint.history,
        **{f"array_{k}": x for k, x in enumerate(checkpoint.arrays.values())},
        **{f"previous_{k}": x for k, x in enumerate(checkpoint.previous.values())},
    }
    with replacing(path) as file:
        np.savez(file, **contents)
