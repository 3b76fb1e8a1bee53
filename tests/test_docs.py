"""The manual's code runs, page by page, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_code_blocks(page):
    exec(compile("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)), page, "exec"), {})


@every_page
def test_links(page):
    for target in re.findall(r"\]\(([\w/]+\.md)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
