"""A legend that shows every label whole. It stands above the panels, and the figure grows to hold it."""

import textwrap
from collections.abc import Iterator, Sequence

from matplotlib.artist import Artist
from matplotlib.figure import Figure

MOST_COLUMNS = 5


def add_legend(drawing: Figure, handles: Sequence[Artist], texts: Sequence[str]) -> None:
    for columns, letters in _shapes(texts):
        legend = drawing.legend(handles, [""] * len(texts), loc="outside upper left", ncols=columns)
        for entry, text in zip(legend.get_texts(), texts, strict=True):
            entry.set_text(textwrap.fill(text, letters))  # matplotlib would drop one that starts with _
        box = legend.get_window_extent()
        if box.width <= 0.96 * drawing.bbox.width or (columns, letters) == (1, 1):
            drawing.set_figheight(drawing.get_figheight() + box.height / drawing.dpi)
            return
        legend.remove()


def _shapes(texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Columns and letters per line, from the widest: fewer columns first, and then shorter lines."""
    letters = max(1, *map(len, texts))
    for columns in range(min(len(texts), MOST_COLUMNS), 0, -1):
        rows = -(-len(texts) // columns)
        yield -(-len(texts) // rows), letters  # no more than these rows need, so that they fill evenly
    while letters > 1:
        yield 1, (letters := int(0.85 * letters))
