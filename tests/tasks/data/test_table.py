import contextlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from decentralized.errors import InputError
from decentralized.tasks.data.settings import DataSettings
from decentralized.tasks.data.table import read_table

CLEAN = "length,width,kind\n1.5,1200,cat\n-0.25,7,dog\n3.125,8,cat\n"
X, Y = [[1.5, 1200], [-0.25, 7], [3.125, 8]], ["cat", "dog", "cat"]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAVED = {
    "utf-16 with crlf": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "aligned": CLEAN.replace(",", "   "),
    "decimal commas": GERMAN,
    "grouped by points": GERMAN.replace("1200", "1.200"),
    "grouped by commas": CLEAN.replace("1200", '"1,200"'),
    "full-width digits": CLEAN.replace("1.5", "１．５"),
    "separator line": "sep=;\n" + GERMAN,
    "titles": "Pets of 2024\nExported,today,\n,,\n" + CLEAN + "\nSource: our own survey\n",
    "comments": "# a, b, c\n" + CLEAN.replace("dog\n", 'dog\n\n# one, two, three\n// 1,2\n% a,"b\n'),
    "remark after a number": "label,length,width\ncat,1.5,1200 # big, fat\ndog,-0.25,7\ncat,3.125,8\n",
    "savetxt": "# made, by, us\n# " + CLEAN,
    "savetxt with spaces": "# our own pets of 2024\n# " + CLEAN.replace(",", " "),
    "savetxt, label first": "# label,length,width\ncat,1.5,1200\ndog,-0.25,7\ncat,3.125,8\n",
    "write.table": '"length" "width" "kind"\n"1" 1.5 1200 "cat"\n"2" -0.25 7 "dog"\n"3" 3.125 8 "cat"\n',
    "letter case": CLEAN.replace("cat", "CAT", 1).replace("width", " Width"),
    "margins": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "pandas index": ",length,width,kind\n0,1.5,1200,cat\n1,-0.25,7,dog\n2,3.125,8,cat",
    "joined files": CLEAN.replace("dog\n", "dog\nlength,width,kind\n"),
    "single quotes": CLEAN.replace("cat", "'cat'"),
    "fenced": f"```csv\n{CLEAN}```\n",
    "currency": CLEAN.replace("1200", '"$1,200"').replace(",7,", ",$7,").replace(",8,", ",$8,"),
    "totals": CLEAN + "4.375,1215,Sum\n",
    "a row with no label": CLEAN + "9,9,?\n",
    "a row whose label is NA": CLEAN + "9,9,NA\n8,3,-\n",
    "arff": "% pets\n of ours\n@RELATION p\n@attribute 'length' real\n"
    + "@attribute width real\n@attribute kind {cat,dog}\n"
    + CLEAN.replace("length,width,kind", "@data").replace("dog", "'dog'"),
    "no header": CLEAN.partition("\n")[2],
    "title and no header": "Pets of 2024\n" + CLEAN.partition("\n")[2],
    "label first": "Label,length,width\ncat,1.5,1200\ndog,−0.25,7\ncat,3125e-3,8\n",
}


