"""Shuffled minibatches of a data set."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from scg.arrays import as_array, conform
from scg.declarations import Input
from scg.errors import GraphError


def minibatches(data: Mapping[str, Any], nodes: Mapping[str, Any], seed: int) -> Iterator[dict[str, np.ndarray]]:
    """Batches of the inputs' size, without end. The arrays are shuffled jointly, anew for each epoch.

    A batch runs on into the next epoch, so each row is used equally often whatever the length.
    """
    arrays, sizes = {}, set()
    for name, values in data.items():
        node, what = nodes.get(name), f"`data[{name!r}]`"
        if type(node) is not Input or node.value.ndim == 0:
            raise GraphError(f"{what} needs an input of that name, whose first axis is the batch.")
        array = as_array(values, what)
        arrays[name] = conform(array, (*(array.shape[:1] or (1,)), *node.value.shape[1:]), node.value.dtype, what)
        sizes.add((len(array), len(node.value)))
    if len(sizes) != 1:
        raise GraphError(f"The arrays in `data` need one length, and their inputs one batch size: got {sorted(sizes)}.")
    rows, batch = sizes.pop()
    if rows < batch:
        raise GraphError(f"`data` has {rows} rows, fewer than the batch of {batch} that the graph was built for.")

    def generate() -> Iterator[dict[str, np.ndarray]]:
        order, epoch = np.empty(0, int), 0
        while True:
            if len(order) < batch:
                order = np.concatenate([order, np.random.default_rng([seed, epoch]).permutation(rows)])
                epoch += 1
            chosen, order = order[:batch], order[batch:]
            yield {name: array[chosen] for name, array in arrays.items()}

    return generate()
