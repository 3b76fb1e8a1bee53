"""Imports run one way, and `import scg` loads nothing optional."""

import ast
import subprocess
import sys
from pathlib import Path

import networkx

import scg

ROOT = Path(scg.__file__).parent
LAYERS = """
    errors files locks limits arrays extras traced_loss ir baselines frontend sampling constraints distributions
    estimators declarations variables pickling analysis black_box stop_gradient scan signature graph passes
    backends spread compiler growth repeater jax_function display surrogate training trust
"""
ON_FIRST_USE = {("graph", "display"), ("surrogate", "trust")}  # the methods that hand over to a tool


def imports(statements):
    for x in statements:
        if isinstance(x, ast.ImportFrom) and x.module.partition(".")[0] == "scg":
            for name in (f"{x.module}.{alias.name}" for alias in x.names):
                yield name if ROOT.parent.joinpath(*name.split(".")).with_suffix(".py").exists() else x.module


def layer(module):
    return module.split(".")[1]


def test_imports_run_one_way():
    modules = networkx.DiGraph()
    for file in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        name = ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
        tree = ast.parse(file.read_text("utf-8"))
        modules.add_edges_from((name, other) for other in imports(tree.body))
        functions = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef))
        for other in (other for function in functions for other in imports(ast.walk(function))):
            if (layer(name), layer(other)) not in ON_FIRST_USE:
                modules.add_edge(name, other)
    height = LAYERS.split().index
    assert [(a, b) for a, b in modules.edges if height(layer(a)) < height(layer(b))] == []
    assert list(networkx.simple_cycles(modules)) == []


def test_a_gradient_needs_no_optional_or_slow_package():
    code = """if True:
        import sys
        from tests.support import compiled
        compiled(lambda g, t: g.cost("c", t)).grad()
        print(*sys.modules)
    """
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"distributed", "jax", "matplotlib", "networkx", "pygraphviz", "scipy.stats", "tqdm"}.isdisjoint(loaded)


def test_every_public_name_is_there():
    assert all(hasattr(scg, name) for name in scg.__all__) and not hasattr(scg, "fitt")