@pytest.fixture
def read(tmp_path):
    def run(content, **options):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / "t.csv", DataSettings(**options))

    return run


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_clean_result(read, way):
    samples = read(SAVED[way])
    assert (samples.x.tolist(), samples.y.tolist()) == (X, Y)
    assert samples.columns == (("1", "2") if "no header" in way else ("length", "width"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",7,", ",inf,"), "line 3: column 'width' holds 'inf'"),
        (CLEAN.replace(",7,", ",1e99,"), "line 3: .*too large"),
        (CLEAN.replace("-0.25", "#N/A"), "line 3: column 'length' holds #N/A, a spreadsheet's error"),
        (CLEAN.replace("-0.25", "-0,25"), "line 3: has 4 cells"),
        (CLEAN.replace(",dog", ""), "line 3: has 2 cells"),
        (CLEAN.replace("dog", '"dog'), "line 3: a quote is not closed"),
        (CLEAN.replace("width", "Length"), "2 columns are named 'length'"),
        ("a;b\n1,234;x\n5;y\n", "line 2: .*1.234 or 1234. Set data.decimal"),
        ("0,1,2\n5,6,0\n7,8,1\n", "line 1: may be a header"),
        ("2023,2024,region\n" + "5,6,north\n7,8,south\n" * 8, "line 1: may be a header"),
        (",1940,1945,1950\nfood,22,44,59\nrent,10,15,29\ncare,3,5,9\n", "line 1: may be a header"),
        ("1,2\n3,4,0\n5,6,1\n", "line 1: has 2 cells"),
        ("1,x,0\n3,4,0\n5,6,1\n", "line 1: column '2' holds 'x'"),
        ("class,a,target\n1,2,3\n", "may be 'class' or 'target'"),
        ("\n\n", "is empty"),
        (CLEAN.replace("-0.25", "# -0.25"), "line 3: column 'length' holds '# -0.25'"),
        (CLEAN + "4,5,dog # a pug\n", "line 5: .*'dog' with a comment"),
        ("label,a,b\ncat,1,2\n#cat,3,4\n", "line 3: .*'cat' with a comment"),
        ("label,a,b\n#f00,1,2\n#0f0,3,4,5\n#00f,6,7\n", "line 3: has 4 cells"),
        ("label,a,b\nred,1,2\nred,3\n", "line 3: has 2 cells"),
        ('a,b,label\n1,"two\nlines",x\n3,y,z,w\n', "line 4: has 4 cells"),
        ("source,target\n#N/A,1\n1,2\n2,3\n", "line 2: column 'source' holds #N/A"),
        ("colour,label\nred,0\n#REF!,1\nred,1\n", "line 3: column 'colour' holds #REF!"),
        ("w,label\n" + "".join(f"{n} kg,{n % 2}\n" for n in range(30)), "line 2: column 'w' holds '0 kg'"),
        (
            "a,label\n" + "".join(f"{n}.5,0\n" for n in range(30)) + "unknown,1\n" * 9,
            "line 32: .*data.missing",
        ),
        ("a,label\n1,\n2,\n", "has no value in any row"),
        (CLEAN + "4,5,cat?\n", "line 5: the label 'cat\\?' may be a class, or 'cat'"),
        (CLEAN + "4,5,*dog\n", "line 5: .*stray mark"),
        ("a,label\n1,sea-cow\n2,sea-cow\n3,sea cow\n", "line 4: .*stray mark"),
        ("a,label\n" + "1,cat\n" * 10 + "2,cat-\n", "line 12: .*stray mark"),
        (CLEAN.replace(",kind", ""), "line 1: has 2 names for 3 columns"),
        (CLEAN.replace("kind", ""), "line 1: has 2 names for 3 columns"),
        (CLEAN + "9,999,Sum\n", "line 5: .*looks like totals"),
        (",a,label\n0,5,1\n1,6,0\nTotal,99,7\n\nSource: our survey\n", "line 4: .*looks like totals"),
        (CLEAN.replace("cat", "#DIV/0!"), "line 2: the label is #DIV/0!"),
    ],
)
def test_doubt_is_reported_with_its_line(read, content, message):
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    "labels",
    [
        ["#ff0000", "blue", "#00ff00"],
        ["#f00", "#0f0"],
        ["ward # 0", "ward # 1"],
        ["sum", "max", "sum"],
        ["+", "-", "0", "+"],
        ["a+", "a", "a-", "c#", "c++", "<=5", ">5", "1.5x", "15x"],
    ],
)
@pytest.mark.parametrize("layout", ["{},{},{}\n", "{1},{2},{0}\n"])
def test_labels_may_look_like_comments_or_totals(read, labels, layout):
    rows = [("label", "a", "b"), *((label, 5, 6) for label in labels)]
    assert read("".join(layout.format(*row) for row in rows)).y.tolist() == labels


def test_ids_and_names_may_look_like_comments(read):
    samples = read("#id,a,label\n#1001,1,x\n1002,2,y\n% off,3,x\nFlat # 4,4,y\n", ignore="#id")
    assert samples.x.tolist() == [[1], [2], [3], [4]]
    for name in ("% fat", "# of rooms"):
        samples = read(f"{name},label,age\n1,0,30\n2,1,40\n")
        assert (samples.columns, samples.y.tolist()) == ((name, "age"), [0, 1])


def test_settings_settle_the_doubt(read):
    assert read("a;b\n1,234;x\n", decimal=",").x.tolist() == [[1.234]]
    assert read("a;b\n1,234;x\n", decimal=".").x.tolist() == [[1234]]
    assert len(read("0,1,2\n5,6,0\n", header=True)) == 1
    assert len(read("0,1,2\n5,6,0\n", header=False)) == 2
    assert read(CLEAN.replace(",kind", ""), header=False).y.tolist() == Y
    samples = read(CLEAN, label="Width", ignore=[3])
    assert (samples.columns, samples.y.tolist()) == (("length",), [1200, 7, 8])
    with pytest.raises(InputError, match=r"data\.label: .*Did you mean 'kind'"):
        read(CLEAN, label="knid")


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([*'\n\n\n,,,;\t "#%.-', "1", "25", "0.5", "a", "label", "nan"]), max_size=40))
def test_any_text_is_read_or_refused(read, pieces):
    with contextlib.suppress(InputError):
        samples = read("".join(pieces))
        assert samples.x.shape == (len(samples.y), len(samples.columns))


