"""Each node's environment: the home, one of Gymnasium's, or the user's own."""

import hashlib
from collections.abc import Callable

import gymnasium
from gymnasium.wrappers import TimeLimit

from decentralized import usercode
from decentralized.errors import InputError
from decentralized.tasks.rl.home.env import Home, HomeOptions
from decentralized.tasks.rl.settings import HOME, EnvSettings

Make = Callable[[bool], gymnasium.Env]
"""`make(held_out)` gives a new environment, to be scored in or else to train in."""

MAX_STEPS = 1000  # for an environment with no limit of its own, so that an evaluation ends


def maker(settings: EnvSettings, *, node: int, nodes: int, seed: int) -> Make:
    """Reads the node's files now. The user's code runs only when an environment is made."""
    if settings.name == HOME:
        home = HomeOptions.parse(settings.options, "env.options")
        training, unseen = home.split(seed, node)

    def make(held_out: bool) -> gymnasium.Env:
        if settings.name == HOME:
            env: object = Home(unseen if held_out else training, home.penalties)
        elif usercode.is_reference(settings.name):
            function = usercode.load_function(settings.name, "env.name")
            offered = {"node": node, "nodes": nodes, "seed": seed, "held_out": held_out}
            env = usercode.bind(function, "env.name", offered, settings.options or {})()
        else:
            env = _registered(settings)
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"env.name: should give a gymnasium.Env, not {type(env).__name__}")
        if not env.observation_space.is_np_flattenable:
            raise InputError(
                f"env.name: observations need a fixed size, unlike {env.observation_space!s:.80}"
            )
        return TimeLimit(env, settings.max_steps or (env.spec and env.spec.max_episode_steps) or MAX_STEPS)

    return make


def facts_of(settings: EnvSettings, *, node: int, seed: int) -> dict[str, str]:
    """Of a home's own measurements. What any other environment reads is unknown."""
    if settings.name != HOME or not (home := HomeOptions.parse(settings.options, "env.options")).profile:
        return {}
    return {
        "the profile's fingerprint": hashlib.sha256(home.all_days(seed, node).values.tobytes()).hexdigest()[
            :16
        ]
    }


def _registered(settings: EnvSettings) -> gymnasium.Env:
    try:
        return gymnasium.make(settings.name, max_episode_steps=settings.max_steps, **settings.options or {})
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"env.name: {error}") from None
    except TypeError as error:
        if not settings.options:
            raise
        raise InputError(f"env.options: {str(error).partition(' was raised')[0]}") from None
