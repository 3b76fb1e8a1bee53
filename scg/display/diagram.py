"""Defines what a picture holds, before it has a layout or a style."""

import graphlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from scg.graph.declarations import Node


class Cluster(NamedTuple):
    """A frame around some marks: a loop, or a plate. `identity` tells apart two with the same label."""

    label: str
    is_loop: bool
    identity: Hashable = None


@dataclass(eq=False)
class Mark:
    """One shape in a picture. It stands for named nodes, for unnamed work, or for a part of the surrogate loss."""

    kind: str  # a node's, or one of the others in `dot.SHAPES`
    lines: list[str]  # its title
    notes: list[str] = field(default_factory=list)  # in small print
    clusters: tuple[Cluster, ...] = ()  # outermost first
    nodes: list[Node] = field(default_factory=list)  # the named nodes that it stands for
    role: Hashable = None  # a summary merges only marks with the same role
    chosen: bool = False  # by `highlight=`
    shade: str = ""  # "deps" or "downstream", of the chosen node
    varies: bool = False  # whether it depends differentiably on the parameters
    warns: bool = False  # of a bias or a refusal


class Arrow(NamedTuple):
    """An arrow from a mark to one that uses its value."""

    tail: Mark
    head: Mark
    carried: bool = False  # to the next step of a loop


@dataclass
class Diagram:
    """The marks, arrows and captions of one picture."""

    marks: list[Mark]
    arrows: list[Arrow]
    captions: list[tuple[str, str]] = field(default_factory=list)  # each a key of `dot.COLOURS`, and its text
    gradient: set[Arrow] | None = None  # the arrows that it flows back along, in a surrogate's picture

    def tails(self) -> dict[Mark, list[Mark]]:
        """Return the marks that point to each mark, leaving out arrows to a loop's next step."""
        found: dict[Mark, list[Mark]] = {mark: [] for mark in self.marks}
        for tail, head, carried in self.arrows:
            found[head] += [] if carried else [tail]
        return found

    def heads(self) -> dict[Mark, list[Mark]]:
        """Return the marks that each mark points to."""
        found: dict[Mark, list[Mark]] = {mark: [] for mark in self.marks}
        for tail, head, _ in self.arrows:
            found[tail].append(head)
        return found

    def depths(self) -> dict[Mark, int]:
        """Return the length of the longest path to each mark, in topological order.

        It is not for a summary, which may have cycles.
        """
        tails = self.tails()
        depths: dict[Mark, int] = {}
        for mark in graphlib.TopologicalSorter(tails).static_order():
            depths[mark] = 1 + max((depths[tail] for tail in tails[mark]), default=-1)
        return depths
