"""What is done to an update before anything reads it: the `[privacy]` table."""

from torch import Tensor

from decentralized.algorithms.hooks import Mean
from decentralized.algorithms.parts import Context, Part
from decentralized.algorithms.privacy.noise import Clip, Gate, Noise
from decentralized.algorithms.privacy.settings import PrivacySettings


def privacy_parts(settings: PrivacySettings, context: Context, x: Tensor) -> dict[str, Part]:
    """In the order in which they act: an audit sees the noise."""
    kinds: dict[str, type[Part]] = {}
    if settings.per_example:
        from decentralized.algorithms.privacy.examples import ExampleNoise  # Opacus takes a second to import

        kinds["noise"] = ExampleNoise
    elif settings.noisy:
        kinds["noise"] = Noise
    elif settings.clip:
        kinds["clip"] = Clip
    if settings.gated or settings.audit:
        kinds["gate"] = Gate
    if settings.hides_weights:
        kinds["seal"] = Seal
    return {name: kind(settings, context, x) for name, kind in kinds.items()}


class Seal(Part):
    """From the start on, the frozen parameters that the node serves are copies.

    The model's own may yet learn from the data, past noise and gate:
    a moving average of the weights, or the rows that an embedding with `max_norm` has looked up.
    """

    def meet(self, mean: Mean) -> None:
        model = self.context.model
        assert model
        model.seal()
