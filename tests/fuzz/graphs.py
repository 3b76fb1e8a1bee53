"""A program as an scg graph."""

import itertools

import numpy as np

import scg
from scg.ir.ops.samples import ROW
from tests.fuzz.families import BUILT, family_of
from tests.fuzz.programs import parameters, run


class Declaring:
    softplus, logsumexp, take = staticmethod(scg.softplus), staticmethod(scg.logsumexp), staticmethod(scg.take)

    def __init__(self, program, samples):
        self.shape, self.samples = program.shape, samples
        self.graph, self.numbers = scg.Graph(), itertools.count()
        self.steps = []  # of the loops being traced: (number, length)
        params = {name: self.graph.param(name, value) for name, value in parameters(program).items()}
        self.critic = self.graph.param("critic", 0.4)
        with np.errstate(divide="ignore"):  # for the logarithm of a constant mask
            run(program, self, params)

    def data(self, value, is_input):
        return self.graph.input("data", value) if is_input else value

    def apply(self, row, *operands):
        return row.written(self, *operands)

    def name(self, x):
        return self.graph.deterministic(f"d{next(self.numbers)}", x)

    def cost(self, x):
        self.graph.cost(f"c{next(self.numbers)}", x)

    def blackbox(self, function, x):
        return scg.blackbox(function, x, like=x, vectorized=True)

    def distribution(self, cls, arguments, shape):
        return cls(**arguments)

    def draw(self, statement, x, mask, earlier):
        shape = tuple(size for size in statement.shape if size > 1 or not statement.squeeze)
        x, mask = (
            v.reshape(()) if v.size == 1 else np.broadcast_to(v, statement.shape).reshape(shape) for v in (x, mask)
        )
        family = family_of(statement.family, mask)
        dist = self.distribution(*family.make(x), shape)
        baseline = {
            "leave_one_out": "leave_one_out" if self.samples > 2 else "auto",
            "moving": scg.MovingAverage(0.5),
            "number": 0.6,
            "expression": earlier,
            "learned": scg.Learned(self.critic * earlier, 2.0),
        }.get(statement.baseline, statement.baseline)
        name = f"s{next(self.numbers)}"
        sticks = statement.estimator == "pathwise" and statement.own_log_prob and baseline is not None
        estimator = scg.StickingTheLanding() if sticks else statement.estimator
        estimator = BUILT[estimator](self, statement, earlier) if estimator in BUILT else estimator
        node = self.graph.stochastic(name, dist, shape + dist.event_shape, estimator, baseline)
        log_prob = dist.log_prob(node).reshape(statement.shape) if statement.own_log_prob else None
        return family.value_of(node).reshape(statement.shape), log_prob

    def scan(self, step, init, xs, length, until):
        def counted(carry, x):
            self.steps.append((x[0], length))
            result = step(carry, x[1])
            self.steps.pop()
            return result

        return self.graph.scan(counted, init, (np.arange(length), xs), until=until)


class Forcing(Declaring):
    """The same graph, with its noise taken from an input, so that each outcome can be made to happen.

    The input has a row for each sample, with the uniforms in the order that the program would use them.
    """

    def __init__(self, program, samples, count):
        self.count, self.table, self.layout = count, None, [[]]
        super().__init__(program, samples)

    def distribution(self, cls, arguments, shape):
        if self.table is None:
            self.table = ROW.make(self.graph.input("noise", np.full((self.samples, self.count), 0.5)))
        lengths, size = [length for _, length in self.steps], int(np.prod(shape))
        name = f"place{next(self.numbers)}"
        places = self.graph.input(name, np.zeros((*lengths, *shape), int))
        self.layout[-1].append((name, shape, size))
        for number, _ in self.steps:
            places = places[number]
        uniforms = self.table[places]

        class Noise:
            def uniform(self, shape, dtype=None):
                return uniforms

        class Forced(cls):
            __module__ = cls.__module__  # Critics take no surprise from a distribution of the user's own.

            def draw(self, noise, shape):
                return super().draw(Noise(), shape)

        return Forced(**arguments)

    def scan(self, step, init, xs, length, until):
        self.layout.append([])
        result = super().scan(step, init, xs, length, until)
        body = self.layout.pop()
        self.layout[-1].append((length, body))
        return result

    def places(self):
        """The inputs that say where in a row each draw finds its uniforms."""
        found, position = {}, itertools.count()

        def walk(entries):
            for entry in entries:
                if len(entry) == 2:
                    for _ in range(entry[0]):
                        walk(entry[1])
                else:
                    found.setdefault(entry[0], []).extend(itertools.islice(position, entry[2]))

        walk(self.layout[0])
        nodes = self.graph.declared.nodes
        return {name: np.reshape(places, nodes[name].value.shape) for name, places in found.items()}
