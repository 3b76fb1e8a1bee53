"""What a picture holds, before it has a layout or a style."""

import graphlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from scg.graph.declarations import Node


class Cluster(NamedTuple):
    """A loop, or a plate."""

    label: str
    is_loop: bool
    identity: Hashable = None


@dataclass(eq=False)
class Mark:
    kind: str  # a node's, or one of the others in `dot.SHAPES`
    lines: list[str]  # its title
    notes: list[str] = field(default_factory=list)  # in small print
    clusters: tuple[Cluster, ...] = ()  # outermost first
    nodes: list[Node] = field(default_factory=list)  # the named nodes that it stands for
    role: Hashable = None  # a summary merges only marks with the same
    chosen: bool = False  # by `highlight=`
    shade: str = ""  # "deps" or "downstream", of the chosen node
    varies: bool = False  # differentiably, with the parameters
    warns: bool = False  # of a bias or a refusal


class Arrow(NamedTuple):
    tail: Mark
    head: Mark
    carried: bool = False  # to the next step of a loop


@dataclass
class Diagram:
    marks: list[Mark]
    arrows: list[Arrow]
    captions: list[tuple[str, str]] = field(default_factory=list)  # each a key of `dot.COLOURS`, and its text
    gradient: set[Arrow] | None = None  # the arrows that it flows back along, in a surrogate's picture

    def tails(self) -> dict[Mark, list[Mark]]:
        """What points to each mark within one step."""
        found: dict[Mark, list[Mark]] = {mark: [] for mark in self.marks}
        for tail, head, carried in self.arrows:
            found[head] += [] if carried else [tail]
        return found

    def heads(self) -> dict[Mark, list[Mark]]:
        found: dict[Mark, list[Mark]] = {mark: [] for mark in self.marks}
        for tail, head, _ in self.arrows:
            found[tail].append(head)
        return found

    def depths(self) -> dict[Mark, int]:
        """The longest path to each mark, with tails before heads. Not for a summary, which may have cycles."""
        tails = self.tails()
        depths: dict[Mark, int] = {}
        for mark in graphlib.TopologicalSorter(tails).static_order():
            depths[mark] = 1 + max((depths[tail] for tail in tails[mark]), default=-1)
        return depths
