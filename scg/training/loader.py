"""Sets the inputs for each step of a run: shuffled minibatches of a data set, and a function's values."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from scg._utils.labels import place
from scg.errors import GraphError
from scg.graph.declarations import Input
from scg.runtime.alignment import axis_name, check_same
from scg.runtime.signature import Signature, Values, labels_by_name
from scg.training.dataset import DatasetArray

_SHUFFLED_ROWS = 2**14  # the fewest to shuffle at once, as making a generator costs more than a small epoch
_UINT32_ROWS = 2**24  # from this many rows on, their order is stored in 32 bits to save memory


class MinibatchLoader:
    """Holds one array for each input in `arrays`, and overwrites it in place for each step.

    The arrays never move, so compiled programs can be bound to them once.
    """

    def __init__(
        self, signature: Signature, data: Values, inputs: Values | Callable[[int], Values], params: Values
    ) -> None:
        """Check `data` and `inputs`, as `fit` takes them. `params` is read only for its labels."""
        if not (data is None or hasattr(data, "items")):
            raise GraphError(f"`data` goes in a dict by the inputs' names, not in a {type(data).__name__}.")
        self.signature, self.function = signature, inputs if callable(inputs) else None
        self.data = {} if data is None else {name: self._source(name, values) for name, values in data.items()}
        sizes = {(len(source), len(signature.inputs[name])) for name, source in self.data.items()}
        if data is not None and len(sizes) != 1:
            raise GraphError(f"The arrays in `data` need one length, and their inputs one batch size: {sorted(sizes)}.")
        self.rows, self.batch = sizes.pop() if sizes else (0, 0)
        if self.rows < self.batch:
            raise GraphError(f"`data` has {self.rows} rows, fewer than the batch of {self.batch} in the graph.")
        indexes = [(axis_name(0, x.what), x.labels[0]) for x in self.data.values() if 0 in x.labels]
        for (what, index), (other, other_index) in itertools.combinations(indexes, 2):
            check_same(index, other_index, what, other)
        signature.arguments(params, None)  # refuses what is malformed
        self._params = params
        self._labels = labels_by_name(params) | {name: source.labels for name, source in self.data.items()}
        self._has_labels, self._checked = any(self._labels.values()), False  # bare inputs need one check
        values = self._values(None if callable(inputs) else inputs)
        self.arrays = {
            name: np.array(values[name], like.dtype, order="C", copy=(callable(inputs) or name in self.data) or None)
            for name, like in signature.inputs.items()
        }
        self._changed: set[str] = set()
        self._rows = np.empty(0, int)  # those of the current batch
        self._order, self._block = np.empty(0, int), -1  # a block of the endless order of the rows, and its number

    def _source(self, name: str, values: Any) -> DatasetArray:
        """Wrap one array of `data`, and refuse it unless an input of that name has a batch axis."""
        node, what = self.signature.graph.nodes.get(name), f"`data[{name!r}]`"
        if type(node) is not Input or node.value.ndim == 0:
            raise GraphError(f"{what} needs an input of that name, whose first axis is the batch.")
        return DatasetArray(values, node.value, what)

    def _values(self, inputs: Values) -> Mapping[Any, Any]:
        """Return all inputs' values, with defaults filled in, after checking their names and labels."""
        values = self.signature.arguments(None, inputs)
        if inputs is not None and not self.data.keys().isdisjoint(inputs.keys()):
            raise GraphError(f"Both `data` and `inputs` give {sorted(self.data.keys() & inputs.keys())}.")
        self._inputs = inputs
        if self._has_labels and (any((labels := labels_by_name(inputs)).values()) or not self._checked):
            self.signature.check_labels(self._labels | labels, drawn=self.data)
            self._checked = True
        return values

    def digest(self) -> dict[str, str]:
        """Return a hash of each array of the data set, for the run's identity."""
        return {name: source.digest() for name, source in self.data.items()}

    def choose_rows(self, seed: int, step: int) -> None:
        """Select the rows of a step's minibatch, which depend on the seed and the step alone."""
        if self.batch:
            self._rows = self._batch_rows(seed, step * self.batch)

    def fill(self, seed: int, step: int) -> None:
        """Write a step's minibatch, and the values of the user's function of the step, into `arrays`."""
        self.choose_rows(seed, step)
        for name, source in self.data.items():
            source.read(self._rows, self.arrays[name])
        if self.function is not None:
            given = self.function(step)
            values, names = self._values(given), set(() if given is None else given.keys())
            for name in names | self._changed:  # what it gave last time returns to its default
                self.arrays[name][...] = values[name]
            self._changed = names

    def locate(self, error: Exception) -> None:
        """Reword an error about an entry of a minibatch, so that it names the data set's row and labels."""
        name, index = getattr(error, "entry", None) or ("", (0,))
        if name not in self.data:
            self.signature.locate(error, self._params, self._inputs)
            return
        source, in_data = self.data[name], (int(self._rows[index[0]]), *index[1:])
        message = error.args[0].replace(f" at {list(index)}", "")  # a place in the batch would mislead
        error.args = (f"{message} That is {place(in_data, source.labels)} of {source.what}.",)
        vars(error).update(entry=(name, in_data))

    def _batch_rows(self, seed: int, position: int) -> np.ndarray:
        """Return the row indices of the batch that starts at `position` in the endless shuffled order.

        Each epoch has an order of its own. A batch runs on into the next epoch, so each row is used equally often.
        """
        epochs = -(-_SHUFFLED_ROWS // self.rows)
        block, start = divmod(position, epochs * self.rows)
        if block != self._block:
            self._rows = self._order = np.empty(0, int)  # frees the last order first
            compact = _UINT32_ROWS <= self.rows <= 2**32
            order = np.arange(epochs * self.rows, dtype=np.uint32 if compact else int).reshape(epochs, self.rows)
            order %= self.rows
            self._order = np.random.default_rng([seed, block]).permuted(order, axis=1, out=order).ravel()
            self._block = block
        rows = self._order[start : start + self.batch]
        if missing := self.batch - len(rows):
            rows = rows.copy()
            return np.concatenate([rows, self._batch_rows(seed, position + len(rows))[:missing]])
        return rows
