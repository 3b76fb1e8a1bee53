"""Merges marks that are alike, until a picture is small enough to read."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Iterator

from scg.display.diagram import Arrow, Cluster, Diagram, Mark
from scg.display.text import shortened

_MOST_MARKS, _MOST_ARROWS = 60, 100
_FEWEST_STACKED, _MOST_STACKED = 3, 6  # names of parameters or inputs in one mark
_LEAVES = ("param", "input")


def readable(diagram: Diagram, finish: Callable[[Diagram], Diagram] = lambda diagram: diagram) -> Diagram:
    """Return `finish` of the most detailed version that is then small enough, or else of the coarsest."""
    for version in _versions(diagram):
        if _is_small(version) and _is_small(finished := finish(version)):
            return finished
    return finish(version)


def _is_small(diagram: Diagram) -> bool:
    return len(diagram.marks) <= _MOST_MARKS and len(diagram.arrows) <= _MOST_ARROWS


def _versions(diagram: Diagram) -> Iterator[Diagram]:
    """Yield ever coarser versions of a diagram."""
    heads, depths = diagram.heads(), diagram.depths()

    def use(mark: Mark) -> Hashable:
        """Group the parameters and inputs that point to the same marks."""
        return (frozenset(heads[mark]), mark.clusters) if mark.kind in _LEAVES else mark

    def family(mark: Mark) -> Hashable:
        """Group names that differ only in their numbers."""
        return re.sub(r"\d+", "0", mark.lines[0]), _labels(mark)

    def distribution(mark: Mark) -> Hashable:
        return mark.notes[0] if mark.kind in ("stochastic", "rewritten") else None

    def layer(mark: Mark) -> Hashable:
        """Group marks of one depth and distribution, in alike clusters."""
        return depths[mark], distribution(mark), _labels(mark)

    yield _redrawn(diagram, _merged(diagram.marks, use, _FEWEST_STACKED), depths)
    named = sum(len(mark.nodes) for mark in diagram.marks)
    caption = ("text", f"A summary of {named:,} named nodes. A mark with a count stands for that many.")
    diagram = dataclasses.replace(diagram, captions=[*diagram.captions, caption])
    kept = [mark for mark in diagram.marks if mark.kind != "work"]
    for key in (family, layer, distribution):
        new = _merged(kept, key)
        if len(set(new.values())) <= _MOST_MARKS:
            yield _redrawn(diagram, new, depths)
    yield _redrawn(diagram, _merged(kept, lambda mark: None), depths)


def _labels(mark: Mark) -> tuple[Cluster, ...]:
    """Return a mark's clusters without their identities, so that alike loops and plates compare equal."""
    return tuple(cluster._replace(identity=None) for cluster in mark.clusters)


def _merged(marks: list[Mark], key: Callable[[Mark], Hashable], fewest: int = 2) -> dict[Mark, Mark]:
    """Map each mark to the one that replaces it. At least `fewest` alike marks with one key become one."""
    groups: dict[Hashable, list[Mark]] = {}
    for mark in marks:
        groups.setdefault((mark.kind, mark.role, mark.chosen, mark.shade, key(mark)), []).append(mark)
    new = {mark: mark for mark in marks}
    for group in groups.values():
        new |= dict.fromkeys(group, _merged_mark(group)) if len(group) >= fewest else {}
    return new


def _redrawn(diagram: Diagram, new: dict[Mark, Mark], in_order: Iterable[Mark]) -> Diagram:
    """Return the diagram with its marks replaced by `new`. Arrows pass through those that it leaves out."""
    tails, sources = diagram.tails(), {mark: {merged: None} for mark, merged in new.items()}
    for mark in in_order:
        if mark not in new:
            sources[mark] = {source: None for tail in tails[mark] for source in sources[tail]}
    arrows = (Arrow(s, new[a.head], a.carried) for a in diagram.arrows if a.head in new for s in sources[a.tail])
    return Diagram(list(dict.fromkeys(new.values())), list(dict.fromkeys(arrows)), diagram.captions)


def _merged_mark(group: list[Mark]) -> Mark:
    """Return one mark for a group, which says only what holds for all of its members."""
    first, last = group[0], group[-1]
    shared = [note for note in first.notes if all(note in mark.notes for mark in group)]
    if first.kind in _LEAVES and len(group) <= _MOST_STACKED:
        lines, notes = [mark.lines[0] for mark in group], [f"{first.kind}s"]
    else:
        lines = [" … ".join(dict.fromkeys(shortened(mark.lines[0], 12) for mark in (first, last)))]
        plural = f"{first.kind}s" if first.kind in (*_LEAVES, "cost") else "nodes"
        notes = [f"{len(group):,} {plural}", *(note for note in shared if not note.startswith(first.kind))]
    clusters = {mark.clusters for mark in group}
    clusters = clusters if len(clusters) == 1 else set(map(_labels, group))
    return dataclasses.replace(
        first,
        lines=lines,
        notes=notes,
        clusters=clusters.pop() if len(clusters) == 1 else (),
        nodes=[node for mark in group for node in mark.nodes],
        varies=any(mark.varies for mark in group),
    )
