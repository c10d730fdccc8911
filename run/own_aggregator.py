"""A mixing rule of one's own for `broadcast`.

decentralized run --set mixing.rule=run/own_aggregator.py:MultiKrum --set mixing.faulty=2
"""

from pydantic import PositiveInt

from decentralized import Aggregator


class MultiKrum(Aggregator):
    """Leave out the `faulty` nodes whose sums are furthest from those nearest to them."""

    class Settings(Aggregator.Settings):
        faulty: PositiveInt = 1

    def trust(self, heard):
        kept = max(1, len(heard.nodes) - self.settings.faulty)
        squares = [sorted(((heard.sums - row).numpy() ** 2).sum(1)) for row in heard.sums]
        scores = [sum(each[: kept - 1]) for each in squares]
        return [float(score <= sorted(scores)[kept - 1]) for score in scores]
