"""A sweep's folder: a run folder for each point and seed, and a list of what sets each apart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from decentralized.errors import InputError
from decentralized.records.folder import RunFolder, read_versioned, write_versioned

VARIANT = "variant"  # the key of a point that holds its variant's name

Point = dict[str, Any]  # the variant's name, and a value for each key of the grid


class SweepFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.plan = self.path / "sweep.json"
        self.table = self.path / "sweep.csv"

    def exists(self) -> bool:
        """Earlier versions wrote no plan, and the table only at the end."""
        return not RunFolder(self.path).summary.exists() and (
            self.plan.is_file() or self.table.is_file() or any(self.path.glob("*seed=*/summary.json"))
        )

    def points(self) -> dict[str, Point]:
        """By the name of the run's folder, in the order in which they were asked for."""
        points = read_versioned(self.plan).get("points") if self.plan.is_file() else {}
        if not isinstance(points, dict) or not all(isinstance(point, dict) for point in points.values()):
            raise InputError(f"{self.plan}: `points` should give the settings of each run's folder")
        return points

    def add_points(self, points: Mapping[str, Point]) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            write_versioned(self.plan, {"points": self.points() | dict(points)}, indent=2)
        except OSError as error:
            raise InputError(f"{self.plan}: cannot write: {error.strerror}") from None

    def runs(self) -> list[Path]:
        """The folders of the runs that have started."""
        places = {name: place for place, name in enumerate(self.points())}
        started = sorted(summary.parent for summary in self.path.glob("*/summary.json"))
        if not started:
            raise InputError(f"{self.path}: no run of this sweep has started")
        return sorted(started, key=lambda run: places.get(run.name, len(places)))
