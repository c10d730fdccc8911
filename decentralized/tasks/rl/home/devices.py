"""A home's four devices, and what their neglect costs."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat

from decentralized.settings import Settings
from decentralized.tasks.rl.home.days import HOURS

WASHER_KW, WASHER_HOURS, WASHER_WINDOW = 0.7, 2, (10, 20)
HEAT_PUMP_KW, INERTIA, DEGREES_PER_KW, COMFORT = 2.5, 0.7, 10.0, (20.0, 26.0)
CAR_KW, CAR_KWH, DEPARTURE = 6.0, 24.0, 8
BATTERY_KW, BATTERY_KWH, EFFICIENCY = 2.4, 6.4, 0.95


class Penalties(Settings):
    """What each nuisance counts for, in the currency of the prices."""

    timing: NonNegativeFloat = 0.005
    """Each hour, multiplies the squared hours by which a running washer is outside 10:00 to 20:00."""
    comfort: NonNegativeFloat = 0.008
    """Each hour, multiplies the squared degrees by which the house is outside 20 to 26 °C."""
    night: NonNegativeFloat = 0.07
    """At midnight, multiplies the degrees outside 20 to 26 °C, which the next day would have to make up."""
    car: NonNegativeFloat = 6.0
    """At 08:00, multiplies the empty share of the car's battery."""
    washer: NonNegativeFloat = 0.15
    """At midnight, multiplies the squared hours of washing that were not done."""


def usual_kw(hour: int, outdoor: float) -> float:
    """The need for heat, cooling and a full car, spread evenly. It does not depend on what any device did."""
    degrees = max(COMFORT[0] - outdoor, outdoor - COMFORT[1], 0.0)
    return degrees / DEGREES_PER_KW + (1 - Devices.car) * CAR_KWH / DEPARTURE * (hour < DEPARTURE)


@dataclass
class Devices:
    """Each device's method runs it for an hour, and returns the kW that it drew."""

    hour: int = 0
    washed: int = 0  # hours
    indoor: float = 23.0
    car: float = 0.5  # this and the next are shares of a full charge
    battery: float = 0.2

    def wash(self, start: bool) -> float:
        """Once started it runs to its end, and only once a day."""
        running = self.washed < WASHER_HOURS and (start or self.washed > 0)
        self.washed += running
        return WASHER_KW * running

    def heat(self, kw: float, outdoor: float) -> float:
        settles_at = outdoor + DEGREES_PER_KW * kw
        self.indoor = INERTIA * self.indoor + (1 - INERTIA) * settles_at
        return abs(kw)

    def charge_car(self, kw: float) -> float:
        kw = min(kw, self.car_limit())
        self.car += kw / CAR_KWH
        return kw

    def charge_battery(self, kw: float) -> float:
        """`kw` is at the meter, and negative for a discharge."""
        lowest, highest = self.battery_limits()
        kw = min(max(kw, lowest), highest)
        self.battery += (kw * EFFICIENCY if kw > 0 else kw / EFFICIENCY) / BATTERY_KWH
        return kw

    def car_limit(self) -> float:
        """The kW that would fill the car within the hour, or 0 once it has left."""
        return max(0.0, 1 - self.car) * CAR_KWH if self.hour < DEPARTURE else 0.0

    def battery_limits(self) -> tuple[float, float]:
        """The kW that would empty the battery within the hour, and those that would fill it."""
        stored = self.battery * BATTERY_KWH
        return -stored * EFFICIENCY, (BATTERY_KWH - stored) / EFFICIENCY

    def nuisance(self, weight: Penalties, washing: bool) -> float:
        """Of the hour that began at `hour`, once the devices have run."""
        untimely = max(WASHER_WINDOW[0] - self.hour, self.hour + 1 - WASHER_WINDOW[1], 0) * washing
        degrees = max(COMFORT[0] - self.indoor, self.indoor - COMFORT[1], 0.0)
        empty = (1 - self.car) * (self.hour + 1 == DEPARTURE)
        unwashed = (WASHER_HOURS - self.washed) * (self.hour + 1 == HOURS)
        return (
            weight.timing * untimely**2
            + weight.comfort * degrees**2
            + weight.night * degrees * (self.hour + 1 == HOURS)
            + weight.car * empty
            + weight.washer * unwashed**2
        )