def test_declared_classes_are_no_slips(read):
    assert read("a,label\n1,A*\n2,A\n3,A\n", classes=["A*", "A"]).y.tolist() == ["a*", "a", "a"]
    assert read("a,label\n1,NA\n2,EU\n3,?\n", classes=["EU", "NA"]).y.tolist() == ["na", "eu"]


def test_a_short_row_of_missing_values_is_no_title(read):
    samples = read("NA,,cat\n5,6,dog\n7,8,cat\n")
    np.testing.assert_equal(samples.x, [[np.nan, np.nan], [5, 6], [7, 8]])


@pytest.mark.parametrize("header", ["", "buying,doors,verdict\n"])
def test_a_table_of_nothing_but_text(read, header):
    samples = read(header + "low,2,good\nhigh,5more,bad\nlow,5more,good\nhigh,two,bad\nlow,two,bad\n")
    assert len(samples) == 5 and list(samples.categories.values()) == [("high", "low"), ("2", "5more", "two")]


def test_missing_values_and_categories(read):
    samples = read("a;b;label\n1,5;Red;0\n?;NA;1\n;red;0\nNone;blue;1\n-999,0;none;0\n", missing=-999)
    np.testing.assert_equal(samples.x.T, [[1.5, *[np.nan] * 4], [2, np.nan, 2, 0, 1]])
    assert samples.categories == {"b": ("blue", "none", "red")}
    assert read("a,label\n1,0\n2,None\n3,-999.0\n5,1\n", missing=-999).y.tolist() == [0, 1]
    assert read("a,label\n12.5%,0\n50%,1\n").x.tolist() == [[0.125], [0.5]]
    assert read("a,label\n3,0\n1,1\n", categorical="A").categories == {"a": ("1", "3")}


RANDOM = np.random.default_rng(0)
SHUFFLED, SPARSE = RANDOM.permutation(40), RANDOM.choice(10**6, 40, replace=False)


@pytest.mark.parametrize(
    ("title", "cells", "reason"),
    [
        ("n", range(1, 41), "row number"),
        ("n", SHUFFLED, "row number"),
        ("Row", SPARSE, "row number"),
        (None, np.sort(SPARSE), "row number"),
        ("PassengerId", SPARSE, "id"),
        ("store_id", SHUFFLED % 3, "id"),
        ("name", [f"Ann {n}th" for n in SPARSE], "text"),
        ("ticket", [n if n % 4 else f"PC {n}" for n in SPARSE], "text"),
        ("X", np.sort(SPARSE), "row number"),
        ("...1", np.sort(SPARSE), "row number"),
        ("PATIENTID", SPARSE, "row number"),
        ("animal", range(1001, 1041), "row number"),
        ("level_0", SPARSE, "row number"),
        ("cases", SPARSE, None),
        ("age", range(20, 60), None),
        ("time (s)", range(40), None),
        (None, range(1980, 2020), None),
        ("area", np.sort(SPARSE), None),
        ("price_index", SPARSE, None),
        ("lipid", SPARSE, None),
        (None, SPARSE, None),
        ("index", SHUFFLED / 7, None),
    ],
)
def test_ids_and_free_text_are_no_inputs(read, title, cells, reason):
    text = f"{title},b,label\n" * bool(title) + "".join(f"{c},{n % 3},{n % 2}\n" for n, c in enumerate(cells))
    assert list(read(text).unfit.values()) == [reason] * bool(reason)
    assert not read(text, **{"categorical" if reason == "text" else "numeric": 1}).unfit


BODY = np.column_stack([RANDOM.normal(50, 9, 30).round(1), RANDOM.integers(0, 99, 30), np.arange(30) % 2])


def lines(rows, label=None):
    return "".join(
        f"{a:.2f},{b:.2f},{f'{c:g}' if label is None else label}\n" for a, b, c in np.atleast_2d(rows)
    )


