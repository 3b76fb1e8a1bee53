"""Lays out and renders DOT, with the Graphviz in pygraphviz's wheel."""

import ctypes
import functools
import os
from pathlib import Path

from scg._utils import locks
from scg._utils.extras import require

_LAYOUTS = ("", "-Gnewrank=false", "-Grankdir=TB", "-Grankdir=LR")


def render(source: str, form: str, options: str = "") -> bytes:
    """Return the picture in the file format `form`, such as "svg". `options` are command-line flags of `dot`."""
    pygraphviz = require("pygraphviz", "viz")
    _add_font(pygraphviz._graphviz.__file__, require("matplotlib", "viz").get_data_path())
    return pygraphviz.AGraph(string=source).draw(format=form, prog="dot", args=options)


def complete_layout(source: str, arrows: int) -> str:
    """Return the options under which the most arrows show. Among nested clusters, Graphviz may drop some."""
    routed = {}
    for options in _LAYOUTS:
        routed[options] = render(source, "svg", options).count(b'class="edge"')
        if routed[options] == arrows:
            break
    return max(routed, key=routed.__getitem__)


@functools.cache
def _add_font(library: str, data: str) -> None:
    """Give Graphviz matplotlib's DejaVu Sans, since it brings no font and a Linux server may have none.

    Where Graphviz is built without fontconfig, it takes the desktop's fonts.
    """
    add = getattr(ctypes.CDLL(library), "FcConfigAppFontAddFile", None)
    if add is None:
        return
    # The wheel's fontconfig is old. As it starts, it complains on stderr of a newer system's settings.
    with locks.STDERR, open(os.dup(2), "wb") as stderr, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            add(None, os.fsencode(Path(data, "fonts", "ttf", "DejaVuSans.ttf")))
        finally:
            os.dup2(stderr.fileno(), 2)
