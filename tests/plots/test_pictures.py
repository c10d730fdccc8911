import time
from contextlib import closing
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

from decentralized.errors import InputError
from decentralized.plots.curves import plot_curves
from decentralized.plots.shared import plot_shared
from decentralized.records.folder import RunFolder
from decentralized.records.read import read_runs
from decentralized.records.run import NodeHistory, Run
from decentralized.records.shared import LogSettings, SharedLog
from tests.records.synthetic import write_run


@pytest.fixture
def drawn(monkeypatch):
    """The figures that get saved."""
    figures, save = [], Figure.savefig

    def keep(figure, *arguments, **options):
        figures.append(figure)
        save(figure, *arguments, **options)
        figure.legend_boxes = [
            legend.get_window_extent() for legend in figure.legends
        ]  # in the fonts as saved

    monkeypatch.setattr(Figure, "savefig", keep)
    return figures


def test_curves_show_the_mean_of_each_run_against_bytes(tmp_path, drawn):
    folders = [write_run(tmp_path / str(alpha), rounds=10, alpha=alpha).path for alpha in (0.01, 1)]
    plot_curves(read_runs(folders), tmp_path / "new" / "curves.png", x="bytes")
    panels = drawn[0].axes
    assert [panel.get_title("left") for panel in panels] == ["Accuracy", "Evaluation loss", "Training loss"]
    np.testing.assert_allclose(panels[0].lines[0].get_xydata(), [[675, 0.2015], [1350, 0.3015]])
    assert (len(panels[0].lines), panels[0].get_xscale()) == (2, "log")
    assert (tmp_path / "new" / "curves.png").read_bytes().startswith(b"\x89PNG")


def seeded(name, seed, losses):
    node = NodeHistory.from_values({"loss": dict(enumerate(losses, 1))})
    return Run(
        f"{name}{seed}", Path(), "complete", {0: node}, settings={"seed": seed, "sharing.method": name}
    )


