"""Which elements of which cost terms each element of a stochastic node can influence, and so its Q̂."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from scg.graph.declarations import Stochastic
from scg.graph.frozen import members
from scg.ir.expr import Expr, Shape
from scg.ir.flow import Flow
from scg.ir.ops.loops import AT_STEP, CARRY, STACK, LoopId
from scg.ir.ops.reductions import CUMSUM, SUM, cumsum
from scg.ir.ops.running import ACCUMULATE
from scg.ir.ops.shapes import ASSEMBLE, SLICE, concatenate, full, reshape, take_range, transpose, with_size

_FARTHEST = 4  # Shifts that differ by more mix their axis. That bounds the regions, also around a loop.


class Link(NamedTuple):
    """Index k on an axis of an expression reaches only index k + shift of a term's axis, or only later ones."""

    axis: Any  # of the expression: a number, or the id of a loop for its steps
    term_axis: int
    later: bool
    shift: int = 0


# The part of a term that an element reaches. An axis with no link is mixed, so the empty set is all of it.
Pairing = frozenset[Link]
# The terms reached, as bits, by region. A term is in several regions only if they do not overlap.
DownstreamTerms = dict[Pairing, int]


def separate_axes(reach: DownstreamTerms) -> set[Any]:
    """Return the axes that no term mixes."""
    return set.intersection(*({link.axis for link in region} for region in reach))


def _disjoint(a: Pairing, b: Pairing) -> bool:
    """Return whether two regions of one term have no element in common."""

    def apart(x: Link, y: Link) -> bool:
        if x[:2] != y[:2] or x.later or abs(x.shift - y.shift) > _FARTHEST:
            return False
        return x.shift <= y.shift if y.later else x.shift != y.shift

    return any(apart(x, y) or apart(y, x) for x in a for y in b)


def _include(reach: DownstreamTerms, region: Pairing, terms: int) -> bool:
    """Add a region of some terms, growing any that it overlaps to cover both. Return whether anything changed."""
    changed = False
    pending = [(region, terms)]
    while pending:
        region, terms = pending.pop()
        for other, others in list(reach.items()):
            shared = terms & others
            if shared and not _disjoint(region, other):
                terms ^= shared
                if not other <= region:
                    reach[other] ^= shared
                    if not reach[other]:
                        del reach[other]
                    pending.append((region & other, shared))
        if terms:
            reach[region] = reach[region] | terms if region in reach else terms
            changed = True
    return changed


def union(reaches: Iterable[DownstreamTerms]) -> DownstreamTerms:
    """Return regions that cover all of these, and count no element of a term twice."""
    found: DownstreamTerms = {}
    for reach in reaches:
        for region, bits in reach.items():
            _include(found, region, bits)
    return found


def _inside(e: Expr, loop_id: LoopId) -> bool:
    """Return whether e has a value at each step of this loop."""
    for own in e.loops:
        while own is not None and own is not loop_id:
            own = own.parent
        if own is loop_id:
            return True
    return False


def _shifts(e: Expr, i: int) -> dict[int, int]:
    """Return how far a slice or a concatenation moves the indices of an input, along the axes that keep their order."""
    window, sign = (e.attr, -1) if e.op is SLICE else (e.attr.windows[i], 1) if e.op is ASSEMBLE else ((), 0)
    return {a: sign * r.start for a, r in enumerate(window, e.ndim - len(window)) if r.step == 1 and len(r) > 1}


def _before(e: Expr, i: int, source: Expr, region: Pairing) -> list[Pairing]:
    """Return what the elements of an input reach, given what those of the result do."""
    if not region:
        return [region]
    kept = e.op.axes(e, i)
    shifts = _shifts(e, i)
    renamed: dict[Any, Any] = {b: a for a, b in kept.items()} | {a: a for a in shifts}
    if e.op is STACK:
        renamed[0] = e.args[0].attr
    elif e.op is AT_STEP and i == 0:
        renamed[e.args[1].attr.loop_id] = 0
    running = e.attr.axis % e.ndim if e.op in (CUMSUM, ACCUMULATE) and not e.attr.reverse else None
    links, delayed = [], []
    for link in region:
        axis = renamed.get(link.axis, link.axis if isinstance(link.axis, LoopId) else None)
        if link.axis == running:
            delayed = [link, link._replace(later=True)]
        elif isinstance(axis, int) or (axis is not None and _inside(source, axis)):
            later = link.later or (e.op is CARRY and axis is e.attr.loop_id)
            links.append(Link(axis, link.term_axis, later, link.shift + shifts.get(link.axis, 0)))
    return [frozenset([*links, link]) for link in delayed] or [frozenset(links)]


