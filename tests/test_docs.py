"""The manual's code and the docstrings' examples run, and the manual's links lead somewhere."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import scg

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_code_blocks(page):
    text, variables = page.read_text("utf-8"), {}
    exec(compile("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), page, "exec"), variables)
    for stage, excerpt in re.findall(r"```text stage=(\w+)\n(.*?)\n```", text, re.S):
        assert re.search(".*".join(map(re.escape, excerpt.split("…"))), variables["s"].stage(stage), re.S), stage


@every_page
def test_links(page):
    for target in re.findall(r"\]\(([\w/]+\.md)", page.read_text("utf-8")):
        assert (page.parent / target).exists()


WITH_EXAMPLES = sorted(file.relative_to(ROOT) for file in ROOT.glob("scg/**/*.py") if ">>> " in file.read_text("utf-8"))


@pytest.mark.parametrize("file", WITH_EXAMPLES, ids=str)
def test_docstring_examples(file):
    module = importlib.import_module(".".join(file.with_suffix("").parts))
    failed, attempted = doctest.testmod(module, globs={"np": np, "scg": scg})
    assert attempted and not failed


@pytest.mark.parametrize("name", scg.__all__)
def test_a_public_name_has_a_docstring_of_its_own(name):
    thing = getattr(scg, name)
    assert thing.__doc__ and not thing.__doc__.startswith(f"{name}(")  # which a dataclass makes up
    methods = (x for key, x in vars(thing).items() if key[0] != "_" and inspect.isfunction(x))
    assert [x.__name__ for x in methods if not inspect.getdoc(x)] == []
