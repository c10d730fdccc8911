"""When two spellings are one name: of a column, a class or a category."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

_INVISIBLE = dict.fromkeys(map(ord, "\xad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"))
_QUOTES = "'\"`´‘’“”„ "
_MARKS = re.compile(r"(?<!\d)[\W_]|[\W_](?!\d)")  # any but those inside a number
_SIGNS = re.compile(r"[<>=≤≥+−]|(?<![^\W\d])-|-(?![^\W\d])|(?<=\w)#$")  # as in <=50k, a-, c++ and c#


def fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def tidy(name: str) -> str:
    """Without the marks that mean nothing: invisible ones, quotes around it, and a full stop at its end."""
    return name.translate(_INVISIBLE).lstrip(_QUOTES).rstrip(_QUOTES + ".,;:") or name


def plain(name: str) -> str:
    """The name as a column of numbers would have it."""
    if whole := re.fullmatch(r"\+?(-?[0-9]{1,15})(?:[.,]0{1,2})?", name):
        return str(int(whole[1]))
    return {"true": "1", "false": "0"}.get(name, name)


def pooled(files: Collection[Collection[str]]) -> set[str]:
    """One spelling for each name in `files`. `01` and `1` are one name, unless a file has both."""
    shortest = {
        tidy(name): name for name in sorted(set().union(*files), key=lambda n: (len(n), n), reverse=True)
    }
    names = set(shortest.values())
    twins = {name: plain(name) for name in names if plain(name) != name}
    distinct = {
        twins[name] for file in map(set, files) for name in file & twins.keys() if twins[name] in file
    }
    return names - (set(twins.values()) - distinct)


def positions(names: Iterable[str], among: Sequence[str]) -> list[int]:
    """Where each name is, however it is spelled there, or -1."""
    exact = {name: at for at, name in enumerate(among)}
    loose = {_key(name): at for at, name in enumerate(among)}
    return [exact[name] if name in exact else loose.get(_key(name), -1) for name in names]


def lookalikes(names: Iterable[str], *, signs_count: bool = True) -> list[list[str]]:
    """Groups that differ only by marks which may or may not mean something, as `yes` and `yes?` do."""
    groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in sorted(names, key=lambda name: (len(name), name)):
        if letters := _MARKS.sub("", name):
            signs = _SIGNS.findall(tidy(name)) if signs_count else []
            groups[letters, *signs].setdefault(tidy(name), name)
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def _key(name: str) -> str:
    return plain(tidy(fold(name)))


def some(names: Sequence[str], most: int) -> str:
    """The first few, for a message."""
    return ", ".join(f"{name!r:.40}" for name in names[:most]) + (", ..." if len(names) > most else "")
