"""What edge lists and adjacency lists share: headings, the count line and node ids."""

import re
from pathlib import Path

from decentralized.textfile import line_error, split_fields
from decentralized.topology.links import MAX_NODES

MAX_HEADINGS = 10
FIELD = re.compile(r"[^\s,;|:\"'\[\]]+")

_WHOLE = re.compile(r"\+?(\d{1,18})(?:[.,]0{1,2})?")  # a table of floats writes node 3 as 3.0
_SCIENTIFIC = re.compile(r"\d(?:\.\d{1,20})?[eE]\+\d\d?")  # and numpy.savetxt as 3.000e+00
_NAMED_COUNT = re.compile(r"(?:n|nodes)[\s:=,;]+(\d{1,18})|(\d{1,18})\s+nodes", re.IGNORECASE)


def whole_number(field: str) -> int | None:
    if found := _WHOLE.fullmatch(field):
        return int(found[1])
    if _SCIENTIFIC.fullmatch(field) and float(field).is_integer():
        return int(float(field))
    return None


def node_id(field: str, path: str | Path, line: int) -> int:
    node = whole_number(field)
    if node is None:
        raise line_error(path, line, f"{field!r:.40} is not a node id. Nodes are numbered 0, 1, 2 and so on.")
    if node >= MAX_NODES:
        raise line_error(path, line, f"node {node} is past the limit of {MAX_NODES:,} nodes")
    return node


def stated_count(text: str, path: str | Path, line: int) -> int | None:
    """The number in a line such as `16` or `nodes: 16`."""
    if len(text) > 200:
        return None
    fields = split_fields(text)
    if named := _NAMED_COUNT.fullmatch(text):
        fields = [named[1] or named[2]]
    count = whole_number(fields[0]) if len(fields) == 1 else None
    if count is not None and count > MAX_NODES:
        raise line_error(path, line, f"{count} nodes are more than the limit of {MAX_NODES:,}")
    return count


def is_heading(text: str) -> bool:
    """Whether a line is a title or column names. A mistyped row such as `O 1` or `0 one` is neither."""
    fields = split_fields(text[:200])
    if not fields or whole_number(fields[0]) is None:
        return not re.search(r"\d", text) or bool(re.match(r"[\W\d_]*[^\W\d_]{2}", text))
    return len(fields) > 2 and all(field[:1].isalpha() for field in fields[1:3])
