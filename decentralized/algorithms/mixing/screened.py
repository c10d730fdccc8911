"""The rule for skewed data under `broadcast`: leave out the nodes that do not follow the common model."""

import math
from statistics import median_low

import numpy as np

from decentralized.algorithms.mixing.aggregator import KEEP, Aggregator, Heard
from decentralized.algorithms.mixing.measures import Survey, survey
from decentralized.errors import InputError

OPENING = 24  # rounds in which a suspicion is enough
_MARGIN = 0.3  # of the nodes, by which a sign must win
_SPREAD = 3  # times the median deviation is one unit of lead, if that is more than chance gives
_FAR = 3  # times the median distance; a node beyond it is clipped
_NEAR = 1.5  # and one that is out must be within this to come back
_MOST_LEAD = 1.8  # there the weight is 0, and one unit lower it is whole
_CAUGHT = 1.4  # a node that usually leads by this, and is far, has captured something
_VICTIM = 0.1  # of the usual agreement
_SMOOTHING = 0.1  # of the lead, which an honest node has for a short while too


class Screened(Aggregator):
    """On skewed data an attacker can stay as near to the others as an honest node, so distance tells little.

    But the drift correction makes every honest node's sum follow the model's. So its gap is at a right angle
    to the model's motion, and it has the majority's sign in most coordinates. A node's lead is the cosine of
    that angle, in units of what honest nodes reach.

    A node that leads drags the model its own way, and is given less weight until it stops. One that lags and
    disagrees works against the others, and is left out. Flipped signs can capture a class in a few rounds,
    and then its honest owners are those who lag. So at first both sides of a dispute are left out, until it
    shows which of them follows the rest. If a leader is caught later, those that it has wronged come back.
    """

    class Settings(Aggregator.Settings):
        def check_nodes(self, nodes: int) -> None:
            if nodes == 2:
                raise InputError("mixing.rule = 'screened' needs 3 nodes or more: two have no majority")

    def trust(self, heard: Heard) -> list[float]:
        was_out, usual_lead, has_led = heard.notes.numpy().T[:3]
        found = survey(heard, max(2, math.ceil(_MARGIN * len(heard.nodes))))
        distance = found.distance / (median_low(found.distance) or 1.0)
        lead = _lead(found, heard, was_out == 0)
        usual_lead += _SMOOTHING * (lead - usual_lead)
        has_led[:] = leaders = (distance > _FAR) & ((has_led > 0) | (usual_lead > _CAUGHT))
        was_out[:] = is_out = _screen(found.agreement, lead, distance, was_out > 0, leaders, heard.round)
        trust = np.clip(_MOST_LEAD - usual_lead, 0, 1) * _FAR / np.maximum(distance, _FAR)
        return np.where(is_out, 0.0, trust).tolist()


def _lead(found: Survey, heard: Heard, trusted: np.ndarray) -> np.ndarray:
    trusted = trusted if trusted.any() else ~trusted
    cosines = (found.ahead - median_low(found.ahead[trusted])) / np.maximum(found.distance, 1e-30)
    chance = 1 / math.sqrt(min(heard.round, 1 / (1 - KEEP), len(heard.total) / _SPREAD**2))
    return cosines / max(chance, _SPREAD * median_low(np.abs(cosines[trusted])))


def _screen(
    agreement: np.ndarray,
    lead: np.ndarray,
    distance: np.ndarray,
    was_out: np.ndarray,
    leaders: np.ndarray,
    round: int,
) -> np.ndarray:
    """Who is left out, which is always a minority. It takes more to come back than to stay."""
    usual = median_low(agreement)
    agreement = agreement / usual if usual > 0 else np.ones_like(agreement)
    score = agreement + np.minimum(lead, 0) / 2  # about 1 if honest, and under −0.7 with flipped signs
    doubtful = (agreement < 0.5) | (lead < np.where(was_out, -0.4, -1.0))
    if round <= OPENING:
        is_out = doubtful & (round > 1)
    else:
        stays_out = was_out & ((score < -0.4) | (round > OPENING + 1) & (doubtful | (distance > _NEAR)))
        is_out = stays_out | (score < -1.2)  # the honest owner of a hard class may come near −0.5 for a while
        if leaders.any():  # those who lag and yet agree with most nodes are their victims
            is_out = leaders | (is_out & (agreement < _VICTIM))
    by_score = np.lexsort((score, ~is_out))
    is_out[by_score[(len(score) - 1) // 2 :]] = False
    return is_out
