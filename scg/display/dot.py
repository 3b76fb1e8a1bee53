"""Writes a diagram in Graphviz's DOT language. All of a picture's style is here."""

import html
import re
import textwrap
from collections.abc import Iterator

from scg.display.diagram import Arrow, Diagram, Mark
from scg.display.text import first_few, shortened, visible

COLOURS = {
    "text": "#1f2933",
    "note": "#52606d",
    "constant": "#9aa5b1",
    "gradient": "#1261c4",
    "warning": "#c81e1e",
    "deps": "#ffd666",
    "downstream": "#8fdcae",
}
_SQUARE = {"shape": "square", "fillcolor": "#ffffff"}
_ADDED = {"shape": "box", "fillcolor": "#f1ebfb", "margin": "0.14,0.05"}
SHAPES = {
    "param": {"shape": "box", "style": "filled,rounded", "fillcolor": "#d9eafd", "margin": "0.12,0.05"},
    "input": {"shape": "note", "fillcolor": "#eceff2", "margin": "0.12,0.05"},
    "deterministic": _SQUARE,
    "stochastic": {"shape": "circle", "fillcolor": "#fff3d6", "margin": "0"},
    "rewritten": _SQUARE | {"fillcolor": "#fff3d6"},  # a draw that is pathwise, or marginalised
    "cost": {"shape": "octagon", "fillcolor": "#fde0dc", "margin": "0.02"},
    "work": _SQUARE | {"width": "0.35", "height": "0.35", "color": COLOURS["note"]},
    "control": _SQUARE,
    "black box": _SQUARE | {"shape": "box3d", "fillcolor": "#d5dae0", "margin": "0.12,0.08"},
    "baseline": _ADDED,
    "noise": {"shape": "circle", "fillcolor": "#fff3d6", "width": "0.35", "height": "0.35", "margin": "0"},
    "factor": _ADDED,  # Q̂ or b, in a term
    "term": _ADDED,
    "loss": _SQUARE | {"peripheries": "2", "fillcolor": "#f1ebfb"},
}
_FONT = {"fontname": "DejaVu Sans,Verdana,sans-serif", "fontcolor": COLOURS["text"]}
_SHORT_LINE, _LINE, _CAPTION_LINE, _LONGEST_TOOLTIP = 14, 24, 76, 200  # characters
_MOST_ACROSS = 30  # marks; more are laid out downwards


def dot_source(diagram: Diagram) -> str:
    """Return the diagram as the text of a DOT file."""
    ids = {mark: _identifier(mark, k) for k, mark in enumerate(diagram.marks)}
    # A background of its own keeps the picture legible on a dark page.
    page = {"bgcolor": "white", "pad": "0.15", "nodesep": "0.25", "ranksep": "0.4", "newrank": "true"}
    page["rankdir"] = "LR" if len(ids) <= _MOST_ACROSS else "TB"
    marks = {"fontsize": "13", "style": "filled", "color": COLOURS["text"], "width": "0.5", "height": "0.5"}
    arrows = {"fontsize": "9", "color": COLOURS["note"], "arrowsize": "0.7"}
    lines = [
        f"graph {_attributes(_FONT | page | {'fontsize': '10', 'labeljust': 'l'}, _caption(diagram))}",
        f"node {_attributes(_FONT | marks | {'margin': '0.05'})}",
        f"edge {_attributes(_FONT | arrows)}",
        *_clustered(diagram, ids),
        *(f"{ids[a.tail]} -> {ids[a.head]} {_attributes(_arrow_style(diagram, a))}" for a in diagram.arrows),
    ]
    return "digraph scg {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _identifier(mark: Mark, number: int) -> str:
    """Return a mark's DOT id: its node's name if that is plain, and otherwise its number."""
    plain = len(mark.nodes) == 1 and re.fullmatch(r"\w{1,64}", mark.nodes[0].name, re.ASCII)
    return f'"{mark.nodes[0].name}"' if plain else f'"({number})"'


def _escaped(text: str) -> str:
    """Escape text for an HTML label, in which Graphviz still expands `\\N` and the like."""
    return html.escape(text.replace("\\", "\\\\"))


