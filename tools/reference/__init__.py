"""The manual's reference pages, made from the code: python -m tools.reference"""

from pathlib import Path

from tools.reference import commands, settings

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {DOCS / "settings.md": settings.page, DOCS / "commands.md": commands.page}
