import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from decentralized.errors import InputError
from decentralized.tasks.rl.home.days import Days, synthetic
from decentralized.tasks.rl.home.devices import Penalties
from decentralized.tasks.rl.home.env import Home, HomeOptions


def home(price=0.0, solar=0.0, load=0.0, outdoor=23.0, **penalties):
    env = Home(Days(np.tile([price, solar, load, outdoor], (1, 24, 1)), "flat"), Penalties(**penalties))
    env.reset(seed=0)
    return env


def step(env, wash=0, heat=0.0, car=-1.0, battery=0.0):
    _, reward, _, _, info = env.step((wash, np.array([heat, car, battery])))
    return {**info, "reward": reward}


def test_it_passes_gymnasiums_checker():
    check_env(Home(synthetic(0, 0)), skip_render_check=True)


def test_one_hour_worked_out_by_hand():
    hour = step(home(price=0.2, solar=1, load=0.5, outdoor=3), wash=1, heat=0.2, car=0, battery=0.5)
    assert hour["indoor"] == pytest.approx(18.5)  # 0.7 · 23 + 0.3 · (3 + 10 · 0.5)
    assert hour["car"] == pytest.approx(0.625)  # 12 + 3 of 24 kWh
    assert hour["battery"] == pytest.approx(0.378125)  # 1.28 + 0.95 · 1.2 of 6.4 kWh
    assert hour["cost"] == pytest.approx(0.98)  # 0.2 · (0.5 − 1 + 0.7 + 0.5 + 3 + 1.2)
    assert hour["reward"] == pytest.approx(-1.498)  # and 0.005 · 10² + 0.008 · 1.5²


def test_cooling_costs_too_and_export_is_paid():
    hour = step(home(price=0.1, solar=3, outdoor=45), heat=-0.2)
    assert hour["indoor"] == pytest.approx(28.1)
    assert hour["reward"] == pytest.approx(0.25 - 0.008 * 2.1**2)


def test_an_idle_day_pays_for_the_car_at_eight_and_the_washing_at_midnight():
    env = home()
    assert [step(env)["reward"] for _ in range(24)] == pytest.approx([0] * 7 + [-3] + [0] * 15 + [-0.6])


@pytest.mark.parametrize(
    ("start", "penalty"), [(8, 0.005 * (4 + 1)), (10, 0), (18, 0), (19, 0.005), (23, 0.005 * 16 + 0.15)]
)
def test_the_washer_runs_two_hours_once(start, penalty):
    env = home(car=0)
    day = [step(env, wash=hour == start or hour > start + 3) for hour in range(24)]
    assert [hour["hour"] for hour in day if hour["washer_kw"]] == [*range(start, min(start + 2, 24))]
    assert sum(hour["reward"] for hour in day) == pytest.approx(-penalty)


def test_the_car_takes_nothing_when_it_is_full_or_away():
    env = home()
    assert [step(env, car=level)["car_kw"] for level in (1, 0, 1, 1)] == [6, 3, 3, 0]
    env = home()
    assert [step(env, car=1 if hour >= 7 else -1)["car_kw"] for hour in range(10)][6:] == [0, 6, 0, 0]


def test_the_battery_loses_a_twentieth_each_way():
    env = home()
    drawn = [step(env, battery=level)["battery_kw"] for level in (-1, -1, 1, 1, 1, 1, -1, -1, -1)]
    assert drawn == pytest.approx([-1.216, 0, 2.4, 2.4, 6.4 / 0.95 - 4.8, 0, -2.4, -2.4, 4.8 - 6.4 * 0.95])


@given(st.integers(0, 1000))
def test_any_day_stays_in_bounds_and_ends_after_24_steps(seed):
    env, random = Home(synthetic(seed, 0)), np.random.default_rng(seed)
    env.reset(seed=seed)
    for hour in range(24):
        seen, _, over, _, info = env.step((random.integers(2), random.normal(0, 2, 3)))
        assert seen in env.observation_space and over == (hour == 23)
        assert (
            -1e-9 <= info["battery"] <= 1 + 1e-9 and info["car"] <= 1 + 1e-9 and info["heat_pump_kw"] <= 2.5
        )


def test_charging_and_washing_pay_at_the_default_penalties():
    def day(wash, car):
        env = home(price=0.2)
        return sum(step(env, wash=wash and hour == 12, car=car)["reward"] for hour in range(24))

    assert day(wash=True, car=1) > max(day(wash=False, car=1), day(wash=True, car=-1))


def test_letting_the_house_cool_before_midnight_does_not_pay():
    def day(last):
        env = home(price=0.2, outdoor=5)
        return sum(step(env, heat=0.6 if hour < 23 else last)["reward"] for hour in range(24))  # holds 20 °C

    assert day(last=0.6) > max(day(last=0.3), day(last=0))


@given(st.integers(0, 1000))
def test_no_action_changes_the_baseline_and_the_limits_are_what_the_devices_take(seed):
    days, random = synthetic(seed, 0), np.random.default_rng(seed)
    busy, idle = Home(days), Home(days)
    limits = busy.reset(seed=seed)[1]["action_limits"]
    idle.reset(seed=seed)
    for wanted in random.uniform(-1, 1, (24, 3)):
        hour, (_, car, battery) = step(busy, 1, *wanted), wanted.clip(*limits)
        assert hour["reward_baseline"] == step(idle)["reward_baseline"]
        assert (hour["car_kw"], hour["battery_kw"]) == pytest.approx((3 * (car + 1), 2.4 * battery), abs=1e-9)
        limits = hour["action_limits"]


def test_the_baseline_is_the_bill_of_a_home_that_just_meets_its_needs():
    env = home(price=0.2, solar=1, load=0.5, outdoor=5)
    day = [step(env, heat=0.6, car=-0.5) for _ in range(24)]  # 1.5 kW each: 20 °C, and a full car at eight
    assert [hour["reward_baseline"] for hour in day] == pytest.approx([-hour["cost"] for hour in day])


def test_a_home_with_few_days_keeps_all_its_held_out_days():
    (every, held_out), (few, same) = (HomeOptions(days=days).split(0, 1) for days in (None, 3))
    chosen = {day.tobytes() for day in few.values}
    assert len(chosen) == 3 and chosen < {day.tobytes() for day in every.values}
    assert np.array_equal(held_out.values, same.values)
    with pytest.raises(InputError, match=r"env\.options\.days: is 293, but home 1 has only 292"):
        HomeOptions(days=293).split(0, 1)


def test_homes_differ_in_everything_and_no_held_out_day_is_trained_on():
    means = np.array([synthetic(0, node).values.mean(axis=(0, 1)) for node in range(8)])
    assert (np.ptp(means, axis=0) > 0.15 * means.mean(axis=0)).all()
    train, test = ({day.tobytes() for day in synthetic(0, 0).part(held).values} for held in (False, True))
    assert (len(train), len(test), train & test) == (292, 73, set())
