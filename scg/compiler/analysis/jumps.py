"""Finds where one operation is discontinuous in a continuous draw.

It applies each primitive's declaration (see `scg.ir.smoothness`) to what is known about its arguments, and adds the
proofs that span several operations: `signs`, `matrices`, `norms`, `boundaries` and `vanishing`. It sees the user's
expressions before any rewrite, so that a simplification cannot hide a jump.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from scg.compiler.analysis.boundaries import branches_agree, tests_in
from scg.compiler.analysis.matrices import Matrices
from scg.compiler.analysis.norms import Norms
from scg.compiler.analysis.signs import tightened_ranges
from scg.compiler.analysis.vanishing import VanishingSteps
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import BOOL, Expr, Primitive, constant
from scg.ir.flow import differentiable
from scg.ir.interval import POSITIVE, REAL, Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.linalg import CHOLESKY, DET, LOG_DET, MatrixPrimitive
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.markers import CHECKED, FORMULA, NAMED, STOCHASTIC, UNDOING
from scg.ir.ops.noise import NOISE
from scg.ir.ops.scales import ATOM
from scg.ir.ops.shapes import ASSEMBLE, Rearrangement, scalar_of
from scg.ir.ops.sorting import ARGSORT
from scg.ir.smoothness import (
    ArgumentFacts,
)

# Each changes its sign or reaches 0 only where an argument does.
_KEEPING_ZEROS = (ew.multiply, ew.divide, ew.negative, ew.absolute, ew.sqrt, ew.power, ew.tanh, ew.expm1)


class Jumps:
    """The jumps, poles and kinks of a graph's operations.

    Attributes:
        continuous: The expressions that a continuous draw or a black box reaches through differentiable operations.
        may_be_nan: Those that such a draw may make NaN, by leaving a function's domain.
        nan_may_move: Those that are not proved to be NaN in the same elements for all draws.
    """

    def __init__(self, graph: FrozenGraph) -> None:
        flow = graph.flow
        self.ranges: Mapping[Expr, Interval] = graph.ranges
        sources = [e for e in flow.order if e.op is BLACKBOX or (e.is_float and any(x.op is NOISE for x in e.args))]
        sources += [e for e in flow.order if e.op is NOISE]
        sources += [node.expr for node in graph.stochastic if not node.distribution.discrete]
        discrete = {node.expr for node in graph.stochastic if node.distribution.discrete}
        self.continuous = flow.downstream(sources, lambda e, i: differentiable(e, i) and e not in discrete)
        self.matrices = Matrices(flow, self.ranges, self.continuous)
        if divisors := [x for e in flow.order if e in self.continuous for x in self._unsigned_divisors(e)]:
            roots = [e.args[0] for e in flow.order if e in self.continuous and e.op is ew.sqrt]
            self.ranges = tightened_ranges(flow, self.ranges, [*divisors, *roots], graph.assumed)
            if self.ranges is not graph.ranges:
                self.matrices = Matrices(flow, self.ranges, self.continuous)
        self.norms = Norms(flow, self.ranges, self.continuous, self._keeps_sign)
        self.facts = ArgumentFacts(
            self.ranges.__getitem__, self.continuous.__contains__, self._keeps_sign, self.matrices.stays_invertible
        )
        # A comparison also flips where a side turns NaN.
        partial = (e for e in self.continuous if self.may_leave_domain(e))
        guards = {e for e in flow.order if e.op is ew.where and e.args[0] in graph.random}
        self.may_be_nan = flow.downstream(partial, lambda e, i: e.op is not STOCHASTIC and e not in guards)
        partial = (e for e in self.continuous if e.is_float and not e.op.smoothness.is_total(e))
        self.nan_may_move = flow.downstream(partial, lambda e, i: e.op is not STOCHASTIC)
        self.vanishing = VanishingSteps(graph, self.may_be_nan)

    def steps(self, e: Expr) -> Iterable[Expr]:
        """Return the arguments that no pathwise derivative may reach, because e may jump in them."""
        args = self._switched(e)
        return () if args and self.vanishing.includes(e) else args

    def _switched(self, e: Expr) -> Sequence[Expr]:
        """Return the arguments in which e itself may jump, whatever becomes of that jump."""
        if not e.op.smoothness.is_declared:  # It may even jump everywhere, so no probe can clear it.
            return e.args
        args = e.op.jumps(e, self.ranges.__getitem__)
        if e.dtype == BOOL and not self.may_be_nan.isdisjoint(e.args):
            args = e.args
        if e.op is ew.not_equal and e.args[0] is e.args[1] and e.args[0] not in self.nan_may_move:
            args = ()  # `isnan` of missing data, as in `np.nansum(data - x)`
        if e.op is FORMULA and _is_sorted(e.args[0]) and e in self.may_be_nan:
            args = e.args  # NaN goes last, and the others move up
        if e.op is CHOLESKY and self.matrices.may_touch_singularity(e.args[0], self._keeps_sign):
            args = e.args  # a column changes its sign there
        return () if self.continuous.isdisjoint(args) else args

    def switches(self, e: Expr) -> bool:
        """Return whether e may jump in arguments that no continuous draw reaches. A pole does not count.

        A parameter that reaches such a switch may make the objective a staircase.
        """
        if not e.op.smoothness.is_declared or e.op is BLACKBOX:  # No parameter may reach these at all.
            return False
        is_sign = e.op is ew.divide and e.args[1].op is ew.absolute and e.args[1].args[0] is e.args[0]
        return (is_sign or e.op.smoothness.jumps(e, self.facts)) and self.continuous.isdisjoint(e.args)

    def poles(self, e: Expr) -> list[Expr]:
        """Return the arguments that no pathwise derivative may reach, because e divides by them and they can pass 0."""
        divisors = self._unsigned_divisors(e)
        return [] if divisors and self.norms.avoids(e, 1) else divisors

    def _unsigned_divisors(self, e: Expr) -> list[Expr]:
        """Return e's divisors that are not proved to stay away from 0 for all draws."""
        divisors = _negative_logs(e.args[0]) if e.op is ew.exp else e.op.poles(e, self.ranges.__getitem__)
        is_safe = self.matrices.stays_invertible if isinstance(e.op, MatrixPrimitive) else self._keeps_sign
        return [arg for arg in divisors if not is_safe(arg)]

    def kinks(self, e: Expr) -> list[Expr]:
        """Return the arguments that no pathwise second derivative may reach, because e may have a kink or a cusp."""
        if not any(arg in self.continuous for arg in e.args):
            return []
        if (x := _argument_of_log(e)) is not None and self._keeps_sign(x, also=(UNDOING, ATOM, STOCHASTIC)):
            return []
        if self._switched(e) and self.vanishing.includes(e):  # A step of height 0 is a kink.
            return list(e.args)
        if (divisors := self._unsigned_divisors(e)) and self.norms.avoids(e, 1):
            return [] if self.norms.avoids(e, 2) else divisors
        declared = e.op.smoothness
        is_rough = declared.kinks(e, self.facts) or declared.cusps(e, self.facts)
        return list(e.args) if is_rough and not self.norms.is_smooth_length(e) else []

    def what_matters(self, e: Expr, i: int, source: Expr) -> Iterable[Expr]:
        """Return the expressions to search for jumps in place of `source`, which is input i of e.

        This skips a comparison that chooses between branches that agree on its boundary, and a division that a
        condition keeps away from its pole. Their arguments are searched instead.
        """
        if e.op is ew.where and i:
            return self._past_guarded_pole(e.args[0], i == 1, source)
        if e.op is ew.where:
            condition, first, second = e.args
        elif e.op is ew.multiply and _is_indicator(source) and not _is_indicator(e.args[1 - i]):
            condition, first, second = source.args[0], e.args[1 - i], constant(0, e.dtype)
        else:
            return [source]
        parts: list[Expr] = []
        for test in tests_in(condition):
            provable = not self.continuous.isdisjoint(test.args) and self.may_be_nan.isdisjoint(test.args)
            parts += test.args if provable and branches_agree(test, first, second) else [test]
        return parts

    def _past_guarded_pole(self, condition: Expr, taken: bool, branch: Expr) -> list[Expr]:
        """Return what to search in a branch, skipping a guarded division as in `where(n > 1, y / n, y)`."""
        if condition.op not in (ew.less, ew.less_equal):
            return [branch]
        small, large = condition.args if taken else condition.args[::-1]
        safe = {large} if self.ranges[small].within(POSITIVE) else set()
        safe |= {small} if self.ranges[large].negated().within(POSITIVE) else set()
        safe |= {x.args[0] for x in safe if x.op is ew.absolute}
        factors = branch.args if branch.op is ew.multiply else [branch]
        guarded = {x for x in factors if x.op is ew.divide and x.args[1] in safe}
        return [part for x in factors for part in (x.args if x in guarded else [x])] if guarded else [branch]

    def may_leave_domain(self, e: Expr) -> bool:
        """Return whether a continuous draw may take e's argument outside its declared domain."""
        domain = e.op.smoothness.domain_of(e)
        if e.op.smoothness.has_shape_parameters:
            *shapes, variable = e.args
            return not (self.ranges[variable].within(domain) and all(self.ranges[x].within(POSITIVE) for x in shapes))
        return domain != REAL and e.args[0] in self.continuous and not self.ranges[e.args[0]].within(domain)

    def _keeps_sign(self, e: Expr, also: Iterable[Primitive] = ()) -> bool:
        """Return whether no continuous draw can take e to zero. `also` names more markers to look through."""
        factors, seen = [e], {e}
        while factors:
            e = factors.pop()
            if e not in self.continuous or self.ranges[e].excludes_zero or self.matrices.is_positive_variance(e):
                continue
            if e.op in (DET, LOG_DET) and self.matrices.stays_invertible(e.args[0]):
                continue
            moves = isinstance(e.op, Rearrangement) and e.op is not ASSEMBLE
            if e.op is ew.subtract and scalar_of(e.args[0]) == 1 and e.args[1].op is ew.exp:
                e = e.args[1]  # 1 − exp(x) is 0 only where x is
            elif not (moves or e.op in (*_KEEPING_ZEROS, NAMED, CHECKED, *also)):
                return False
            fresh = {arg for arg in e.args[: 1 if e.op in (ew.power, STOCHASTIC) else None] if arg not in seen}
            seen |= fresh
            factors += fresh
        return True


