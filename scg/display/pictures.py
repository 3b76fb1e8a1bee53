"""Draws a graph or its surrogate, and saves the picture."""

import base64
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from scg._utils.files import FilePath, replacing
from scg.display.description import Description
from scg.display.diagram import Diagram
from scg.display.dot import dot_source
from scg.display.graphviz import complete_layout, render
from scg.display.loss_diagram import loss_diagram
from scg.display.outline import Outline
from scg.display.summary import readable
from scg.errors import GraphError
from scg.graph.declarations import Cost, Declarations, Node, Stochastic
from scg.graph.frozen import FrozenGraph, freeze
from scg.runtime.signature import Signature
from scg.runtime.tuning.schedule import Tuned

_SUFFIXES = (".svg", ".png", ".pdf", ".dot")
_PNG = "-Gdpi=144"
_IN_A_CELL = "-Gsize=9.5,100"  # inches at most, as JupyterLab does not shrink an SVG to fit


class Picture:
    """What `Graph.draw` and `Surrogate.draw` return. A notebook shows it, and `save` writes it to a file.

    Attributes:
        source: The picture's text in Graphviz's DOT language.
    """

    def __init__(self, diagram: Diagram) -> None:
        self.source = dot_source(diagram)
        self._layout = complete_layout(self.source, len(diagram.arrows))

    def save(self, path: FilePath) -> None:
        """Write the picture to a file. An old file is replaced only once the new one is complete.

        Args:
            path: A file in a folder that exists. Its suffix chooses the format: .svg, .png, .pdf or .dot.
        """
        suffix = Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else None
        if suffix not in _SUFFIXES:
            raise GraphError(f"A picture's path must end in one of {', '.join(_SUFFIXES)}: got {path!r}.")
        target = Path(path).expanduser().resolve()
        if not target.parent.is_dir():
            raise GraphError(f"Cannot save {str(path)!r}: there is no folder {str(target.parent)!r}. Make it first.")
        content = self.source.encode() if suffix == ".dot" else self._rendered(suffix[1:], _PNG * (suffix == ".png"))
        try:
            with replacing(target) as file:
                file.write(content)
        except OSError as error:
            raise GraphError(f"Cannot save {str(path)!r}: {error.strerror}.") from error

    def _rendered(self, form: str, options: str) -> bytes:
        return render(self.source, form, f"{self._layout} {options}")

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """Return both an SVG and a PNG, since a notebook that is not trusted hides the SVG."""
        svg, png = self._rendered("svg", _IN_A_CELL).decode(), self._rendered("png", _IN_A_CELL)
        return {"image/svg+xml": svg[svg.index("<svg") :], "image/png": base64.b64encode(png).decode()}

    def __repr__(self) -> str:
        return "<scg picture: a notebook shows it, and `.save(path)` writes it>"


def graph_picture(declared: Declarations, path: FilePath | None = None, highlight: str | None = None) -> Picture:
    """Carry out `Graph.draw`."""
    graph = freeze(declared)
    return _picture(readable(_outline(graph, graph.costs, graph.stochastic, highlight).diagram), path)


def surrogate_picture(tuned: Tuned, path: FilePath | None, highlight: str | None) -> Picture:
    """Carry out `Surrogate.draw`."""
    description = Description(tuned)
    with_baseline = (node for node, treatment in description.treatments.items() if treatment.baseline)
    outline = _outline(description.graph, description.costs, with_baseline, highlight)
    return _picture(loss_diagram(description, outline), path)


def _outline(
    graph: FrozenGraph, costs: Sequence[Cost], with_baseline: Iterable[Stochastic], highlight: str | None
) -> Outline:
    outline = Outline(graph, costs, with_baseline)
    if highlight is not None:
        outline.highlight(Signature(graph).node(highlight, Node), costs)
    return outline


def _picture(diagram: Diagram, path: FilePath | None) -> Picture:
    picture = Picture(diagram)
    if path is not None:
        picture.save(path)
    return picture
