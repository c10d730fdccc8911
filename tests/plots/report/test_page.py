"""The report as a file, driven in Chromium."""

import csv
import statistics
from contextlib import closing
from xml.etree import ElementTree

import pytest

from decentralized.records.folder import RunFolder, write_versioned
from decentralized.records.metrics import MetricsLog
from tests.records.synthetic import write_run

expect = pytest.importorskip("playwright.sync_api").expect


def read(page, section, *keys):
    """What a section's first chart shows after these keys. It starts at its last point."""
    chart = page.locator(f"{section} .chart").first
    chart.blur()
    chart.focus()
    for key in keys:
        page.keyboard.press(key)
    expect(chart.locator(".readout")).not_to_be_empty()
    return chart.locator(".readout").inner_text()


def save(page, name):
    with page.expect_download() as download:
        page.get_by_role("button", name=f"Save {name}", exact=True).click()
    return download.value.path().read_text(encoding="utf-8")


def cells(page, section):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"{section} tbody tr").all()]


def write_sweep(path):
    """In each round, accuracy gains a tenth of `gain`. Dense runs send 1,000 bytes and take 2 s a round."""
    for method, size, pace, gains in (("full", 1000, 2, (1, 1.5, 2)), ("topk", 50, 1, (0.5, 0.6, 1))):
        for seed, gain in enumerate(gains):
            folder = RunFolder.create(path / f"sharing.method={method},seed={seed}")
            folder.experiment.write_text(f"seed = {seed}\nsharing.method = '{method}'")
            folder.write_summary({"status": "complete", "seconds": 999})
            with closing(MetricsLog(folder.node(0).metrics)) as log:
                for round in range(1, 5):
                    row = {"round": round, "time": 100 * seed + pace * round, "seconds_train": pace}
                    log.write(row | {"bytes_sent": size * round, "accuracy": gain * round / 10})
    return path


def test_the_keyboard_reads_every_chart(show, page, tmp_path):
    folder = write_run(tmp_path / "four", rounds=20, dies=3)
    write_versioned(folder.names, {"names": ["Paris", "Rome", "Oslo", "Bern"]})
    show(folder.path)
    expect(page.locator(".alert")).to_have_text(
        "Node Bern failed after round 10, 2.5 s into training: killed by SIGKILL"
    )
    assert cells(page, "#overview") == [["four", "degraded", "3 of 4", "20", "50.1%", "12.2 kB", "5 s"]]
    assert read(page, "#curves", "Home", "ArrowRight") == "four: 30.15%\nRound 10; 30% to 30.3% over 4 nodes"
    assert "Node Rome\nAccuracy: 50.1%\nSent 12.2 kB in 20 rounds" in read(
        page, "#nodes", "Home", "ArrowRight"
    )
    assert "Node Bern, round 11\nlost, as node Paris saw: silent for 10 s" in read(page, "#events")
    assert "fc1.bias\nRound 1\n" in read(page, "#layers", "ArrowDown", "Home")
    page.keyboard.press("Escape")
    expect(page.locator(".cursor")).to_have_count(0)

    page.get_by_role("button", name="Bytes").click()
    read(page, "#nodes", "ArrowLeft", "Enter")
    assert "node Oslo: 30.2%\nRound 10, 6.12 kB" in read(page, "#curves", "PageUp", "ArrowRight")
    colours = "(dots) => new Set(dots.map((dot) => dot.getAttribute('fill'))).size"
    assert page.locator("#nodes circle[fill]").evaluate_all(colours) == 3  # none for the failed node
    page.get_by_role("button", name="Traffic").click()
    assert page.locator("#nodes circle[fill]").evaluate_all(colours) == 1


def test_a_sweep_gives_means_spreads_and_the_cost_of_a_target(show, page, tmp_path):
    show(write_sweep(tmp_path / "sweep"), labels=["Dense", "Sparse"])
    assert cells(page, "#overview")[0] == [
        "Dense",
        "complete",
        "3",
        "1",
        "4",
        "60% ± 20%",
        "4 kB ± 0 B",
        "8 s ± 0 s",
    ]
    assert read(page, "#curves").startswith("Dense: 60% ± 20%\nRound 4; 3 seeds\nSparse: 28% ± 11%")
    last = list(csv.DictReader(save(page, "Accuracy as CSV").splitlines()))[-1]
    assert (last["run"], last["seconds"], last["bytes_sent"], last["seeds"]) == ("Sparse", "4", "200", "3")
    assert float(last["standard_deviation"]) == pytest.approx(statistics.stdev([0.2, 0.24, 0.4]), rel=1e-4)

    page.get_by_label("Target", exact=True).fill("20")  # in rounds 2, 2 and 1, and in rounds 4, 4 and 2
    assert cells(page, "#target") == [
        ["Dense", "3 of 3 seeds", "1.67 kB ± 580 B", "3.33 s ± 1.2 s", "1.667 ± 0.58"],
        [
            "Sparse",
            "3 of 3 seeds",
            "167 B ± 58 B\n10× less",
            "3.33 s ± 1.2 s\nthe same",
            "3.333 ± 1.2\n2× more",
        ],
    ]
    sparse = list(csv.DictReader(save(page, "Until accuracy reaches 20% as CSV").splitlines()))[1]
    assert float(sparse["Sent per node, times less than Dense"]) == pytest.approx(10)
    assert float(sparse["Rounds, standard deviation"]) == pytest.approx(statistics.stdev([4, 4, 2]))
    page.get_by_label("Target", exact=True).fill("30")
    assert cells(page, "#target")[1] == ["Sparse", "1 of 3 seeds", "–", "–", "–"]

    page.get_by_label("One run in detail").select_option(label="Sparse, seed 1")
    assert cells(page, "#nodes") == [["0", "complete", "4", "24%", "200 B", "4 s"]]


