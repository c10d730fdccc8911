"""Models and optimizers that Opacus has wrapped. It is slow to import, so these do not until they must."""

import importlib
import logging
import sys
from types import ModuleType
from typing import Any

from torch import nn


def import_opacus() -> ModuleType:
    """It would give the root logger a handler, and every message of ours would be printed twice."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        return importlib.import_module("opacus")
    finally:
        logging.root.removeHandler(placeholder)


def is_dp_optimizer(optimizer: Any) -> bool:
    opacus = sys.modules.get("opacus")
    return opacus is not None and isinstance(optimizer, opacus.optimizers.DPOptimizer)


def inner_optimizer(optimizer: Any) -> Any:
    """It steps once for each whole batch, however many parts a BatchMemoryManager has made of that."""
    return optimizer.original_optimizer if is_dp_optimizer(optimizer) else optimizer


def inner_model(model: nn.Module) -> nn.Module:
    """The wrapper would put `_module.` before every name."""
    opacus = sys.modules.get("opacus")
    is_wrapped = opacus is not None and isinstance(model, opacus.grad_sample.AbstractGradSampleModule)
    return model.get_submodule("_module") if is_wrapped else model