@pytest.mark.parametrize(
    "text",
    [
        lines(BODY) + lines(BODY.sum(0)),
        lines(BODY) + lines(BODY.mean(0)),
        lines(BODY) + lines(BODY.sum(0), label=1),
        lines(BODY) + lines(BODY.mean(0), label="Mittel"),
        lines(BODY) + lines(BODY.sum(0), label=""),
        lines(BODY) + lines(BODY.sum(0)) + lines(BODY.mean(0)) + lines(BODY.var(0), label="Varianz"),
        lines(BODY) + lines(np.median(BODY, 0), label="Median"),
        lines(BODY) + f"Gesamt,{BODY[:, 1].sum():g},15\n",
        lines(BODY.sum(0)) + lines(BODY),
        "".join(lines(part) + lines(part.sum(0), "Zwischen") for part in np.split(BODY, 2))
        + lines(BODY.sum(0)),
        "".join(lines(part) + lines(part.mean(0)) for part in np.split(BODY, 2)),
        lines(BODY[:9]) + lines(BODY.mean(0), label="Mittel") + lines(BODY[9:]),
        lines(BODY[:9]) + lines(BODY.sum(0)) + lines(BODY[9:]),
        lines(BODY) + "30,30,count\n" + lines(np.quantile(BODY, 0.25, 0), label="lower quartile"),
    ],
    ids=range(14),
)
def test_totals_are_left_out_and_named_whatever_they_are_called(read, text, caplog):
    samples = read("a,b,label\n" + text)
    np.testing.assert_allclose(np.column_stack([samples.x, samples.y]), BODY)
    assert "left out: totals" in caplog.text


@pytest.mark.parametrize(("columns", "top"), [(1, 100), (2, 3), (2, 6), (4, 2), (40, 2)])
def test_a_sample_that_happens_to_be_average_stays(read, columns, top):
    for seed in range(10):
        rows = np.random.default_rng(seed).integers(0, top, (25, columns))
        text = "".join(",".join(map(str, row)) + f",{n % 2}\n" for n, row in enumerate(rows))
        assert len(read(text, header=False)) == 25


@pytest.mark.parametrize("statistic", [np.mean, np.max, np.median])
def test_a_rare_class_in_the_last_row_is_no_total_for_one_number_that_fits(read, statistic):
    text = "".join(
        f"{a:.1f},{b:.0f},{'xy'[int(c)]}\n" for a, b, c in np.vstack([BODY, np.add(BODY, [0.3, 7, 0])])
    )
    assert read(f"a,b,label\n{text}41.7,{statistic([BODY[:, 1], BODY[:, 1] + 7]):.0f},rare\n").y[-1] == "rare"


@pytest.mark.parametrize("decimals", [0, 2])
def test_a_sample_that_is_average_in_columns_that_move_together_stays(read, decimals):
    rows = (RANDOM.normal(50, 5, (90, 1)) + RANDOM.normal(0, 0.3 / 10**decimals, (90, 6))).round(decimals)
    rows[40] = rows[:40].mean(axis=0).round(decimals)
    text = "".join(",".join(map(str, row)) + f",{'xy'[n % 2]}\n" for n, row in enumerate(rows))
    assert len(read(text)) == 90


def test_average_may_be_a_category_and_an_id_may_have_a_letter(read):
    text = "".join(f"{n},{n % 7},{['poor', 'average'][n % 2]},x,{n % 3}\n" for n in range(30))
    samples = read(f"id,a,rating,make,label\n{text}30b,1,average,y,2\n")
    assert (len(samples), samples.unfit) == (31, {"id": "id"})


def test_the_middle_of_evenly_spaced_samples_is_no_average(read):
    assert len(read("x,y\n" + "".join(f"{x:.6f},{2 * x + 1:.6f}\n" for x in np.linspace(0, 1, 41)))) == 41


@pytest.mark.parametrize("error", ["#NV", "#¡DIV/0!", "#N/D", "######"])
def test_an_error_in_any_language_is_no_class_and_no_category(read, error):
    for row in (f"2,red,{error}", f"2,{error},x"):
        with pytest.raises(InputError, match=r"line 4: .*a spreadsheet's error"):
            read(f"a,colour,label\n1,red,x\n5,blue,y\n{row}\n")


@pytest.mark.parametrize(
    ("name", "given", "is_guess"),
    [("kind", {}, True), ("kind", {"label": "kind"}, False), ("Class", {}, False)],
)
def test_a_label_that_is_only_guessed_is_named(tmp_path, caplog, name, given, is_guess):
    (path := tmp_path / "t.csv").write_text(CLEAN.replace("kind", name))
    assert read_table(path, DataSettings(path=str(path), **given)).y.tolist() == Y
    assert ("last column, 'kind'" in caplog.text) == is_guess
