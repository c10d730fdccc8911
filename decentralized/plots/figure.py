"""The look of the plots, and saving one. pyplot is not used, so no display is needed."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from decentralized.atomic import output_file
from decentralized.errors import InputError

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
WIDTHS = {"column": 3.25, "page": 6.75, "screen": None}  # inches, in a paper of two columns
INK, FAINT, RULE = "#1f2933", "#616e7c", "#e4e7eb"

_PER_INCH = {"in": 1, "cm": 2.54, "mm": 25.4, "pt": 72.27}  # the point of TeX
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names come from users, and a $ in one is a dollar
    "text.usetex": False,
    "savefig.dpi": "figure",  # a legend is measured at the resolution at which it is drawn
    "font.size": 9,
    "text.color": INK,
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.labelcolor": FAINT,
    "axes.edgecolor": "#9aa5b1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "grid.color": RULE,
    "lines.markersize": 4,
    "lines.markeredgewidth": 0,
    "legend.frameon": False,
    "legend.handlelength": 3.2,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
    "pdf.fonttype": 42,  # TrueType: publishers refuse Type 3
    "svg.fonttype": "none",  # text, not outlines
    "figure.dpi": 140,
}
_PAPER: dict[Any, Any] = {
    "font.family": ["serif", "DejaVu Sans"],  # the second has the letters that the first lacks
    "font.serif": ["STIXGeneral", "Times New Roman", "Times"],  # matplotlib brings the first
    "font.size": 8.5,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), "black"
    ),
    **dict.fromkeys(("axes.linewidth", "grid.linewidth", "xtick.major.width", "ytick.major.width"), 0.5),
    "lines.linewidth": 1.0,
    "lines.markersize": 3.6,
    "legend.labelspacing": 0.25,
    "legend.borderpad": 0.15,
    "legend.borderaxespad": 0.3,
    "figure.dpi": 300,
}


def paper_width(width: str | None, path: Path) -> float | None:
    """In inches, and None for the screen. By default a PDF or an SVG fills a paper's column."""
    width = (width or ("column" if path.suffix.lower() in (".pdf", ".svg") else "screen")).strip().lower()
    if width in WIDTHS:
        return WIDTHS[width]
    length = re.fullmatch(r"(\d+(?:\.\d+)?) ?(in|cm|mm|pt)", width.replace(",", "."))
    inches = float(length[1]) / _PER_INCH[length[2]] if length else 0
    if not 1.5 <= inches <= 40:
        raise InputError(
            f"--width {width}: should be {', '.join(WIDTHS)}, or a length from 1.5in to 40in, such as 8.5cm"
        )
    return inches


@contextmanager
def figure(path: Path, width: float, height: float, *, paper: bool = False) -> Iterator[Figure]:
    """Yield a figure of that size in inches, and save it in the format that `path` ends in."""
    format = path.suffix.lower().removeprefix(".")
    if format not in FORMATS:
        raise InputError(f"{path}: a picture's name should end in one of .{', .'.join(FORMATS)}")
    style = _STYLE | _PAPER if paper else _STYLE
    with matplotlib.rc_context(style), warnings.catch_warnings(), output_file(path) as temporary:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawing = Figure(figsize=(width, height), layout="constrained")
        yield drawing
        drawing.savefig(temporary, format=format)
