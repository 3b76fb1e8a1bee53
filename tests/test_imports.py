"""Imports run one way, and `import scg` loads nothing optional."""

import ast
import subprocess
import sys
from pathlib import Path

import networkx

import scg

ROOT = Path(scg.__file__).parent
LAYERS = """
    errors limits _utils ir frontend distributions estimators graph pickling compiler backends runtime display interop
    uncertainty builder surrogate training diagnostics
""".split()  # noqa: SIM905


def imports(file):
    """All that it imports of scg, also within functions and under TYPE_CHECKING."""
    for x in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(x, ast.ImportFrom) and x.module.partition(".")[0] == "scg":
            for name in (f"{x.module}.{alias.name}" for alias in x.names):
                path = ROOT.parent.joinpath(*name.split("."))
                yield name if path.with_suffix(".py").exists() or path.is_dir() else x.module


def test_imports_run_one_way():
    modules = networkx.DiGraph()
    for file in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        name = ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
        modules.add_edges_from((name, other) for other in imports(file))
    height = {module: LAYERS.index(module.split(".")[1]) for module in modules}
    assert [(a, b) for a, b in modules.edges if height[a] < height[b]] == []
    assert [cycle for cycle in networkx.strongly_connected_components(modules) if len(cycle) > 1] == []
    assert not any(".native" in b for a, b in modules.edges if a.startswith("scg.backends.jax"))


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