class Influence:
    """A backward data-flow analysis: which parts of which terms each element of each expression reaches."""

    def __init__(self, terms: Sequence[Expr], flow: Flow | None = None, random: Collection[Expr] | None = None) -> None:
        """It is found for the `random` expressions: by default, all that differ between samples."""
        self.terms, self.flow = terms, (flow := flow or Flow(terms))
        random = flow.random() if random is None else random
        self.reach: dict[Expr, DownstreamTerms] = {}
        for k, term in enumerate(terms):
            own = frozenset(Link(a, a, False) for a in range(term.ndim))
            _include(self.reach.setdefault(term, {}), own, 1 << k)

        def visit(e: Expr) -> Iterable[Expr]:
            for i, source in flow.edges[e] if e in self.reach else ():
                if source in random:
                    target = self.reach.setdefault(source, {})
                    for region, bits in list(self.reach[e].items()):
                        for earlier in _before(e, i, source, region):
                            if _include(target, earlier, bits):
                                yield source

        flow.run_to_fixed_point(visit, backward=True)
        self._sums: dict[tuple[Any, ...], Expr] = {}

    def regions(self, node: Stochastic, pool: bool) -> DownstreamTerms:
        """Return the terms that the node reaches, linked to the axes of its stacked log-probability.

        `pool` is for a node whose own log-probability is a cost, as in an ELBO. Training makes such terms
        cancel, so leaving some of them out adds variance. If terms that mix some of the node's elements have
        at least as many elements themselves, those elements then share their credit in all terms.
        """
        steps = {frame.loop_id: k for k, frame in enumerate(node.scope)}
        sizes = {a: size for a, size in enumerate(node.log_prob.shape) if size != 1}
        reach = self.reach.get(node.expr, {})
        pooled = {a for region, bits in reach.items() if pool for a in self._outweighed(sizes, region, bits)}
        axes: dict[Any, int] = {**steps, **{a: len(steps) + a for a in sizes if a not in pooled}}
        result: DownstreamTerms = {}
        for region, bits in reach.items():
            links = (link._replace(axis=axes[link.axis]) for link in region if link.axis in axes)
            _include(result, frozenset(links), bits)
        return result

    def plate_axes(self, node: Stochastic, value: Expr) -> dict[int, dict[int, int]]:
        """Return the conditionally independent (plate) axes, for each term that a value of the node reaches, by number.

        Along these, each element reaches its own index alone. They map an axis of the stacked log-probability to one
        of the term.
        """
        steps: dict[Any, int] = {frame.loop_id: k for k, frame in enumerate(node.scope)}
        found: dict[int, dict[int, int]] = {}
        for region, bits in self.reach.get(value, {}).items():
            same = (link[:2] for link in region if not link.later and not link.shift)
            pairs = [(len(steps) + a if isinstance(a, int) else steps.get(a, -1), b) for a, b in same]
            for k in members(bits, range(len(self.terms))):
                links = {a: b for a, b in pairs if node.axes.get(a) == self.terms[k].shape[b]}
                found[k] = dict(links.items() & found.get(k, links).items())
        return dict(sorted(found.items()))

    def _outweighed(self, sizes: dict[int, int], region: Pairing, bits: int) -> set[int]:
        """Return the axes that the region mixes, if its terms have at least as many elements as they do."""
        mixed = sizes.keys() - {link.axis for link in region}
        linked = {link.term_axis for link in region}
        counts = (math.prod(n for a, n in enumerate(t.shape) if a not in linked) for t in members(bits, self.terms))
        needed = math.prod(sizes[a] for a in mixed)
        return mixed if any(count >= needed for count in itertools.accumulate(counts)) else set()

    def cost_to_go(self, reach: DownstreamTerms, shape: Shape) -> Expr | None:
        """Return Q̂, which broadcasts against the node's stacked log-probability. None if it influences no cost."""
        total = None
        for region, bits in reach.items():
            groups = [bits]  # of terms that have the same sizes along the links
            for link in region:
                groups = [group & x for group in groups for x in self._by_size[link.term_axis].values() if group & x]
            for group in groups:
                part = self._sum(tuple(sorted((link.axis, link.term_axis) for link in region)), len(shape), group)
                for link in sorted(region):
                    part = _along(part, link, shape[link.axis])
                total = part if total is None else total + part
        return total

    @cached_property
    def _by_size(self) -> dict[int, dict[int, int]]:
        """The terms, as bits, by axis and their size there."""
        found: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for k, term in enumerate(self.terms):
            for axis, size in enumerate(term.shape):
                found[axis][size] |= 1 << k
        return found

    def _sum(self, pairs: tuple[tuple[int, int], ...], ndim: int, bits: int) -> Expr:
        """Return the sum of some terms, each reduced to the paired axes.

        Sums are built from aligned blocks of terms, the last first, and shared. So a chain of n nodes, each
        of which influences all later costs, takes n additions rather than n².
        """
        blocks = []
        while bits and (pairs, ndim, bits) not in self._sums:
            start = (bits & -bits).bit_length() - 1
            run = bits >> start
            length = 1 << (((run + 1) & ~run).bit_length() - 1).bit_length() - 1
            length = min(length, start & -start) if start else length
            blocks.append((bits, start, length))
            bits ^= ((1 << length) - 1) << start
        total = self._sums[pairs, ndim, bits] if bits else None
        for bits, start, length in reversed(blocks):
            block = self._block(pairs, ndim, start, length)
            total = self._sums[pairs, ndim, bits] = block if total is None else block + total
        assert total is not None
        return total

    def _block(self, pairs: tuple[tuple[int, int], ...], ndim: int, start: int, length: int) -> Expr:
        key = (pairs, ndim, start, length)
        if key not in self._sums:
            half = length // 2
            if half:
                self._sums[key] = self._block(pairs, ndim, start, half) + self._block(pairs, ndim, start + half, half)
            else:
                self._sums[key] = aligned(self.terms[start], dict(pairs), ndim)
        return self._sums[key]


