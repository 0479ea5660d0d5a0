"""A parameter that PyTorch sees as floats, and that holds only FP8 codes and scales."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeGuard

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._errors import BadValue, Unsupported
from . import _private
from ._codes import Codes, Scheme

aten = torch.ops.aten
_SETTERS = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}
_MAKERS = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.new_empty, aten.new_zeros}
_PICKLE_VERSION = 1

View: TypeAlias = Callable[[Tensor], Tensor]


@dataclass
class _Store:
    """What a weight shares with its views."""

    codes: Codes
    dtype: torch.dtype
    initial: Tensor | None = None
    is_as_made: bool = True
    draft: tuple[Tensor, Tensor] | None = None
    """While it is being set piece by piece: its values unrounded, and which have been set."""


def _refused(what: str) -> Unsupported:
    return Unsupported(
        f"{what} cannot change an FP8 weight of quantized_model_init, which would round small "
        "steps away. Train it with samebits.torch.AdamW, or keep master weights from its "
        "dequantize() and write them back with copy_ or cast_master_weights_to_fp8"
    )


def _check_optimizer(optimizer: torch.optim.Optimizer, *arguments: object) -> None:
    """Some compute the new weight apart and copy it back, which would pass for loading."""
    if getattr(optimizer, "_keeps_master_weights", False):
        return
    for group in optimizer.param_groups:
        if any(isinstance(each, Fp8Weight) and each.grad is not None for each in group["params"]):
            raise _refused(f"the optimizer {type(optimizer).__module__}.{type(optimizer).__name__}")


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: "Fp8Weight", dtype: torch.dtype) -> Tensor:
        if weight._view is None:
            return weight.codes.values(dtype)
        return weight._values().to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Fp8Weight(Tensor):
    """Reading it gives the values of its codes, and setting it quantizes."""

    _store: _Store
    _view: View | None
    __torch_function__ = _private.no_torch_function

    @staticmethod
    def _over(store: _Store, view: View | None = None) -> "Fp8Weight":
        _watch_optimizers()
        codes = store.codes.codes
        whole = torch.empty(codes.shape, dtype=store.dtype, device="meta")
        like = whole if view is None else view(whole)
        weight: Fp8Weight = _private.without_memory(Fp8Weight, like, codes.device)
        is_whole = (like.dtype, like.shape, like.stride()) == (
            whole.dtype,
            whole.shape,
            whole.stride(),
        )
        weight._store, weight._view = store, None if is_whole else view
        return weight

    @staticmethod
    def of(values: Tensor, scheme: Scheme, preserves: bool = False) -> "Fp8Weight":
        values = values.detach()
        store = _Store(Codes.of(values, scheme), values.dtype)
        if preserves:
            store.initial = values if values.is_meta else values.cpu()
        return Fp8Weight._over(store)

    @property
    def codes(self) -> Codes:
        return self._store.codes

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """Its values, as an ordinary tensor."""
        values: Tensor = _Dequantize.apply(self, dtype or self.dtype)
        return values

    def get_high_precision_init_val(self) -> Tensor | None:
        """The values that it was made from, on the CPU, if they were preserved."""
        initial = self._store.initial
        return None if initial is None or initial.is_meta else initial

    def clear_high_precision_init_val(self) -> None:
        self._store.initial = None

    def end_draft(self) -> None:
        self._store.draft = None

    def unrounded(self, master: Tensor | None) -> Tensor:
        """Its f32 values, from `master` or else the initial ones wherever those round to them."""
        values = self.codes.values(torch.float32)
        # Once DDP has sent one rank's weight to all, their own initial values would part them.
        if master is None and self._store.is_as_made:
            master = self.get_high_precision_init_val()
        if master is None:
            return values
        master = master.to(self.device, torch.float32)
        rounded = Codes.of(master.to(self.dtype), self.codes.scheme).values(torch.float32)
        return torch.where(rounded == values, master, values)

    def set_codes(self, codes: Codes) -> None:
        self._store.codes, self._store.draft = codes.to(self.device), None
        self._store.is_as_made = False

    def initialize(self, values: Tensor) -> None:
        self.copy_(values)
        self._store.is_as_made = True
        if self._store.initial is not None:
            self._store.initial = values.cpu()

    def moved(self, dtype: torch.dtype, device: torch.device) -> "Fp8Weight":
        """A copy with the same codes."""
        return Fp8Weight._over(
            replace(self._store, codes=self.codes.to(device), dtype=dtype, draft=None)
        )

    def _values(self) -> Tensor:
        values = self.codes.values(self._store.dtype)
        return values if self._view is None else self._view(values)

    def _set(self, setter: Callable[[Tensor], object]) -> None:
        store = self._store
        if self._view is None:
            setter(values := torch.empty(self.shape, dtype=self.dtype, device=self.device))
            return self.set_codes(Codes.of(values, self.codes.scheme))
        # Each piece may change the scale, and must not round the earlier pieces again.
        with torch.inference_mode(False):
            values = store.draft[0] if store.draft else self.codes.values(store.dtype)
            is_set = store.draft[1] if store.draft else torch.zeros_like(values)
        setter(self._view(values))
        self._view(is_set).fill_(1)
        self.set_codes(Codes.of(values, self.codes.scheme))
        store.draft = None if is_set.is_meta or is_set.all() else (values, is_set)

    def _views(self, op: Any, *rest: Any, **keywords: Any) -> Any:
        earlier = self._view

        def view(whole: Tensor) -> Any:
            return op(whole if earlier is None else earlier(whole), *rest, **keywords)

        store = self._store
        found = view(torch.empty(self.codes.codes.shape, dtype=store.dtype, device="meta"))
        with torch.inference_mode(self.is_inference()):
            if isinstance(found, Tensor):
                return Fp8Weight._over(store, view)
            pieces = [lambda whole, i=i: view(whole)[i] for i in range(len(found))]
            return [Fp8Weight._over(store, piece) for piece in pieces]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, kind = keywords or {}, op.overloadpacket
        first, *rest = arguments or [None]
        if op.is_view and isinstance(first, cls):
            # In inference mode, ops that may or may not copy arrive whole.
            found = op.decompose(*arguments, **keywords)
            return first._views(op, *rest, **keywords) if found is NotImplemented else found
        if is_stored(first):
            if kind is aten.clone or (
                kind is aten._to_copy and keywords.get("dtype") in (None, first.dtype)
            ):
                return first.moved(first.dtype, keywords.get("device") or first.device)
            source = rest[0] if kind is aten.copy_ else None
            form = first.shape, first.codes.scheme
            if is_stored(source) and (source.shape, source.codes.scheme) == form:
                first.set_codes(source.codes)
                return first
        if isinstance(first, cls) and kind in _MAKERS:
            blank = torch.empty(first.shape, dtype=first.dtype, device=first.device)
            return op(blank, *rest, **keywords)
        if isinstance(first, cls) and kind in _SETTERS:
            plain = _private.map_tensors(cls, cls._values, rest)
            first._set(lambda values: op(values, *plain, **keywords))
            return first
        if any(isinstance(each, cls) for each in _private.written_by(op, arguments, keywords)):
            raise _refused(kind.__name__)
        arguments, keywords = _private.map_tensors(cls, cls._values, (arguments, keywords))
        return op(*arguments, **keywords)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:
        # A module of PyTorch's that shares the weight changes its type this way.
        is_cast = not is_stored(other) and other.dtype != self.dtype
        if is_cast and torch.equal(self.to(other), other):
            other = self.moved(other.dtype, other.device)
        if not is_stored(other):
            raise _refused("assigning to data")
        _private.set_data(self, other)
        self._store, self._view = other._store, None

    def data_ptr(self) -> int:
        raise Unsupported(
            "an FP8 weight of quantized_model_init has no memory of floats; save it with "
            "torch.save, or use its dequantize()"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._view is not None:
            return self._values().__reduce_ex__(protocol)
        *tensors, scheme = self.codes
        settings = self.dtype, self.requires_grad, isinstance(self, nn.Parameter)
        return _restored, (*tensors, *scheme, *settings, _PICKLE_VERSION)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fp8Weight({self._values()}, block={self.codes.scheme.block!r})"


def is_stored(tensor: object) -> TypeGuard[Fp8Weight]:
    """Whether it is all of an FP8 weight."""
    return isinstance(tensor, Fp8Weight) and tensor._view is None


def keeping_codes(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """A module's `to` or the like, after which an FP8 weight is still one."""
    if not is_stored(tensor):
        return change(tensor)
    like = change(torch.empty(1, dtype=tensor.dtype, device=tensor.device))
    if like.is_cpu and like.is_shared():
        raise Unsupported("an FP8 weight of quantized_model_init cannot be in shared memory")
    is_same = (like.dtype, like.device) == (tensor.dtype, tensor.device)
    return tensor if is_same else tensor.moved(like.dtype, like.device)


def _restored(
    codes: Tensor,
    scale: Tensor,
    amax: Tensor,
    recipe: str,
    is_part: bool,
    dtype: torch.dtype,
    requires_grad: bool,
    is_parameter: bool,
    version: int = 1,
) -> Tensor:
    """Saved files call it by this name, with these arguments."""
    if version != _PICKLE_VERSION:
        raise BadValue(f"the saved FP8 weight has version {version}; upgrade samebits to open it")
    weight = Fp8Weight._over(_Store(Codes(codes, scale, amax, Scheme.of(recipe, is_part)), dtype))
    if is_parameter:
        return nn.Parameter(weight, requires_grad)
    return weight.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([_restored])
