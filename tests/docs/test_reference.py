import pytest

from decentralized.runner.experiment import PEER_TABLES
from tools.reference import PAGES
from tools.reference.settings import chapters, meaning

SECTIONS = [section for sections in chapters().values() for section in sections]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_page_is_what_the_code_gives(path):
    assert path.read_text(encoding="utf-8") == PAGES[path](), "stale: run python -m tools.reference"


def test_every_key_has_a_description():
    bare = {
        f"{section.table}.{key}"
        for section in SECTIONS
        for key in section.keys
        if not meaning(section.settings, key)
    }
    assert not bare, f"write a docstring under the fields {sorted(bare)}"


def test_the_tables_that_are_checked_apart_are_on_the_page_too():
    assert set(PEER_TABLES) <= {section.table for section in SECTIONS}