def _along(x: Expr, link: Link, size: int) -> Expr:
    """Return, for each of `size` indices on the link's axis, the sum of the entries that it reaches."""
    axis, length = link.axis, x.shape[link.axis]

    def zeros(count: int) -> list[Expr]:
        return [full(with_size(x.shape, axis - x.ndim, count), 0, x.dtype)] if count > 0 else []

    start = max(link.shift, 0)
    padded = concatenate([*zeros(-link.shift), x, *zeros(size + link.shift - length)], axis)
    summed = cumsum(padded, axis, reverse=True, exclusive=True) if link.later else padded
    return take_range(summed, axis, range(start, start + size))


def aligned(term: Expr, term_axes: dict[int, int], ndim: int) -> Expr:
    """Return the term on a node's axes, summed over those of its own that have no partner."""
    kept = [term_axes[a] for a in sorted(term_axes)]
    others = [a for a in range(term.ndim) if a not in kept]
    shape: Shape = tuple(term.shape[term_axes[a]] if a in term_axes else 1 for a in range(ndim))
    return reshape(transpose(SUM.over(term, others), kept + others), shape)


def on_term_axes(x: Expr, term_axes: dict[int, int], ndim: int, lead: int) -> Expr:
    """Undo `aligned`: move an array from a node's axes, which follow `lead` others, to those of a term."""
    return aligned(x, {a: a for a in range(lead)} | {b + lead: a + lead for a, b in term_axes.items()}, ndim + lead)
