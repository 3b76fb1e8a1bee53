"""Sets the inputs for each step of a run: shuffled minibatches of a data set, and a function's values."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from scg.arrays import as_array, conform
from scg.declarations import Input
from scg.errors import GraphError
from scg.signature import Signature, Values

_SHUFFLED_ROWS = 2**14  # at a time at least, as a generator takes longer to make than a small epoch to run


class Feed:
    """`arrays` has the value of each input, and `fill` changes them in place."""

    def __init__(self, signature: Signature, data: Values, inputs: Values | Callable[[int], Values]) -> None:
        if not (data is None or hasattr(data, "items")):
            raise GraphError(f"`data` goes in a dict by the inputs' names, not in a {type(data).__name__}.")
        self.signature, self.function = signature, inputs if callable(inputs) else None
        self.data = {} if data is None else {name: self._table(name, values) for name, values in data.items()}
        sizes = {(len(table), len(signature.inputs[name])) for name, table in self.data.items()}
        if data is not None and len(sizes) != 1:
            raise GraphError(f"The arrays in `data` need one length, and their inputs one batch size: {sorted(sizes)}.")
        self.rows, self.batch = sizes.pop() if sizes else (0, 0)
        if self.rows < self.batch:
            raise GraphError(f"`data` has {self.rows} rows, fewer than the batch of {self.batch} in the graph.")
        values = self._values(None if callable(inputs) else inputs)
        self.arrays = {
            name: np.array(values[name], like.dtype, order="C", copy=(callable(inputs) or name in self.data) or None)
            for name, like in signature.inputs.items()
        }
        self._changed: set[str] = set()
        self._order, self._start = np.empty(0, int), 0  # part of the endless order of the rows, and where it begins

    def _table(self, name: str, values: Any) -> np.ndarray:
        node, what = self.signature.structure.nodes.get(name), f"`data[{name!r}]`"
        if type(node) is not Input or node.value.ndim == 0:
            raise GraphError(f"{what} needs an input of that name, whose first axis is the batch.")
        array = values if type(values) is np.ndarray else as_array(values, what)
        return conform(array, (*(array.shape[:1] or (1,)), *node.value.shape[1:]), node.value.dtype, what)

    def _values(self, inputs: Values) -> Mapping[Any, Any]:
        values = self.signature.arguments(None, inputs)
        if inputs is not None and not self.data.keys().isdisjoint(inputs.keys()):
            raise GraphError(f"Both `data` and `inputs` give {sorted(self.data.keys() & inputs.keys())}.")
        return values

    def digest(self) -> dict[str, str]:
        return {
            name: f"{len(x)} rows, SHA-256 {hashlib.sha256(x.data).hexdigest()[:16]}" for name, x in self.data.items()
        }

    def fill(self, seed: int, step: int) -> None:
        if self.batch:
            chosen = self._chosen(seed, step * self.batch)
            for name, table in self.data.items():
                table.take(chosen, 0, self.arrays[name], "clip")  # the default mode would copy twice
        if self.function is not None:
            given = self.function(step)
            values, names = self._values(given), set(() if given is None else given.keys())
            for name in names | self._changed:  # what it gave last time returns to its default
                self.arrays[name][...] = values[name]
            self._changed = names

    def _chosen(self, seed: int, place: int) -> np.ndarray:
        """Each epoch has an order of its own. A batch runs on into the next, so each row is used equally often."""
        if not self._start <= place <= self._start + len(self._order) - self.batch:
            epochs = -(-_SHUFFLED_ROWS // self.rows)
            first, last = ((place + k) // (epochs * self.rows) for k in (0, self.batch - 1))
            rows = np.broadcast_to(np.arange(self.rows), (epochs, self.rows))
            orders = [np.random.default_rng([seed, k]).permuted(rows, axis=1).ravel() for k in range(first, last + 1)]
            self._order, self._start = np.concatenate(orders), first * epochs * self.rows
        return self._order[place - self._start : place - self._start + self.batch]
