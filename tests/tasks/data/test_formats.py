import gzip
import re
import zipfile
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlwt

from decentralized.errors import InputError
from decentralized.tasks.data import formats, sources
from decentralized.tasks.data.settings import DataSettings

FRAME = pd.DataFrame({"Size": [0.1, None, 1 / 8], "Colour": ["red", "blue", None], "label": [1, 0, 1]})


def read(path, **keys):
    return sources.load(DataSettings(path=path, test_fraction=0, **keys), node=0, nodes=1, seed=0)[0]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "name",
    [
        "t.data",
        "t.DAT",
        "t.test",
        "t.csv.gz",
        "t.data.bz2",
        "t.xz",
        "t.csv.zst",
        "t.zip",
        "t.xlsx",
        "t.ods",
        "t.parquet",
    ],
)
def test_every_format_gives_the_same_samples(tmp_path, name):
    write = {
        "t.xlsx": FRAME.to_excel,
        "t.ods": partial(FRAME.to_excel, engine="odf"),
        "t.parquet": FRAME.to_parquet,
    }.get(name, FRAME.to_csv)
    write(tmp_path / name)
    samples = read(tmp_path / name)
    np.testing.assert_equal(samples.x, [[0.1, 1], [np.nan, 0], [0.125, np.nan]])
    assert (samples.columns, samples.y.tolist()) == (("size", "colour"), [1, 0, 1])
    assert samples.categories == {"colour": ("blue", "red")}


def test_a_workbook_may_have_titles_notes_and_other_sheets(tmp_path, caplog):
    table = [
        ["Our survey"],
        [],
        [None, "a", "label"],
        [None, 1.234, "x"],
        [None, 2, "y"],
        [],
        ["Source: our own"],
    ]
    path = workbook(tmp_path / "t.xlsx", about=[["b", "label"], [7, "z"]], rows=table)
    assert read(path).x.tolist() == [[1.234], [2]] and "'rows', and not 'about'" in caplog.text
    assert read(path, sheet="About").x.tolist() == [[7]]
    with pytest.raises(InputError, match=r"data\.sheet: .*Did you mean 'rows'"):
        read(path, sheet="row")
    with pytest.raises(InputError, match="line 3: column 'a' holds #ERROR!"):
        read(workbook(path, rows=[["a", "label"], [1, "x"], ["#DIV/0!", "y"]]))


def test_a_cell_that_is_merged_over_rows_holds_for_each(tmp_path):
    frame = pd.DataFrame(
        {"label": list("xxxyy"), "ward": list("nnsss"), "bed": range(5), "age": [7, 3, 9, 1, 4]}
    )
    frame.set_index(["label", "ward", "bed"]).to_excel(tmp_path / "t.xlsx", startrow=2, startcol=1)
    samples = read(tmp_path / "t.xlsx", ignore=["bed"])
    assert samples.y.tolist() == list("xxxyy")
    assert samples.x.tolist() == [[0, 7], [0, 3], [1, 9], [1, 1], [1, 4]]


def test_an_error_in_an_older_or_open_workbook_is_no_missing_value(tmp_path):
    rows = [["a", "label"], [1, "x"], [777, "y"]]
    book = xlwt.Workbook()
    sheet = book.add_sheet("rows")
    for (row, column), cell in np.ndenumerate(np.array(rows, object)):
        sheet.row(row).set_cell_error(column, "#DIV/0!") if cell == 777 else sheet.write(row, column, cell)
    book.save(tmp_path / "t.xls")

    pd.DataFrame(rows).to_excel(tmp_path / "clean.ods", engine="odf", header=False, index=False)
    # As LibreOffice saves a formula that failed.
    failed = b'<table:table-cell office:value-type="string" office:string-value=""><text:p>#DIV/0!<'
    with zipfile.ZipFile(tmp_path / "clean.ods") as clean, zipfile.ZipFile(tmp_path / "t.ods", "w") as out:
        for name in clean.namelist():
            out.writestr(name, re.sub(rb"<table:table-cell[^>]*><text:p>777<", failed, clean.read(name)))
    for name in ("t.xls", "t.ods"):
        with pytest.raises(InputError, match=r"line 3: column 'a' holds #.*a spreadsheet's error"):
            read(tmp_path / name)


def test_arff_says_which_numbers_are_categories(tmp_path):
    text = "@relation r\n@attribute a {1,2}\n@attribute b numeric\n@attribute c {x,y}\n@data\n1,2,x\n2,?,y\n"
    (tmp_path / "t.arff").write_text(text)
    assert read(tmp_path / "t.arff").categories == {"a": ("1", "2")}
    for row, cause in (("{0 1}", "line 8: is in the sparse form"), ("1,x", "line 8: has 2 cells")):
        (tmp_path / "t.arff").write_text(text + row)
        with pytest.raises(InputError, match=cause):
            read(tmp_path / "t.arff")


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".zip", ".xlsx", ".xls", ".parquet"])
def test_a_damaged_file_is_named(tmp_path, suffix):
    (path := tmp_path / f"t{suffix}").write_text("a,label\n1,2\n")
    with pytest.raises(InputError, match=rf"t\{suffix}: cannot (be read as|unpack)"):
        read(path)


def test_an_archive_holds_one_table_of_bounded_size(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        for name in ("train.csv", "test.csv", "__MACOSX/._test.csv"):
            archive.writestr(name, "a,label\n1,2\n")
    with pytest.raises(InputError, match="holds 2 files"):
        read(tmp_path / "t.zip")
    monkeypatch.setattr(formats, "MAX_BYTES", 1 << 20)
    (tmp_path / "t.gz").write_bytes(gzip.compress(b"1,2\n" * (1 << 20)))
    with pytest.raises(InputError, match="unpacks to more than the limit of 1 MiB"):
        read(tmp_path / "t.gz")
