"""Where commands write."""

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from decentralized.cli import app
from tests.records.synthetic import write_run


def options(command):
    yield from (set(parameter.opts) for parameter in command.params)
    for inner in getattr(command, "commands", {}).values():
        yield from options(inner)


def test_every_command_takes_both_long_forms_of_o():
    spellings = {"-o", "--out", "--output"}
    found = [names for names in options(get_command(app)) if names & spellings]
    assert len(found) > 10
    assert all(names == spellings for names in found)


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("graph draw run/graph.edges -o ~/g.png", "home/g.png"),
        ("graph make ring -n 3 --output ~g.edges", "~g.edges"),
        ("report run --out=~/r.html", "home/r.html"),
        ("metrics run --format decentralizepy -o ~/logs", "home/logs/0_results.json"),
        ("keys -o ~/run.key", "home/run.key"),
        ("init ~/mine", "home/mine/experiment.toml"),
    ],
)
def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch, command, written):
    write_run(tmp_path / "run", rounds=1)
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(app, command.split(), env={"HOME": str(home), "USERPROFILE": str(home)})
    assert done.exit_code == 0, done.output
    assert (tmp_path / written).is_file()
    assert not (tmp_path / "~").exists()
