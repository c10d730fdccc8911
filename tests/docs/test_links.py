import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tools.reference.markdown import anchor

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "graphs/README.md", *MANUAL]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """GitHub numbers the headings that repeat."""
    titles = [
        "".join(child.content for child in inline.children)
        for opening, inline in zip(tokens(page), tokens(page)[1:], strict=False)
        if opening.type == "heading_open"
    ]
    counts = Counter(map(anchor, titles))
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def links(page):
    """As (url, file, anchor), for the links and pictures that stay in the project."""
    for child in (child for token in tokens(page) for child in token.children or ()):
        if (url := child.attrGet("href") or child.attrGet("src")) and not (parts := urlsplit(url)).scheme:
            file = (page.parent / unquote(parts.path)).resolve() if parts.path else page
            yield url, file, unquote(parts.fragment)


def broken(page):
    return [
        url for url, file, name in links(page) if not file.exists() or (name and name not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    assert broken(page) == []


def test_a_missing_page_picture_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The `[x]` table\n# Twice\n# Twice\n```sh\n# comment\n```\n"
        "[a](#the-x-table) [b](a.md#twice-1) [c](https://example.org) `[d](code.md)`\n\n"
        "| [e](b.md) | ![f](b.png) |\n|---|---|\n| [g](a.md#comment) | [h](#twice-2) |\n"
    )
    assert broken(page) == ["b.md", "b.png", "a.md#comment", "#twice-2"]


def test_the_readme_lists_every_page():
    assert set(MANUAL) - {file for _, file, _ in links(ROOT / "README.md")} == set()


def test_the_pages_that_the_code_names_exist():
    sources = [
        file for folder in ("decentralized", "analysis", "run") for file in ROOT.glob(f"{folder}/**/*.py")
    ]
    named = {name for file in sources for name in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []
