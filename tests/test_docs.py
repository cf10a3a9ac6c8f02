"""The README and the manual: every Python block runs, and every relative link leads somewhere."""

import os
import re
import sys
import types
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


BLOCKS = [
    pytest.param(token.content, id=f"{page.name}:{token.map[0] + 1}")
    for page in PAGES
    for token in _tokens(page)
    if token.type == "fence" and token.info.split()[:1] in (["python"], ["py"])
]


def _run_as_script(me, path):
    """As `python script.py` would, so that the ranks of a dist_run can import the script too."""
    from spaces.launch import lifecycle

    os.chdir(path.parent)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, sys.argv = str(path), [str(path)]
    sys.path.insert(0, str(path.parent))
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), vars(main))
    lifecycle.close_all(wait=True)


@pytest.mark.parametrize("code", BLOCKS)
def test_a_python_block_runs(lab, tmp_path, code):
    script = tmp_path / "script.py"
    script.write_text(code, encoding="utf-8")
    lab.process().run(_run_as_script, script)


def _anchors(page):
    tokens = _tokens(page)
    titles = (text.content for mark, text in pairwise(tokens) if mark.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = [
        child.attrs.get("href") or child.attrs["src"]
        for token in _tokens(page)
        for child in token.children or ()
        if child.type in ("link_open", "image")
    ]
    broken = []
    for link in links:
        scheme, host, path, _, anchor = urlsplit(link)
        target = page.parent / unquote(path) if path else page
        if not (scheme or host) and (
            not target.exists()
            or (anchor and target.suffix == ".md" and unquote(anchor) not in _anchors(target))
        ):
            broken.append(link)
    assert not broken