def write_losses(path, losses, seed=0, metric="loss", **summary):
    folder = RunFolder.create(path)
    folder.experiment.write_text(f"seed = {seed}\nsharing.method = '{path.name.split('-')[0]}'")
    folder.write_summary({"status": "complete", **summary})
    with closing(MetricsLog(folder.node(0).metrics)) as log:
        for round, loss in enumerate(losses, 1):
            log.write({"round": round, "time": round, "bytes_sent": round, metric: loss})
    return path


def test_runs_that_diverged_or_were_simulated_leave_the_others_comparable(show, page, tmp_path):
    show(
        write_losses(tmp_path / "wild", [1e20, 1e30]),
        write_losses(tmp_path / "slow", [4000, 1000]),
        write_losses(tmp_path / "fast", [1000, 500], real_seconds=1),
    )
    page.get_by_label("Target", exact=True).fill("1,000")
    assert cells(page, "#target")[1:] == [
        ["slow", "yes", "2 B", "2 s", "2"],
        ["fast (simulated)", "yes", "1 B\n2× less", "1 s", "1\n2× fewer"],
    ]
    assert read(page, "#curves").startswith("wild: 1e30")
    assert "4,000" in page.locator("#curves .canvas").first.text_content()


def test_unfinished_seeds_mix_no_metrics_and_one_failure_is_told_once(show, page, tmp_path):
    failed = [{"id": node, "status": "failed", "reason": "no data"} for node in (0, 1)]
    show(
        write_losses(tmp_path / "a-0", [2], status="interrupted"),
        write_losses(tmp_path / "a-1", [9], seed=1, metric="train_loss", status="interrupted"),
        write_losses(tmp_path / "b", [], status="failed", nodes=failed),
    )
    assert [row[5] for row in cells(page, "#overview")] == ["2", "–"]
    expect(page.locator(".alert")).to_have_text(
        "Each of nodes 0, 1 of b failed before its first round: no data"
    )


def test_a_phone_holds_the_page_and_a_tap_reads_a_chart(show, page, tmp_path, reference):
    page.set_viewport_size({"width": 390, "height": 800})
    layers = [("model.encoder.layers.11.self_attention.query_projection.weight", (30,))]
    long = write_run(tmp_path / ("a-long-name" * 8), dies=1, layers=layers)
    show(long.path, write_run(tmp_path / "dense", alpha=1).path, reference / "logs")
    for summary in page.locator("summary").all():
        summary.tap()
    chart = page.locator("#curves .chart").first
    chart.tap(position={"x": 300, "y": 100})
    assert all(f"{name}:" in chart.locator(".readout").inner_text() for name in ("name", "dense", "logs"))
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert not [title for title in page.locator("h3").all_inner_texts() if "_" in title]
    expect(page.locator("#nodes .chart")).to_have_count(3)


def test_256_nodes_stay_small_and_readable(show, page, tmp_path):
    show(write_run(tmp_path / "many", range(256), rounds=10).path)
    assert "over 256 nodes" in read(page, "#curves")
    assert "Node 255\nAccuracy: 55.5%" in read(page, "#nodes")
    assert (tmp_path / "report.html").stat().st_size < 900_000


def test_words_of_users_stay_words_on_the_page_and_in_saved_files(show, page, tmp_path):
    words = "=1+</script><!--<img src=x onerror=alert(1)>$data"
    folder = write_run(tmp_path / "@<b>&amp;\x01", [0], 5, layers=[(words, (30,))])
    folder.experiment.write_text(f"'{words}' = '{words}'\nnetwork.secret = 'swordfish'")
    with closing(MetricsLog(folder.node(0).metrics)) as log:
        log.write({"round": 5, words: -1, "__proto__": 2})
        log.write({"round": 5, "event": words, "detail": words})
    show(folder.path)
    page.locator("#settings summary").click()
    for section in ("#curves", "#events", "#layers", "#settings"):
        expect(page.locator(section)).to_contain_text(words)
    expect(page.locator("img")).to_have_count(0)
    assert page.title().startswith("@<b>&amp;") and "swordfish" not in page.content()

    for title in (words, "Network", "Timeline", "Sent by layer and round"):
        picture = ElementTree.fromstring(save(page, f"{title} as SVG"))
        assert title in "".join(picture.itertext()) and picture.findall(".//{*}svg/{*}g")
        _, *rows = csv.reader(save(page, f"{title} as CSV").splitlines())
        assert rows and not any(cell.startswith(("=", "@")) for row in rows for cell in row)
        if title == words:
            assert "@<b>&amp;" in "".join(picture.itertext())
            assert rows[0][1] == f"'{words}" and "-1" in rows[0]
