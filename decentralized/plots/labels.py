"""What the plots and the report call a metric, and the colour that they give a run."""

from collections.abc import Iterable
from typing import Literal

from decentralized.records.run import Run

Unit = Literal["percent", "bytes", "seconds", "plain"]

# Okabe and Ito's colours, which stay distinct to colour-blind eyes, and then some of Tol's.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#999933", "#882255")

SCORES = ("accuracy", "reward", "loss", "train_loss")  # what says how a run went, most telling first

_TITLES = {
    "accuracy": "Accuracy",
    "reward": "Reward",
    "loss": "Evaluation loss",
    "train_loss": "Training loss",
    "disagreement": "Disagreement with neighbours",
    "bytes_sent": "Bytes sent per node",
    "bytes_values": "Bytes of values",
    "bytes_indices": "Bytes of indices",
    "bytes_overhead": "Bytes of overhead",
    "bytes_metadata": "Bytes of indices and overhead",
    "change_mean": "Change per round, mean",
    "change_std": "Change per round, spread",
    "neighbours": "Nodes heard from",
}

# What a node logs about its own working. None of it says how good the model is.
DIAGNOSTICS = (
    *(metric for metric in _TITLES if metric not in SCORES),
    *("update_norm", "agreement", "mask_overlap", "trained", "samples"),
    *("lr", "gradient_norm", "replay_loss", "best_round", "personal_alpha"),
    *("unclipped_norm", "noise", "epsilon"),
    *("leakage", "token_recovery", "rare_token_recovery", "chance_recovery", "withheld"),
    *(f"seconds_{phase}" for phase in ("train", "protect", "encode", "send", "receive", "mix", "between")),
)


_MORE_TITLES = {
    "update_norm": "Size of the update",
    "gradient_norm": "Size of the gradient",
    "unclipped_norm": "Size of the update before clipping",
    "agreement": "Agreement of the updates",
    "trained": "Part of the nodes that trained",
    "lr": "Learning rate",
    "personal_alpha": "Weight of the personal model",
    "epsilon": "Privacy spent (ε)",
    "seconds_train": "Time per round: training",
    "seconds_protect": "Time per round: clipping and noise",
    "seconds_encode": "Time per round: encoding",
    "seconds_send": "Time per round: sending",
    "seconds_receive": "Time per round: waiting and receiving",
    "seconds_mix": "Time per round: mixing",
    "seconds_between": "Time between rounds",
}


def title(metric: str) -> str:
    """In words: `validation_loss` becomes "Validation loss"."""
    words = metric.replace("_", " ").strip() or metric
    return _TITLES.get(metric) or _MORE_TITLES.get(metric) or words[:1].upper() + words[1:]


def unit(metric: str, runs: Iterable[Run]) -> Unit:
    if metric.endswith("accuracy"):  # a user's own loop may log it in percent already
        columns = (
            node.columns[metric] for run in runs for node in run.nodes.values() if metric in node.columns
        )
        return "plain" if any((column > 1).any() for column in columns) else "percent"
    return "bytes" if metric.startswith("bytes_") else "seconds" if metric.startswith("seconds_") else "plain"


def in_order(metrics: Iterable[str]) -> list[str]:
    """The scores, then the user's own metrics, then the diagnostics. Time is an axis, and left out."""
    present = dict.fromkeys(metrics)
    own = [metric for metric in present if metric not in (*SCORES, *DIAGNOSTICS, "time")]
    return [metric for metric in (*SCORES, *own, *DIAGNOSTICS) if metric in present]


def scores(metrics: Iterable[str]) -> list[str]:
    """Those that say how a run went, most telling first: the usual ones, or else the user's own."""
    candidates = [metric for metric in in_order(metrics) if metric not in DIAGNOSTICS]
    return [metric for metric in candidates if metric in SCORES] or candidates


def colour(position: int) -> str:
    return COLOURS[position % len(COLOURS)]


def shorten(text: str, width: int) -> str:
    """One printable line. It loses its middle, since similar names differ at their ends."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-(width // 2) :]}"
