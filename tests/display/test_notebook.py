"""What a notebook shows."""

import re
import sys
from xml.etree import ElementTree

import nbclient
import pytest
from nbformat.v4 import new_code_cell, new_notebook

import scg
from scg.display.formula import latex_text
from tests.display.test_draw import AWKWARD, ROOT, chain, named, two_costs


def page(s):
    return ElementTree.fromstring(f"<page>{s._repr_mimebundle_()['text/html']}</page>")


def formula(s):
    return "".join(text for math in page(s).iter("math") for text in math.itertext())


def table(s):
    headers, *rows = ([cell.text.strip() for cell in row] for row in page(s).iter("tr"))
    return [dict(zip(headers, row)) for row in rows]


def test_a_kernel_shows_each_object():
    start = "import scg; g = scg.Graph(); g.cost('c', g.stochastic('x', scg.Normal(g.param('t', 0), 1)) > 0); g"
    notebook = new_notebook(cells=[new_code_cell(code) for code in (start, "s = scg.surrogate(g); s", "s.draw()")])
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": ROOT}}).execute()
    assert [[set(output["data"]) - {"text/plain"} for output in cell.outputs] for cell in notebook.cells] == [
        [{"image/svg+xml", "image/png"}],
        [{"text/html", "text/latex"}],
        [{"image/svg+xml", "image/png"}],
    ]


def test_a_surrogate_shows_its_formula_and_table():
    s = scg.surrogate(two_costs())
    assert formula(s) == "L=logp(x1|theta,x0)(Q̂x1−bx1)+f1+f2"
    first, second = table(s)
    assert first == {
        "node": "x1 ~ Normal",
        "DEPS": "theta, x0",
        "Q̂": "f1 + f2",
        "estimator": "score (as asked)",
        "baseline": "leave-one-out",
        "analytic": "",
    }
    assert second["estimator"] == "pathwise (no jump follows it)"
    bundle = s._repr_mimebundle_()
    assert r"L = \log p(\text{x1} \mid \text{theta}, \text{x0})\,(\hat{Q}_{\text{x1}} - b_" in bundle["text/latex"]
    assert bundle["text/plain"] == str(s)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda g, t: g.stochastic("x", scg.Normal(t, 1.0), estimator="pathwise") > 0, "would be biased"),
        (lambda g, t: g.stochastic("x", scg.Binomial(10**9, logits=t), estimator="enumerate") ** 2, "'x'"),
    ],
)
def test_a_refused_surrogate_says_so_in_each_form(declare, cause):
    g = scg.Graph()
    g.cost("c", declare(g, g.param("t", 0.5)))
    s = scg.surrogate(g)
    assert all("refused" in form and cause in form.replace("&#x27;", "'") for form in s._repr_mimebundle_().values())
    assert "refused" in s.draw().source


def test_a_large_surrogate_shows_its_first_nodes():
    s = scg.surrogate(chain(100, lambda prefix, k: f"{prefix}{k}"))
    assert len(table(s)) == 30 and "More stochastic nodes: 70 score" in "".join(page(s).itertext())
    assert formula(s).count("logp") == 12 and "z99 ~ Normal" in str(s)


def test_without_the_extra_a_notebook_shows_text(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    ((form, text),) = two_costs()._repr_mimebundle_().items()
    assert form == "text/plain" and "stochastic x1 ~ Normal ← theta, x0" in text and 'pip install ".[viz]"' in text
    assert len(table(scg.surrogate(two_costs()))) == 2


@pytest.mark.parametrize("name", AWKWARD, ids=ascii)
def test_a_name_stays_text(name):
    g, shown = named(name), AWKWARD[name]
    s = scg.surrogate(g)
    assert [e.text for e in page(s).iter("mtext")] == [shown, f"{shown}t", shown, shown, f"{shown}c"]
    assert table(s)[0]["node"] == f"{shown} ~ Normal"
    assert f"\n{shown} ~ Normal\n" in str(s) and f"stochastic {shown} ~" in g._repr_mimebundle_()["text/plain"]
    assert rf"b_{{{latex_text(shown)}}}" in s._repr_mimebundle_()["text/latex"]
    harmless = r"\\text\{[^\\{}$%&#_^~]+\}|\\[#$%&_{}]|\{([<>|]|\\backslash|\\sim|\\hat\{\\ \})\}"
    assert re.fullmatch(f"({harmless})+", latex_text(shown))