def test_seeds_give_one_curve_with_their_standard_deviation(tmp_path, drawn):
    runs = [
        seeded("topk", 0, [5, 1]),
        seeded("topk", 1, [7, 2]),
        seeded("topk", 2, [9]),
        seeded("full", 0, [3, 3]),
    ]
    caption = plot_curves(runs, tmp_path / "figure.pdf")
    ((axes,), (legend,)) = drawn[0].axes, drawn[0].legends
    assert [line.get_ydata().tolist() for line in axes.lines] == [[7, 1.5], [3, 3]]
    corners = np.unique(axes.collections[0].get_paths()[0].vertices, axis=0)
    np.testing.assert_allclose(corners, [[1, 5], [1, 9], [2, 1.5 - 0.5**0.5], [2, 1.5 + 0.5**0.5]])
    assert [text.get_text() for text in legend.get_texts()] == ["topk (2 to 3 seeds)", "full (1 seed)"]
    assert "standard deviation" in caption
    saved = (tmp_path / "figure.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 " in saved and b"/FontFile2" in saved and b"/Type3" not in saved


def test_a_range_empties_no_other_panel_and_a_long_title_stays_beside_its_own(tmp_path, drawn):
    values = {"accuracy": {1: 0.9}, "loss": {1: 0.5}, "seconds_receive": {1: 0.002}}
    run = Run("run", Path(), "complete", {0: NodeHistory.from_values(values)})
    plot_curves([run], tmp_path / "figure.png", metrics=list(values), width="page", y_range=(80, 100))
    accuracy, loss, seconds = drawn[0].axes
    assert accuracy.get_ylim() == (0.8, 1) and loss.get_ylim()[0] < 0.5 < loss.get_ylim()[1]
    assert seconds.get_ylabel() == "Time per round: waiting\nand receiving"
    assert "2 ms" in [label.get_text() for label in seconds.get_yticklabels()]


def test_a_loss_that_diverges_leaves_the_other_curves_their_room(tmp_path, drawn):
    runs = [seeded("full", 0, [3, 2]), seeded("topk", 0, [1, 1e30])]
    assert "diverges" in plot_curves(runs, tmp_path / "figure.svg")
    assert drawn[0].axes[0].get_ylim() == pytest.approx((0.9, 3.1))


@pytest.mark.parametrize(("width", "inches"), [("4 cm", 4 / 2.54), ("page", 6.75)])
def test_a_legend_is_whole_and_its_curves_differ_in_grey(tmp_path, drawn, width, inches):
    names = ["a method with a very long name " * 3 + "end", "W" * 60, *map(str, range(10))]
    runs = [seeded(str(place), 0, [place, 1]) for place in range(len(names))]
    plot_curves(runs, tmp_path / "figure.png", names=names, width=width, log_y=True, y_range=(0.5, 20))
    (drawing,), (axes,), (legend,) = drawn, drawn[0].axes, drawn[0].legends
    (box,) = drawing.legend_boxes
    assert box.x0 >= 0 and box.x1 <= drawing.bbox.x1 and axes.bbox.y1 <= box.y0 < box.y1 <= drawing.bbox.y1
    assert ["".join(text.get_text().split()) for text in legend.get_texts()] == [
        n.replace(" ", "") for n in names
    ]
    assert drawing.get_figwidth() == pytest.approx(inches) and axes.bbox.height > 0.8 * drawing.dpi
    assert len({(line.get_marker(), str(line._unscaled_dash_pattern)) for line in axes.lines}) == len(names)
    assert len({(line.get_marker(), line.get_color()) for line in axes.lines}) == len(names)
    assert (axes.get_yscale(), axes.get_ylim()) == ("log", (0.5, 20))


def test_ten_million_parameters_are_quick_and_a_single_one_still_shows(tmp_path, drawn):
    folder = RunFolder.create(tmp_path / "large")
    folder.write_summary({"status": "running", "nodes": []})
    with closing(SharedLog(folder.node(7), 7, [("w", (10_000_000,)), ("b", (4,))], LogSettings())) as log:
        log.record(1, np.array([5_000_001, *range(10_000_000, 10_000_004)]))
        log.record(2, np.array([5_000_001]))
    started = time.process_time()
    plot_shared(read_runs([folder.path]), tmp_path / "shared.png")
    assert time.process_time() - started < 10
    along, ordered, layers = drawn[0].axes[:3]
    band, mean = (patch.get_data() for patch in along.patches)
    assert (band.values.max(), mean.values[-1], mean.edges[-2]) == (2, 1, 10_000_000)
    assert ordered.patches[0].get_data().values.tolist() == [2, 1, 0]
    np.testing.assert_allclose(layers.collections[0].get_array(), [[1e-7, 1e-7], [1, 0]])


@pytest.mark.parametrize("plot", [plot_curves, plot_shared])
def test_names_stay_text(tmp_path, plot):
    name = "_$x^{$"
    runs = read_runs([write_run(tmp_path / name, [0], 5, layers=[(name, (30,))]).path])
    plot(runs, tmp_path / "plot.svg")
    assert name in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("plot", [plot_curves, plot_shared])
def test_logs_of_decentralizepy_are_drawn_beside_ours(reference, tmp_path, drawn, plot):
    plot(read_runs([reference / "logs", write_run(tmp_path / "ours", rounds=5).path]), tmp_path / "plot.pdf")
    texts = [text.get_text() for text in drawn[0].findobj(matplotlib.text.Text)]
    assert all(any(name in text for text in texts) for name in ("logs", "ours"))


@pytest.mark.parametrize(
    ("plot", "name", "options", "cause"),
    [
        (plot_curves, "a.png", {"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        (plot_curves, "a.png", {"x": "byte"}, "Did you mean 'bytes'"),
        (plot_curves, "a.png", {"names": ["a", "b"]}, "each of the 1 curves, not 2"),
        (plot_curves, "a.pdf", {"width": "8"}, "such as 8.5cm"),
        (plot_curves, "a.pdf", {"y_range": (1, 0)}, "lower end first"),
        (plot_curves, "a.doc", {}, "should end in"),
        (plot_curves, "run/graph.edges/a.png", {}, "cannot write"),
        (plot_shared, "a.png", {"node": 9}, "has no node 9"),
    ],
)
def test_a_wrong_request_writes_nothing(tmp_path, plot, name, options, cause):
    runs = read_runs([write_run(tmp_path / "run", [0], 5).path])
    with pytest.raises(InputError, match=cause):
        plot(runs, tmp_path / name, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_an_own_loop_is_drawn_by_what_it_logged(tmp_path, launched, drawn):
    script = """
        import decentralized, torch
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with decentralized.join(model, optimizer, local_steps=1) as peer:
            for step in range(3):
                model(torch.ones(3)).sum().backward()
                optimizer.step()
                peer.log(f1=step / 10)
    """
    launched({"graph.nodes": 2, "mixing.agreement": True, "privacy.clip": 1.0}, script)
    plot_curves(read_runs([tmp_path / "run"]), tmp_path / "curves.png")
    assert [panel.get_title("left") for panel in drawn[0].axes] == ["F1"]
