"""One day in a home, as a Gymnasium environment."""

from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from pydantic import PositiveInt

from decentralized.errors import InputError
from decentralized.settings import Settings
from decentralized.tasks.rl.home.days import HOURS, Days, read_profile, synthetic
from decentralized.tasks.rl.home.devices import (
    BATTERY_KW,
    CAR_KW,
    DEPARTURE,
    HEAT_PUMP_KW,
    Devices,
    Penalties,
    usual_kw,
)

LIMIT = 100.0  # of a scaled observation


class HomeOptions(Settings):
    """The [env.options] table of a home."""

    profile: str | None = None
    """A table of the home's own hourly measurements, in whose path `{node}` stands for the node's id."""
    days: PositiveInt | None = None
    """How many of its training days a home may use, drawn at random; by default all."""
    penalties: Penalties = Penalties()
    """What discomfort and neglect cost."""

    def all_days(self, seed: int, node: int) -> Days:
        if self.profile is None:
            return synthetic(seed, node)
        return read_profile(Path(self.profile.replace("{node}", str(node))))

    def split(self, seed: int, node: int) -> tuple[Days, Days]:
        """The days to train on, and the held-out days."""
        known = self.all_days(seed, node)
        training, held_out = known.part(held_out=False), known.part(held_out=True)
        if self.days is None:
            return training, held_out
        if self.days > len(training.values):
            raise InputError(
                f"env.options.days: is {self.days}, but home {node} has only {len(training.values)} days "
                f"to train on ({known.source})"
            )
        draw = np.random.default_rng(np.random.SeedSequence([seed, node], spawn_key=(0,)))
        return Days(draw.choice(training.values, self.days, replace=False), known.source), held_out


class Weather(NamedTuple):
    price: float
    solar: float
    load: float
    outdoor: float


class Home(gymnasium.Env):
    """An action is (start the washer, [heat pump, car, battery]), the three from -1 to 1.

    -1 cools, leaves the car alone and discharges; 1 heats and charges, all at full power. A device that
    is full, empty or away takes only what it can. `reset(seed=n)` starts day n.
    """

    def __init__(self, days: Days, penalties: Penalties | None = None) -> None:
        self.metadata = {"render_modes": [], "about": days.source, "episodes": len(days.values)}
        self.action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (3,))])
        self.observation_space = spaces.Box(-LIMIT, LIMIT, (HOURS + 8,))
        self._days, self._penalties = days.values, penalties or Penalties()

    @property
    def weather(self) -> Weather:
        return self._day[min(self.state.hour, HOURS - 1)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        day = self.np_random.integers(len(self._days)) if seed is None else seed % len(self._days)
        self._day = [Weather(*hour) for hour in self._days[day].tolist()]
        self.state = Devices()
        return self._observe(), {"action_limits": self._limits()}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        state, weather = self.state, self.weather
        heat, car, battery = (min(1.0, max(-1.0, level)) for level in np.asarray(action[1]).tolist())
        power = {
            "washer_kw": state.wash(bool(action[0])),
            "heat_pump_kw": state.heat(heat * HEAT_PUMP_KW, weather.outdoor),
            "car_kw": state.charge_car((car + 1) / 2 * CAR_KW),
            "battery_kw": state.charge_battery(battery * BATTERY_KW),
        }
        cost = weather.price * (weather.load - weather.solar + sum(power.values()))
        reward = -cost - state.nuisance(self._penalties, washing=power["washer_kw"] > 0)
        info = {**weather._asdict(), **power, **vars(state), "cost": cost}
        usual = weather.load - weather.solar + usual_kw(state.hour, weather.outdoor)
        info["reward_baseline"] = -weather.price * usual  # the weather's doing, and far more than an action's
        state.hour += 1
        info["action_limits"] = self._limits()
        return self._observe(), reward, state.hour == HOURS, False, info

    def _limits(self) -> tuple[list[float], list[float]]:
        lowest, highest = self.state.battery_limits()
        car = 2 * self.state.car_limit() / CAR_KW - 1
        return [-1.0, -1.0, lowest / BATTERY_KW], [1.0, car, highest / BATTERY_KW]

    def _observe(self) -> np.ndarray:
        """The hour, one-hot, and the rest scaled to about -1 to 1, alike in every home."""
        state, weather = self.state, self.weather
        observation = np.zeros(HOURS + 8, np.float32)
        observation[state.hour % HOURS] = 1
        observation[HOURS:] = (
            (weather.price - 0.2) / 0.1,
            weather.solar / 2,
            weather.load / 2,
            state.washed - 1,
            (state.indoor - 23) / 4,
            (weather.outdoor - 15) / 8,
            4 * (1 - state.car) * (state.hour < DEPARTURE),
            2 * state.battery - 1,
        )
        return observation.clip(-LIMIT, LIMIT)
