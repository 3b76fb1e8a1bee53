"""Pictures, read back from the files that they write."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import networkx
import numpy as np
import pygraphviz
import pytest

import scg
from examples import cartpole
from scg.display import graphviz, pictures
from scg.display.dot import COLOURS
from tests import manual_pictures
from tests.fuzz.graphs import Declaring
from tests.fuzz.verdicts import fuzz

ROOT = Path(__file__).parents[2]
# Each name, and how it is shown.
AWKWARD = {
    name: name
    for name in [
        *('a"b', "it's", "end\\", r"\N\G\l", "<b>x</b>", "&amp;", "&#65;", "$x$", "50%", "a_b^c~", "{0}", "}{", "#"),
        *("a -> b;", "--]]>", "node", "(1)", "👩\u200d🔬", "שלום", "变量", r"\input{x}"),
    ]
} | {"a\nb": r"a\nb", "a\0b": r"a\x00b", "\x1b[31m": r"\x1b[31m", "\ud800": r"\ud800", "\u202eab": r"\u202eab"}


def named(name):
    """A scored node of this name, with a parameter and a cost named after it."""
    g = scg.Graph()
    g.cost(f"{name}c", g.stochastic(name, scg.Normal(g.param(f"{name}t", 0.0), 1.0), estimator="score") > 0)
    return g


def two_costs(**options):
    g = scg.Graph()
    theta = g.param("theta", 0.3)
    x1 = g.stochastic("x1", scg.Normal(theta + g.input("x0", 0.0), 1.0), estimator="score")
    x2 = g.stochastic("x2", scg.Normal(g.deterministic("mean", theta * x1), 1.0), **options)
    g.cost("f1", x1**2)
    g.cost("f2", x2**2)
    return g


def chain(length, name):
    g, z = scg.Graph(), 0.0
    theta = g.param("theta", 0.3)
    for k in range(length):
        z = g.stochastic(name("z", k), scg.Normal(theta + z / 2, 1.0), estimator="score")
        g.cost(name("c", k), z > 0)
    return g


def words(label):
    return list(ElementTree.fromstring(f"<label>{label}</label>").itertext())


class Drawn:
    """A picture as Graphviz reads it. A mark goes by the first line of its label."""

    def __init__(self, subject, **options):
        self.graph = pygraphviz.AGraph(string=subject.draw(**options).source)
        self.text = {node: words(node.attr["label"]) for node in self.graph}
        self.marks = {text[0]: node for node, text in self.text.items()}
        self.caption = " ".join(words(self.graph.graph_attr.get("label") or ""))

    def arrows(self, **style):
        edges = (edge for edge in self.graph.edges() if all(edge.attr[key] == style[key] for key in style))
        return {(self.text[tail][0], self.text[head][0]) for tail, head in edges}

    def notes(self, title):
        return self.text[self.marks[title]][1:]

    def having(self, **style):
        return {title for title, node in self.marks.items() if all(node.attr[key] == style[key] for key in style)}

    def boxes(self):
        found, pending = [], self.graph.subgraphs()
        for box in pending:
            pending += box.subgraphs()
            found.append((box.graph_attr["label"], {self.text[node][0] for node in box}))
        return found


def test_each_kind_has_its_mark():
    drawn = Drawn(two_costs())
    shapes = {title: node.attr["shape"] for title, node in drawn.marks.items()}
    assert (shapes["mean"], shapes["+"], shapes["x1"], shapes["x2"]) == ("square", "square", "circle", "circle")
    assert len({shapes[name] for name in ("theta", "x0", "mean", "x1", "f1")}) == 5
    assert drawn.arrows() == {
        *(("theta", "+"), ("x0", "+"), ("+", "x1"), ("x1", "f1")),
        *(("theta", "mean"), ("x1", "mean"), ("mean", "x2"), ("x2", "f2")),
    }


def test_the_surrogate_shows_what_is_differentiated():
    drawn, term = Drawn(scg.surrogate(two_costs())), "log p(x1 | theta, x0)·(Q̂ − b)"
    assert drawn.having(shape="circle") == {"x1", "ε"} and "x2" in drawn.having(shape="square")
    assert (drawn.notes(term), drawn.notes("b[x1]")) == (["score"], ["leave-one-out"])
    assert drawn.arrows(color=COLOURS["gradient"]) == {
        *(("theta", "+"), ("+", term), (term, "L")),
        *(("theta", "mean"), ("mean", "x2"), ("x2", "f2"), ("f2", "L")),
    }
    assert drawn.arrows(color=COLOURS["constant"]) >= {
        *(("f1", "Q̂[x1]"), ("f2", "Q̂[x1]"), ("Q̂[x1]", term), ("b[x1]", term), ("x1", term), ("ε", "x2"), ("f1", "L"))
    }


def test_the_surrogate_follows_its_selection():
    drawn = Drawn(scg.surrogate(two_costs(estimator="score", baseline=None), costs=["f2"]))
    assert "not selected" in drawn.notes("f1") and not any(tail == "f1" for tail, _ in drawn.arrows())
    assert "log p(x2 | theta, x1)·Q̂" in drawn.marks and "b[x2]" not in drawn.marks
    assert not Drawn(scg.surrogate(two_costs(), wrt=[])).arrows(color=COLOURS["gradient"])


@pytest.mark.parametrize("subject", [lambda g: g, scg.surrogate])
def test_highlight_shades_deps_and_downstream_costs(subject):
    drawn = Drawn(subject(two_costs()), highlight="x2")
    assert drawn.having(fillcolor=COLOURS["deps"]) == {"theta", "x1"}
    assert drawn.having(fillcolor=COLOURS["downstream"]) == {"f2"}
    assert "DEPS of x2" in drawn.caption
    with pytest.raises(scg.GraphError, match="no node named 'x3'"):
        subject(two_costs()).draw(highlight="x3")


def test_a_loop_is_a_box_with_a_carried_arrow():
    g = cartpole.build()
    drawn = Drawn(g)
    ((label, inside),) = drawn.boxes()
    assert label == "loop, up to 500 steps" and {"carry", "until", "push", "alive", "b[push]"} <= inside
    assert inside.isdisjoint({"start", "policy"})
    assert [head for _, head in drawn.arrows(style="dashed")] == ["carry"]
    assert {("start", "carry"), ("until", "alive"), ("critic_inner", "b[push]")} <= drawn.arrows()
    assert Drawn(g, highlight="push").having(fillcolor=COLOURS["deps"]) == scg.surrogate(g).deps("push") >= {"push"}
    drawn = Drawn(scg.surrogate(g))
    assert drawn.notes("Q̂[push]") == ["cost-to-go"] and drawn.notes("b[push]") == ["learned", "scale -500"]


def test_no_gradient_passes_until():
    g = scg.Graph()
    g.scan(
        lambda x, _: (2 * g.cost("c", x), None),
        g.param("t", 1.0),
        length=5,
        until=lambda x: scg.assume_continuous(x + 1 > 9),
    )
    assert Drawn(scg.surrogate(g)).arrows(color=COLOURS["gradient"]) == {
        *(("t", "carry"), ("carry", "c"), ("c", "L")),
        *(("c", "×"), ("carry", "×"), ("×", "carry")),
    }


@pytest.mark.parametrize(
    ("cost", "boxes"),
    [
        (lambda z, x: (z - x) ** 2, [("5 independent", {"x", "z", "c"}), ("3 independent", {"x", "z", "c"})]),
        (lambda z, x: (z - x).sum(1) ** 2, [("5 independent", {"x", "z", "c"})]),
        (lambda z, x: ((z - x).sum(0) ** 2).sum(), [("3 independent", {"x", "z"})]),
        (lambda z, x: np.cumsum(z - x, 0).sum(1) ** 2, []),
        (lambda z, x: (z - x).sum() ** 2, []),
    ],
)
def test_plates_are_the_independent_axes(cost, boxes):
    g = scg.Graph()
    z = g.stochastic("z", scg.Normal(g.param("t", 0.0), 1.0), shape=(5, 3))
    g.cost("c", cost(z, g.input("x", np.zeros((5, 3)))))
    assert Drawn(g).boxes() == boxes


def test_sums_biases_and_black_boxes_are_marked():
    g = scg.Graph()
    t = g.param("t", 0.3)
    g.cost("exact", g.stochastic("z", scg.Bernoulli(logits=t), estimator="enumerate") * 2)
    g.cost("relaxed", g.stochastic("y", scg.Bernoulli(logits=t), estimator=scg.GumbelSoftmax(0.5)) ** 2)
    g.cost("simulated", scg.blackbox(np.sin, g.stochastic("x", scg.Normal(t, 1.0))))
    drawn = Drawn(scg.surrogate(g))
    assert {("t", "p(z | t)"), ("p(z | t)", "Σ p·cost"), ("exact", "Σ p·cost"), ("Σ p·cost", "L")} <= drawn.arrows()
    assert ("exact", "L") not in drawn.arrows() and drawn.notes("sin") == ["black box"]
    assert drawn.having(color=COLOURS["warning"]) == {"y", "L"} and "biased" in drawn.notes("y")


def test_a_refused_surrogate_says_so():
    g = scg.Graph()
    g.cost("c", g.stochastic("x", scg.Normal(g.param("t", 0.5), 1.0), estimator="pathwise") > 0)
    drawn = Drawn(scg.surrogate(g))
    assert drawn.notes("L") == ["refused"] and "would be biased" in drawn.caption
    assert not drawn.arrows(color=COLOURS["gradient"])


def test_random_graphs_keep_their_paths():
    compared = []

    def check(program):
        g = Declaring(program, program.samples).graph
        drawn, declared = Drawn(g), g.to_networkx()
        assert "L" in Drawn(scg.surrogate(g, program.samples)).marks
        if "summary" not in drawn.caption:
            arrows = networkx.DiGraph([edge for edge in drawn.graph.edges() if edge.attr["style"] != "dotted"])
            shown = set(declared).intersection(arrows)
            for name in shown:
                assert networkx.descendants(arrows, name) & shown == networkx.descendants(declared, name) & shown
            compared.append(program)

    fuzz(check, 40, seed=0)
    assert len(compared) >= 30


def test_a_long_chain_is_summarised_around_the_highlight():
    g = chain(1000, lambda prefix, k: f"{prefix}{k}")
    assert Drawn(g).arrows() == {("theta", "z0 … z999"), ("z0 … z999", "z0 … z999"), ("z0 … z999", "c0 … c999")}
    drawn = Drawn(g, highlight="z500")
    assert drawn.having(fillcolor=COLOURS["deps"]) == {"theta", "z499"} and "z500" in drawn.marks
    assert drawn.having(fillcolor=COLOURS["downstream"]) == {"c500 … c999"}
    assert drawn.notes("c500 … c999") == ["500 costs"] and "2,001 named nodes" in drawn.caption


def test_a_summary_needs_no_pattern_and_keeps_estimators_apart():
    rng, g = np.random.default_rng(0), scg.Graph()
    values = [g.param("t", 0.1)]
    for k in range(600):
        name, (a, b) = "".join(rng.choice(list("abcdefgh"), 6)) + str(k), rng.integers(len(values), size=2)
        mean = np.tanh(values[a] + values[b])
        values.append(g.stochastic(name, scg.Normal(mean, 1.0), estimator="pathwise" if k % 3 else "score"))
    g.cost("c", sum(values) ** 2)
    assert len(Drawn(g).text) <= 60
    notes = [text[-3:] for text in Drawn(scg.surrogate(g)).text.values()]
    assert len(notes) <= 60 and ["400 nodes", "Normal", "pathwise"] in notes


@pytest.mark.parametrize("subject", [lambda g: g, scg.surrogate])
def test_files(subject, tmp_path):
    starts = {"a.svg": b"<?xml", "b.PNG": b"\x89PNG", "c.Pdf": b"%PDF", "d.dot": b"digraph"}
    for k, (name, start) in enumerate(starts.items()):
        subject(two_costs()).draw(tmp_path / name if k % 2 else str(tmp_path / name))
        assert (tmp_path / name).read_bytes().startswith(start)
    assert sorted(os.listdir(tmp_path)) == list(starts)


@pytest.mark.parametrize("subject", [lambda g: g, scg.surrogate])
def test_an_empty_graph(subject, tmp_path):
    subject(scg.Graph()).draw(tmp_path / "empty.png")
    assert (tmp_path / "empty.png").stat().st_size


def test_bad_paths(tmp_path):
    (tmp_path / "folder.svg").mkdir()
    for name, cause in [
        ("a.jpg", "must end in"),
        ("a", "must end in"),
        ("no/a.svg", "no folder"),
        ("folder.svg", "dir"),
    ]:
        with pytest.raises(scg.GraphError, match=cause):
            two_costs().draw(tmp_path / name)
    with pytest.raises(scg.GraphError, match="must end in"):
        two_costs().draw(3)
    assert os.listdir(tmp_path) == ["folder.svg"]


def test_a_failed_draw_keeps_the_old_file(tmp_path, monkeypatch):
    def run_out_of_space(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "a.svg").write_text("old")
    monkeypatch.setattr(os, "fsync", run_out_of_space)
    with pytest.raises(scg.GraphError, match="No space left"):
        two_costs().draw(path)
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["a.svg"]


def test_a_layout_that_loses_an_arrow_is_replaced(tmp_path, monkeypatch):
    def losing(source, form, options=""):
        return render(source if options.strip() else source.replace('"x2" -> "f2"', '"f2"'), form, options)

    render = graphviz.render
    monkeypatch.setattr(graphviz, "render", losing)
    monkeypatch.setattr(pictures, "render", losing)
    two_costs().draw(tmp_path / "a.svg")
    assert (tmp_path / "a.svg").read_text().count('class="edge"') == 8


def test_without_the_extra_drawing_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    for subject in (two_costs(), scg.surrogate(two_costs())):
        with pytest.raises(ImportError, match=r'pip install ".\[viz\]"'):
            subject.draw()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have fonts")
def test_a_machine_without_fonts(tmp_path):
    (tmp_path / "fonts.conf").write_text(f"<fontconfig><cachedir>{tmp_path}</cachedir><unknown/></fontconfig>")
    code = "import scg, sys; g = scg.Graph(); g.param('Q̂θΣε', 0.0); g.draw(sys.argv[1])"
    environment = os.environ | {"FONTCONFIG_FILE": str(tmp_path / "fonts.conf")}
    run = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "a.pdf"], env=environment, cwd=ROOT, capture_output=True
    )
    assert (run.returncode, run.stderr) == (0, b"")
    assert b"DejaVuSans" in (tmp_path / "a.pdf").read_bytes()


@pytest.mark.parametrize("name", AWKWARD, ids=ascii)
def test_a_name_stays_text(name, capfd):
    svg = ElementTree.fromstring(scg.surrogate(named(name)).draw(highlight=name)._repr_mimebundle_()["image/svg+xml"])
    texts, shown = {e.text for e in svg.findall(".//{*}text")}, AWKWARD[name]
    assert {shown, f"{shown}t", f"Q̂[{shown}]", f"DEPS of {shown}"} <= texts
    assert shown in {e.get("{http://www.w3.org/1999/xlink}title") for e in svg.iter()}
    assert capfd.readouterr().err == ""


def test_a_very_long_name_keeps_its_ends():
    drawn = Drawn(scg.surrogate(named("start" + "-" * 100_000 + "end")))
    labels = ["".join(text) for text in drawn.text.values()]
    assert max(map(len, labels)) < 100 and sum("start" in label and "end" in label for label in labels) == 6


def test_any_name_runs_natively():
    g, names = scg.Graph(), [*AWKWARD, "x" * 100_000]
    for name in names:
        g.cost(f"{name}c", g.stochastic(name, scg.Normal(g.param(f"{name}t", 0.0), 1.0)) * len(name))
    gradient = scg.surrogate(g, backend="native").grad(seed=0)
    assert gradient == pytest.approx({f"{name}t": len(name) for name in names})


def test_the_manuals_pictures_are_current(tmp_path):
    """By their text, since fonts move things. `python -m tests.manual_pictures` draws them again."""

    def texts(folder):
        return {
            p.name: sorted(e.text for e in ElementTree.parse(p).findall(".//{*}text")) for p in folder.glob("*.svg")
        }

    manual_pictures.draw_all(tmp_path)
    assert texts(tmp_path) == texts(manual_pictures.FOLDER)
