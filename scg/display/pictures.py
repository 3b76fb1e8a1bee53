"""The pictures of a graph and of its surrogate, and their files."""

import contextlib
import ctypes
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from scg.analysis.structure import Structure
from scg.compiler import Compiler
from scg.declarations import Cost, Declarations, Node, Stochastic
from scg.display.description import Description
from scg.display.diagram import Diagram
from scg.display.dot import dot_source
from scg.display.loss_diagram import loss_diagram
from scg.display.outline import Outline
from scg.display.summary import readable
from scg.errors import GraphError
from scg.extras import require
from scg.signature import Signature

File = str | os.PathLike[str]

_SUFFIXES = (".svg", ".png", ".pdf", ".dot")
_PNG_DPI = 144


class Picture:
    """Shows in a notebook. `source` is its text in Graphviz's DOT language."""

    def __init__(self, diagram: Diagram) -> None:
        self._graphviz, self.source = _graphviz(), dot_source(diagram)

    def save(self, path: File) -> None:
        """Replaces a file only once the new one is complete."""
        suffix = Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else None
        if suffix not in _SUFFIXES:
            raise GraphError(f"A picture's path must end in one of {', '.join(_SUFFIXES)}: got {path!r}.")
        content, target = self._rendered(suffix[1:]), Path(path).expanduser().resolve()
        if not target.parent.is_dir():
            raise GraphError(f"Cannot save {str(path)!r}: there is no folder {str(target.parent)!r}. Make it first.")
        try:
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                draft = Path(folder, "draft")
                draft.write_bytes(content)
                draft.replace(target)
        except OSError as error:
            raise GraphError(f"Cannot save {str(path)!r}: {error.strerror}.") from error

    def _rendered(self, form: str) -> bytes:
        if form == "dot":
            return self.source.encode()
        graph = self._graphviz.AGraph(string=self.source)
        return graph.draw(format=form, prog="dot", args=f"-Gdpi={_PNG_DPI}" if form == "png" else "")

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        svg = self._rendered("svg").decode()
        return {"image/svg+xml": svg[svg.index("<svg") :]}

    def __repr__(self) -> str:
        return "<scg picture: a notebook shows it, and `.save(path)` writes it>"


def graph_picture(declared: Declarations, path: File | None = None, highlight: str | None = None) -> Picture:
    structure = Structure(declared)
    return _picture(readable(_outline(structure, structure.costs, structure.stochastic, highlight).diagram), path)


def surrogate_picture(compiler: Compiler, path: File | None, highlight: str | None) -> Picture:
    description = Description(compiler)
    with_baseline = (node for node, how in description.treatments.items() if how.baseline)
    outline = _outline(description.structure, description.costs, with_baseline, highlight)
    return _picture(loss_diagram(description, outline), path)


def _outline(
    structure: Structure, costs: Sequence[Cost], with_baseline: Iterable[Stochastic], highlight: str | None
) -> Outline:
    outline = Outline(structure, costs, with_baseline)
    if highlight is not None:
        outline.highlight(Signature(structure).node(highlight, Node), costs)
    return outline


def _picture(diagram: Diagram, path: File | None) -> Picture:
    picture = Picture(diagram)
    if path is not None:
        picture.save(path)
    return picture


def _graphviz() -> ModuleType:
    pygraphviz = require("pygraphviz", "viz")
    _add_font(pygraphviz._graphviz.__file__, require("matplotlib", "viz").get_data_path())
    return pygraphviz


@functools.cache
def _add_font(library: str, data: str) -> None:
    """Graphviz brings no font, and a Linux server may have none. So it gets matplotlib's DejaVu Sans.

    Where Graphviz is built without fontconfig, it takes the desktop's fonts.
    """
    if add := getattr(ctypes.CDLL(library), "FcConfigAppFontAddFile", None):
        with _without_stderr():  # The wheel's fontconfig is old, and complains of a newer system's settings.
            add(None, os.fsencode(Path(data, "fonts", "ttf", "DejaVuSans.ttf")))


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    with open(os.dup(2), "wb") as original, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
