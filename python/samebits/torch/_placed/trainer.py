"""Keeps the Trainer of transformers from moving a placed model to a device of its own choice."""

import copy
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ..._arrays import is_placed
from ..._scopes import wrap
from . import memory


def _move_model(usual: Callable[..., None], trainer: Any, model: nn.Module, device: Any) -> None:
    if any(map(is_placed, model.parameters())) and not trainer.args.use_cpu:
        # Other Trainers share the arguments, and the state that gives an accelerator its device.
        device, kind = memory.device(), type(trainer.accelerator)
        trainer.args = copy.copy(trainer.args)
        vars(trainer.args).update(_setup_devices=device, _n_gpu=1)
        trainer.accelerator.__class__ = type(kind.__name__, (kind,), {"device": device})
    usual(trainer, model, device)


@functools.cache
def _wrap() -> None:
    wrap(sys.modules["transformers"].Trainer, "_move_model_to_device", _move_model)


def meet() -> None:
    if "transformers" in sys.modules and importlib.util.find_spec("accelerate"):
        _wrap()
