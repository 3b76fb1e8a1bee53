"""One array of a data set, which gives batches of rows in the type of its input."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from scg._utils.arrays import check_shape, converted, numbers
from scg._utils.labels import labels_of

_CHUNK_BYTES = 2**26  # the most that is converted at once


class DatasetArray:
    """The rows for one input, which `like` gives the shape and dtype of. `what` names them in errors.

    A small array is converted once. A large one stays as the user holds it, in a memory map of bytes say, and each
    batch is converted.
    """

    def __init__(self, values: Any, like: np.ndarray, what: str) -> None:
        self.what, self.dtype, self.labels = what, like.dtype, labels_of(values)
        self.array = numbers(values, what)
        check_shape(self.array, (*(self.array.shape[:1] or (1,)), *like.shape[1:]), what)
        if self.array.size * self.dtype.itemsize <= _CHUNK_BYTES:
            self.array = converted(self.array, self.dtype, what, lambda: self.labels)
        elif self.dtype.kind != "f" and not np.can_cast(self.array.dtype, self.dtype):
            for _ in self._chunks():  # a value that the input cannot hold shows now, and not after hours
                pass
        flags = self.array.flags
        self._is_ready = self.array.dtype == self.dtype and flags.c_contiguous and flags.aligned

    def __len__(self) -> int:
        return len(self.array)

    def read(self, rows: np.ndarray, batch: np.ndarray) -> None:
        """Copy the rows with these indices into `batch`."""
        if self._is_ready:  # else `take` would copy the whole array
            self.array.take(rows, 0, batch, "clip")  # the default mode would copy twice
        else:
            with np.errstate(all="ignore"):
                batch[...] = self.array[rows]

    def digest(self) -> str:
        """Return a hash of the converted values. Checkpoints hold it, so its form is part of their format."""
        digest = hashlib.sha256()
        for chunk in self._chunks():
            digest.update(chunk.data)
        return f"{len(self)} rows, SHA-256 {digest.hexdigest()[:16]}"

    def _chunks(self) -> Iterator[np.ndarray]:
        """Yield the converted array in pieces of bounded size."""
        rows = max(_CHUNK_BYTES // max(self.array[:1].size * self.dtype.itemsize, 1), 1)
        for start in range(0, len(self), rows):
            yield converted(self.array[start : start + rows], self.dtype, self.what, lambda: self.labels, start)
