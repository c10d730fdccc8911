"""A data set laid out as folders: one for each class, perhaps under train/ and test/."""

import logging
from collections.abc import Collection
from pathlib import Path

_TESTS = ("test", "testing", "val", "valid", "validation")


def split_folders(folder: Path) -> tuple[Path, Path | None]:
    """The folder of the training samples, and that of the test samples if there is one."""
    splits = {child.name.lower(): child for child in subfolders(folder)}
    train = splits.get("train") or splits.get("training")
    test = next((splits[name] for name in _TESTS if name in splits), None)
    if train and (test or ("train" in splits and subfolders(train))):  # a train may well be a class
        if unread := [child.name for child in splits.values() if child not in (train, test)]:
            logging.getLogger(__name__).warning(
                f"{folder}: these folders are not read: {', '.join(unread):.200}"
            )
        return train, test
    return folder, None


def subfolders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if child.is_dir() and not is_hidden(child.name))


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in suffixes
        and not file.is_dir()
        and not any(map(is_hidden, file.relative_to(folder).parts))
    ]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))