def _attributes(style: dict[str, str], label: str | None = None) -> str:
    """Return a DOT attribute list. The values of `style` must be escaped already, and `label` is HTML."""
    pairs = [f'{key}="{value}"' for key, value in style.items()]
    if label is not None:
        pairs.append(f"label=<{label}>" if label else 'label=""')
    return f"[{', '.join(pairs)}]"


def _clustered(diagram: Diagram, ids: dict[Mark, str]) -> Iterator[str]:
    """Yield the lines that declare each mark within its clusters. DOT merges subgraphs of one name."""
    numbers: dict[object, int] = {}
    is_shaded = any(mark.chosen for mark in diagram.marks)
    for mark in diagram.marks:
        for depth, cluster in enumerate(mark.clusters):
            is_new = mark.clusters[: depth + 1] not in numbers
            yield f"subgraph cluster_{numbers.setdefault(mark.clusters[: depth + 1], len(numbers))} {{"
            if is_new:
                style = {"style": "rounded,filled", "fillcolor": "#f5f7fa"} if cluster.is_loop else {"style": "solid"}
                place = {"labelloc": "t", "labeljust": "l"} if cluster.is_loop else {"labelloc": "b", "labeljust": "r"}
                yield f"graph {_attributes(style | place | {'color': '#7b8794'}, _escaped(cluster.label))}"
        yield f"{ids[mark]} {_attributes(_mark_style(mark, is_shaded), _label(mark))}" + " }" * len(mark.clusters)


def _mark_style(mark: Mark, is_shaded: bool) -> dict[str, str]:
    style = dict(SHAPES[mark.kind])
    if is_shaded:
        style["fillcolor"] = COLOURS.get(mark.shade, "#ffffff")
    if mark.warns:
        style |= {"color": COLOURS["warning"], "penwidth": "2"}
    if mark.chosen:
        style |= {"penwidth": "3", "margin": "0.05"}
    if mark.nodes:
        names = ", ".join(first_few(shortened(visible(node.name), _LONGEST_TOOLTIP) for node in mark.nodes))
        style["tooltip"] = _escaped(names.replace("\\", "\\\\"))  # whose backslashes are read twice
    return style


def _label(mark: Mark) -> str:
    """Return the HTML of a mark's title and notes."""
    shape = SHAPES[mark.kind]["shape"]
    width = _SHORT_LINE if shape in ("square", "circle") else _LINE if mark.nodes else _CAPTION_LINE
    rows = [row for line in mark.lines for row in _wrapped(line, width)]
    colour = COLOURS["warning" if mark.warns else "note"]
    notes = (f'<font point-size="9" color="{colour}">{_escaped(shortened(note, 36))}</font>' for note in mark.notes)
    return "<br/>".join([*map(_escaped, rows), *notes])


def _wrapped(name: str, width: int) -> list[str]:
    """Break a name into a few lines, after a separator where there is one."""
    return re.findall(rf".{{1,{width}}}$|.{{{width // 3},{width - 1}}}[ _./-]|.{{{width}}}", shortened(name, 3 * width))


def _arrow_style(diagram: Diagram, arrow: Arrow) -> dict[str, str]:
    style = {"style": "dashed", "label": "next step", "constraint": "false"} if arrow.carried else {}
    if arrow.tail.kind == "baseline" and arrow.head.kind == "stochastic":
        style |= {"style": "dotted", "arrowhead": "none"}
    if diagram.gradient is None:
        return style
    pathwise = arrow in diagram.gradient
    return style | ({"color": COLOURS["gradient"], "penwidth": "1.8"} if pathwise else {"color": COLOURS["constant"]})


def _caption(diagram: Diagram) -> str:
    """Return the legend as an HTML table, or nothing if there are no captions."""
    rows = "".join(_caption_row(key, text) for key, text in diagram.captions)
    return rows and f'<table border="0" cellspacing="3" cellpadding="0">{rows}</table>'


def _caption_row(key: str, text: str) -> str:
    sample = {"text": "", "gradient": "⟶", "warning": "⚠"}.get(key, "■")
    lines = textwrap.wrap(shortened(text, 8 * _CAPTION_LINE), _CAPTION_LINE)
    body = "".join(f'{_escaped(line)}<br align="left"/>' for line in lines)
    sample = sample and f'<font color="{COLOURS[key]}">{sample}</font>'
    return f'<tr><td valign="top">{sample}</td><td align="left">{body}</td></tr>'
