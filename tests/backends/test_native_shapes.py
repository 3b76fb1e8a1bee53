"""The native back end beside the reference, on random programs with awkward shapes.

For a longer run, give a range of seeds: `SCG_PROGRAMS=1000:1500 pytest tests/backends/test_native_shapes.py`.
"""

import math
import os
import random

import llvmlite.binding as binding
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import scg
from scg.backends.native.codegen.llvm import Target
from scg.backends.native.lowering import lower
from tests.support import BACKENDS, DTYPES, force_sharding

SEEDS = range(*map(int, os.environ.get("SCG_PROGRAMS", "0:36").split(":")))
GEOMETRIES = [(32, 16), (64, 32), (16, 32)]  # a register's bytes, and their number: AVX2, AVX-512 and Arm
# Just beside the sizes of vectors, blocks of short sums and panels.
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 49, 65, 100, 129, 257, 771, 1027, 8193, 8707, 16390]
SAMPLES = [1, 1, 1, 2, 3, 7, 17, 67, 200, 2100, 3075]
ELEMENTS = 150_000  # of one array, over all samples


class Program:
    """Its values stay near 1 and its costs are smooth in them, so that one tolerance suits all."""

    def __init__(self, seed, dtype):
        self.random, self.numbers, self.g = random.Random(seed), np.random.default_rng(seed), scg.Graph(dtype)
        self.samples, self.names = self.random.choice(SAMPLES), (f"n{k}" for k in range(10**6))
        self.room = ELEMENTS // self.samples
        values = [self.param(self.shape(self.random.randint(1, 3), self.room))]
        for _ in range(self.random.randint(2, 6)):
            values.append(self.random.choice(self.STEPS)(self, self.random.choice(values[-2:])))
        for x in [*self.random.sample(values, 1), values[-1]]:
            self.g.deterministic(next(self.names), x)
            self.g.cost(next(self.names), np.sin(x + self.input(x.shape)))
        x = self.random.choice(values)
        extreme, axes = self.random.choice([np.max, np.min]), self.axes(x)
        self.g.deterministic(next(self.names), extreme(x, axes))
        self.g.deterministic(next(self.names), np.mean(np.where(self.input(x.shape) > 0, x, 1), axes))

    def size(self, most):
        return self.random.choice([n for n in SIZES if n <= max(most, 1)][self.random.choice([0, 0, -4]) :])

    def shape(self, ndim, room):
        sizes = []
        for _ in range(ndim):
            sizes.append(self.size(room // math.prod(sizes)))
        return tuple(self.random.sample(sizes, ndim))

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def axes(self, x):
        return tuple(self.random.sample(range(x.ndim), self.random.randint(1, x.ndim)))

    def thinned(self, shape):
        return tuple(n if self.random.random() < 0.7 else 1 for n in shape)

    def param(self, shape):
        return self.g.param(next(self.names), self.numbers.normal(size=shape))

    def input(self, shape):
        return self.g.input(next(self.names), self.numbers.normal(size=shape))

    def operand(self, shape):
        """In any order in memory, and perhaps with a value for each sample."""
        order = self.random.sample(range(len(shape)), len(shape))
        x = self.param([shape[a] for a in order]).transpose(np.argsort(order).tolist())
        return self.draw(x) if x.size <= self.room and self.random.random() < 0.3 else x

    def draw(self, x):
        return self.g.stochastic(next(self.names), scg.Normal(x, 0.5))

    def combine(self, x):
        y = self.operand(self.thinned(x.shape))
        return self.random.choice([np.sin(x) * y, np.tanh(x + y), np.where(self.input(y.shape) > 0, x, y)])

    def widen(self, x):
        axis = self.random.randint(0, x.ndim) if x.ndim < 4 else 0
        x = np.expand_dims(x if x.ndim < 4 else x.mean(0), axis)
        shape = list(self.thinned(x.shape))
        shape[axis] = self.size(self.room // x.size)
        return np.cos(x + self.operand(shape))

    def reduce(self, x):
        axes = self.axes(x)
        total = np.sum(x, axes, keepdims=len(axes) == x.ndim or self.random.random() < 0.5)
        total = total / (x.size // total.size)
        return x - total if total.ndim == x.ndim and self.random.random() < 0.5 else total

    def count(self, x):
        return x * np.mean(self.input(x.shape) > 0, self.axes(x), keepdims=True)

    def rearrange(self, x):
        x = x.transpose(self.random.sample(range(x.ndim), x.ndim))
        return self.random.choice([x, x, x.reshape(-1), x.reshape(x.shape[::-1]), x.reshape(-1, x.shape[-1])])

    def cut(self, x):
        def piece(n):
            return slice(self.random.randrange(min(n, 3)), None, self.random.choice([1, 1, 2, 3, 4, 5]))

        return np.flip(x, self.axes(x) if self.random.random() < 0.3 else ())[tuple(map(piece, x.shape))]

    def join(self, x):
        axis, shape = self.axis(x), list(x.shape)
        shape[axis] = self.size(min(shape[axis], self.room * shape[axis] // x.size))
        pieces = [x, self.operand(shape), *self.random.choice([[], [x], [np.sin(x)]] if x.size < self.room else [[]])]
        return np.concatenate(self.random.sample(pieces, len(pieces)), axis)

    def slide(self, x):
        axis = self.axis(x)
        windows = sliding_window_view(x, self.size(min(x.shape[axis], 5)), axis)
        return np.sin(windows * self.operand(windows.shape[-1:])).mean(-1)

    def look_up(self, x):
        axis = self.axis(x)
        rows, shape = x.shape[axis], list(x.shape)
        shape[axis] = self.size(self.room * rows // x.size)
        along = self.random.random() < 0.4
        index = self.g.input(next(self.names), self.numbers.integers(rows, size=shape if along else shape[axis]))
        if self.random.random() < 0.4:
            index = (index + self.g.stochastic(next(self.names), scg.Bernoulli(probs=0.5)).astype(int)) % rows
        return np.take_along_axis(x, index, axis) if along else np.take(x, index, axis)

    def multiply(self, x):
        inner, is_left = x.shape[-1], self.random.random() < 0.5
        stack = self.random.choice([(), self.thinned(x.shape[:-2])])
        columns = self.size(min(self.room * inner // x.size, ELEMENTS // inner // math.prod(stack), 771))
        if is_left or x.ndim == 1:
            return x @ self.operand((*stack, inner, columns)) / math.sqrt(inner)
        return self.operand((*stack, columns, inner)) @ np.swapaxes(x, -1, -2) / math.sqrt(inner)

    def loop(self, x):
        length, n = self.random.choice([1, 2, 3, 5, 6]), x.shape[-1]
        weights = self.operand((n, n)) / math.sqrt(n) if n <= 257 else None
        is_noisy, stops, axis = self.random.random() < 0.5, self.random.random() < 0.3, self.axis(x)
        index = self.numbers.integers(x.shape[axis], size=x.shape[axis])

        def step(carry, shift):
            h, clock = carry
            new = np.sin(h + shift) if weights is None else np.tanh(h @ weights + shift)
            new = 0.5 * (new + np.take(x, index, axis))
            return (self.draw(new) if is_noisy else new, clock + 1), h * new

        shifts = self.operand((length, *self.thinned(x.shape)))
        (last, _), ys = self.g.scan(step, (x, 0), shifts, until=(lambda carry: carry[1] >= 2) if stops else None)
        return self.random.choice([last, ys.mean(0), last + ys[-1]])

    STEPS = (draw, combine, widen, reduce, count, rearrange, cut, join, slide, look_up, multiply, multiply, loop)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_agrees_with_the_reference(seed, monkeypatch):
    if seed % 4 > 1:
        force_sharding(monkeypatch, seed)
    dtype, (width, registers) = DTYPES[seed % 2], GEOMETRIES[seed % 3]
    monkeypatch.setattr(Target, "lanes", lambda _, dtype: width // dtype.itemsize)  # LLVM splits what is too wide
    monkeypatch.setattr(Target, "registers", registers)
    program = Program(seed, dtype)
    ours, theirs = (scg.surrogate(program.g, program.samples, backend=backend) for backend in BACKENDS)
    calls = [lambda s: s.sample(seed=1), lambda s: s.grad(seed=1)]
    calls += [lambda s: s.hvp(s.params, seed=1)] * (seed % 5 == 0)
    for call in calls:
        found = call(ours)
        for name, expected in call(theirs).items():
            allowed = 3000 * np.finfo(dtype).eps * max(np.abs(expected).max(), 1)
            np.testing.assert_allclose(found[name], expected, rtol=0, atol=allowed, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_program_compiles_for_arm(dtype):
    g, rng = scg.Graph(dtype), np.random.default_rng(0)
    weights = g.param("weights", rng.normal(size=(19, 19)))

    def step(h, _):
        return g.stochastic("h", scg.Normal(np.tanh(h @ weights.T), 1.0)), None

    g.cost("cost", g.scan(step, np.ones(19), length=5)[0] ** 2)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    arm = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    code = lower(scg.surrogate(g, samples=3000).programs.calls.gradient(), arm)
    assert code.schedule.needs.threaded
    parsed, machine = arm.prepare(code.module)
    parsed.verify()
    elf = machine.emit_object(parsed)
    assert (elf[:4], int.from_bytes(elf[18:20], "little")) == (b"\x7fELF", 183)  # EM_AARCH64
