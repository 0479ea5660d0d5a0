"""AdamW with the same bits on every machine."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import _native
from .._arrays import Call, is_dtensor
from .._errors import BadType, BadValue, Unsupported
from . import _main_grad
from ._fp8_weight import is_stored

_MOMENTS = ("exp_avg", "exp_avg_sq")
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_OPTIONS = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": True,
}
"""The rest of a group of PyTorch's, so that each optimizer can load the other's state."""


def _settings(group: Mapping[str, Any]) -> tuple[float, tuple[float, float], float, float]:
    """The engine's arguments. A group can change at any time, so each step checks it."""
    for name in ("amsgrad", "differentiable"):
        if group.get(name):
            raise Unsupported(f"AdamW supports only {name}=False")
    rate, eps, decay = (float(group[name]) for name in ("lr", "eps", "weight_decay"))
    betas = [float(beta) for beta in group["betas"]]
    if not (rate >= 0 and eps >= 0 and decay >= 0):
        raise BadValue(f"lr, eps and weight_decay are {rate}, {eps}, {decay}; expected 0 or more")
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise BadValue(f"betas is {betas}; expected two numbers in [0, 1)")
    if decay and not group.get("decoupled_weight_decay", True):
        raise Unsupported("AdamW supports only decoupled_weight_decay=True")
    return rate, (betas[0], betas[1]), eps, decay


def _check(parameter: Any) -> None:
    if parameter.grad.layout != torch.strided:
        raise Unsupported("AdamW takes no sparse gradient")
    if parameter.is_complex():
        raise Unsupported("AdamW takes no complex gradient")
    if parameter.dtype not in _TYPES:
        raise BadType(f"a parameter is {parameter.dtype}; expected float32, bfloat16 or float16")
    if is_dtensor(parameter) and any(each.is_partial() for each in parameter.placements):
        raise Unsupported("AdamW takes no DTensor parameter that is a partial sum")
    if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Unsupported("AdamW cannot be captured in a CUDA graph")


def _local(tensor: Any, parameter: Any) -> Any:
    """The part that lies with this rank's shard of the parameter."""
    if not (is_dtensor(tensor) and is_dtensor(parameter)):
        return tensor
    return tensor.redistribute(parameter.device_mesh, parameter.placements).to_local()


def _placed_as(parameter: Any, local: torch.Tensor) -> Any:
    if not is_dtensor(parameter):
        return local
    from torch.distributed.tensor import DTensor

    shape, mesh = parameter.shape, parameter.device_mesh
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, parameter.placements, shape=shape, stride=stride)


def _count(steps: int) -> torch.Tensor:
    return torch.tensor(steps, dtype=torch.float32, device="cpu")


class AdamW(torch.optim.Optimizer):
    """PyTorch's AdamW. Moments are f32, and a 16-bit or FP8 parameter has an f32 `master_param`.

    `foreach`, `fused` and `capturable` have no effect. `amsgrad` and `differentiable` are refused.
    """

    _keeps_master_weights = True

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, **_OPTIONS}
        defaults.update(amsgrad=amsgrad, maximize=maximize, differentiable=differentiable)
        defaults.update(foreach=foreach, capturable=capturable, fused=fused)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _settings({**self.defaults, **param_group})
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        # Whatever is refused is refused before any parameter has changed.
        work = []
        for group in self.param_groups:
            settings = _settings(group)
            for parameter in group["params"]:
                _main_grad.check_handed_over(parameter)
                if parameter.grad is not None:
                    _check(parameter)
                    work.append((parameter, group.get("maximize", False), settings))
        for each in work:
            self._step(*each)
        return loss

    def _step(self, parameter: torch.Tensor, maximize: bool, settings: tuple[Any, ...]) -> None:
        state = self.state[parameter]
        weight, gradient = _local(parameter, parameter), _local(parameter.grad, parameter)
        call, steps = Call(weight), int(state.get("step", 0))
        if is_stored(parameter):
            weight = parameter.unrounded(state.get("master_param"))
        elif "master_param" in state:
            master = _local(state["master_param"], parameter)
            # An element that was set since the last step starts afresh from there.
            weight = torch.where(master.to(weight.dtype) == weight, master, weight)
        moments = [
            _local(state[name], parameter)
            if state
            else torch.zeros_like(weight, dtype=torch.float32)
            for name in _MOMENTS
        ]
        results = _native.adamw(
            call.take(weight),
            call.take(-gradient if maximize else gradient),
            [call.take(each) for each in moments],
            steps,
            *settings,
        )
        weight, *moments = (_placed_as(parameter, call.give(each)) for each in results)
        parameter.copy_(weight)
        state.update(zip(_MOMENTS, moments, strict=True), step=_count(steps + 1))
        if parameter.dtype != torch.float32 or is_stored(parameter):
            state["master_param"] = weight

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # PyTorch would round the state to each parameter's type. So we carry it past, from after
        # the caller's last pre-hook to before the first post-hook.
        saved: list[dict[str, Any]] = []

        def take_out(_: object, given: dict[str, Any]) -> dict[str, Any]:
            for group in given["param_groups"]:
                _settings(group)
                saved.extend(given["state"].get(index, {}) for index in group["params"])
            for state in filter(None, saved):
                if missing := [name for name in ("step", *_MOMENTS) if name not in state]:
                    raise BadValue(f"the state is not an AdamW's: it lacks {', '.join(missing)}")
            return {"state": {}, "param_groups": [_OPTIONS | g for g in given["param_groups"]]}

        def put_back(_: object) -> None:
            own = (parameter for group in self.param_groups for parameter in group["params"])
            for parameter, state in zip(own, saved, strict=True):
                if state:
                    self.state[parameter] = {
                        name: state[name].to(parameter.device, torch.float32, copy=True)
                        for name in (*_MOMENTS, "master_param")
                        if name in state
                    } | {"step": _count(int(state["step"]))}

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)
