"""AdamW with the same bits on every machine."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from .. import _cards, _native
from .._arrays import Call, is_dtensor
from .._errors import BadType, BadValue, Unsupported
from . import _captures, _main_grad
from ._fp8_weight import is_stored
from ._private import PLAIN

_Member: TypeAlias = tuple[Any, dict[str, Any]]
"""A parameter with its group."""
_MOMENTS = ("exp_avg", "exp_avg_sq")
_KEPT = (*_MOMENTS, "master_param")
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
    if any(getattr(it, "is_cuda", False) for it in (group["lr"], *group["betas"])):
        _captures.refuse("an lr or a beta that is a tensor on the card")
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


def _card_that_overwrites(parameter: Any, state: Mapping[str, Any]) -> int | None:
    """The card whose kernel can step it in place, if there is one."""
    tensors = [parameter, *[state[name] for name in _KEPT if name in state]]
    is_plain = all(type(it) in PLAIN and it.is_cuda and it.is_contiguous() for it in tensors)
    is_plain = is_plain and all(it.dtype == torch.float32 for it in tensors[1:])
    card = _cards.of(parameter) if is_plain else None
    names = {f"cuda:{card}", "cuda" if card == 0 else None}
    return card if card is not None and Call(parameter).device.name in names else None


class AdamW(torch.optim.Optimizer):
    """PyTorch's AdamW. Moments are f32, and a 16-bit or FP8 parameter has an f32 `master_param`.

    On a CUDA card one launch steps all parameters, and a graph can hold it. So `foreach`, `fused`
    and `capturable` have no effect. `amsgrad` and `differentiable` are refused.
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
        _captures.follow()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _settings({**self.defaults, **param_group})
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        # Whatever is refused is refused before any parameter has changed.
        by_card: dict[int | None, list[_Member]] = defaultdict(list)
        due = [it for each in self.param_groups for it in each["params"] if it.grad is not None]
        sharers = Counter(it.data_ptr() for it in due if type(it) in PLAIN and it.is_cuda)
        for group in self.param_groups:
            _settings(group)
            for parameter in group["params"]:
                _main_grad.check_handed_over(parameter)
                if parameter.grad is not None:
                    _check(parameter)
                    state = self.state.get(parameter, {})
                    card = _card_that_overwrites(parameter, state) if parameter.is_cuda else None
                    # Parameters that share their memory take turns.
                    if card is not None and parameter.numel() and sharers[parameter.data_ptr()] > 1:
                        card = None
                    if card is None or not state:
                        _captures.refuse("AdamW's first step, or one that is not in place,")
                    by_card[card].append((parameter, group))
        alone = by_card.pop(None, [])
        for members in by_card.values():
            if not self._step_in_place(members):
                alone += members
        for parameter, group in alone:
            _captures.refuse("a step of AdamW that is not in place")
            self._step(parameter, group.get("maximize", False), _settings(group))
        return loss

    def _step_in_place(self, members: list[_Member]) -> bool:
        call, capture = Call(members[0][0]), _captures.current()
        rows: dict[tuple[int, int], int] = {}
        leaders: list[_Member] = []
        given, written = [], []
        for parameter, group in members:
            state = self.state[parameter]
            if not state:
                zeros = functools.partial(torch.zeros_like, parameter, dtype=torch.float32)
                state.update({name: zeros() for name in _MOMENTS}, step=_count(0))
            if parameter.dtype == torch.float32:
                state.pop("master_param", None)
            elif "master_param" not in state:
                state["master_param"] = parameter.float()
            row = rows.setdefault((id(group), int(state["step"])), len(rows))
            if row == len(leaders):
                leaders.append((state, group))
            own = [parameter, *[state[name] for name in _KEPT if name in state]]
            capsules = [_cards.lend(each.detach()) for each in own]
            given.append((call.take(parameter.grad), row, bool(group.get("maximize")), capsules))
            written += own

        own_rows = [each[1] for each in given]

        def schedules() -> bytes:
            each = [(int(state["step"]), _settings(group)) for state, group in leaders]
            return b"".join([_native.adamw_schedule(*it) for it in each])

        def count() -> None:
            for parameter, _ in members:
                self.state[parameter]["step"] = _count(int(self.state[parameter]["step"]) + 1)
            torch.autograd.graph.increment_version(written)

        def ensure_same_state() -> None:
            now = [self.state.get(it, {}).get(name) for it, _ in members for name in _KEPT]
            if {id(it) for it in written} - {id(it) for it, _ in members} - set(map(id, now)):
                raise _captures.Stale("AdamW's state was replaced after this graph was captured")
            for (parameter, _), row in zip(members, own_rows, strict=True):
                if int(self.state[parameter]["step"]) != int(leaders[row][0]["step"]):
                    raise _captures.Stale("a parameter has missed a step since this capture")

        if capture is None:
            table = call.take(np.frombuffer(schedules(), np.float32))
        else:
            table = call.take(capture.fed(len(schedules()), schedules).view(torch.float32))
        if not _native.adamw_in_place(call.device, table, given):
            return False
        if capture is None:
            count()
        else:
            capture.before[table], capture.after[table] = ensure_same_state, count
        return True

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
            settings,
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
                        for name in _KEPT
                        if name in state
                    } | {"step": _count(int(state["step"]))}

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)