def _argument_of_log(e: Expr) -> Expr | None:
    """Return y if e is log y, or log1p(−(1 − y)) as in the log-probability of failure for `probs=1 - y`."""
    if e.op is not ew.log1p or e.args[0].op is not ew.negative:
        return e.args[0] if e.op is ew.log else None
    e = e.args[0].args[0]
    while e.op in (NAMED, CHECKED):
        e = e.args[0]
    return e.args[1] if e.op is ew.subtract and scalar_of(e.args[0]) == 1 else None


def _is_sorted(e: Expr) -> bool:
    return e.op is GATHER and e.args[1].op is ARGSORT


def _is_indicator(e: Expr) -> bool:
    return e.op is ew.CAST and e.args[0].dtype == BOOL


def _negative_logs(exponent: Expr) -> Iterator[Expr]:
    """Yield the x of each −c · log x among the first few terms of a sum, whose exponential has a pole at x = 0."""
    pending = [(exponent, 1.0)]
    for _, (e, sign) in zip(range(16), pending):
        if e.op in (ew.log, LOG_DET) and sign < 0:
            yield e.args[0] if e.op is ew.log else e  # which stands for its determinant
        elif e.op in (ew.add, ew.subtract, ew.negative, NAMED):
            negated = len(e.args) - 1 if e.op in (ew.subtract, ew.negative) else None
            pending += [(arg, -sign if i == negated else sign) for i, arg in enumerate(e.args)]
        elif e.op in (ew.multiply, ew.divide):
            pending += [(x, sign * c) for x, y in (e.args, e.args[::-1]) if (c := scalar_of(y))]
