import numpy as np
import pytest

from decentralized.errors import InputError
from decentralized.tasks.rl.home.days import read_profile
from decentralized.tasks.rl.home.env import HomeOptions

ROWS = [f"2024-03-{1 + at // 24:02} {at % 24:02}:00,{at / 400},1.5,0.25,{at % 24 - 4}" for at in range(120)]
CLEAN = "\n".join(["time,price,solar,load,outdoor", *ROWS]) + "\n"
EXPECTED = np.reshape([[at / 400, 1.5, 0.25, at % 24 - 4] for at in range(120)], (5, 24, 4))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ",").encode("utf-8-sig"),
        CLEAN.replace("price,solar,load,outdoor", "Price (EUR/kWh),Solar kW,load_kw,Outdoor °C").encode(),
        CLEAN.replace(" 00:00", " 12:00 AM").replace(" 13:00", " 1:00:00 PM").encode(),
        CLEAN.replace(":00,", ":00:00+01:00,").replace(" ", "T").encode(),
        ("Our house\n\n" + CLEAN).encode(),
    ],
)
def test_a_profile_reads_alike_however_it_was_saved(tmp_path, content):
    (tmp_path / "home3.csv").write_bytes(content)
    days = HomeOptions(profile=str(tmp_path / "home{node}.csv")).all_days(seed=0, node=3)
    assert np.array_equal(days.values, EXPECTED) and days.source == "home3.csv"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("solar", "sun", "no column named solar"),
        ("time", "price", "more than one column named price"),
        (ROWS[2] + "\n", "", "line 4: is for '2024-03-01 03:00' where 02:00 is due"),
        ("01:00", "00:15", "line 3: is for"),
        (ROWS[-1], "", "has 119 rows"),
        (",0.0025,", ",85.3,", "line 3: price is 85.3, and should be from -5 to 5 per kWh"),
        (",0.0025,", ",,", "line 3: price has no value"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    (tmp_path / "home.csv").write_text(CLEAN.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_profile(tmp_path / "home.csv")
