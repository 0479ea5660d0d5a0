"""One callable's forward and backward pass as two CUDA graphs, for calls like a sample one."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import Error, Unsupported
from . import _captures, _context, _private
from ._updates import Updates


def _leaves(outputs: Sequence[Tensor]) -> list[Tensor]:
    """All that takes a gradient from them. A function's parameters can be found in no other way."""
    nodes: list[Any] = [each.grad_fn for each in outputs if each.grad_fn]
    seen = set(nodes)
    for node in nodes:
        fresh = dict.fromkeys(it for it, _ in node.next_functions if it and it not in seen)
        seen.update(fresh)
        nodes += fresh
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _is_on_card(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _describe(value: Any) -> object:
    """All that a graph has taken as constant."""
    if not isinstance(value, Tensor):
        return type(value), value
    kind = value.shape, value.dtype, value.device, value.requires_grad
    return kind if value.is_cuda else (*kind, _private.bytes_of(value))


@contextlib.contextmanager
def _leaving_no_trace(modules: Sequence[torch.nn.Module], device: torch.device) -> Iterator[None]:
    """On generators, buffers and delayed scales."""
    buffers = [it for module in modules for it in module.buffers(recurse=False)]
    copies = [(it, it.clone(), _private.version(it)) for it in buffers]
    context = _context.current()._replace(updates=Updates(is_held=True))
    was_caching = torch.is_autocast_cache_enabled()
    # A weight that autocast has cast earlier would never be cast again.
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.random.fork_rng([device]), _context.Restored(context):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)
        with torch.no_grad():
            for buffer, copy, version in copies:
                if _private.version(buffer) != version:
                    buffer.copy_(copy)


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """A wait inside a capture would spoil it, and leave PyTorch's allocator in disorder."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Graphed:
    def __init__(
        self,
        function: Callable[..., Any],
        modules: Sequence[torch.nn.Module],
        sample: tuple[Sequence[Any], dict[str, Any]],
        warm_ups: int,
    ) -> None:
        """A change of the `modules`' mode or parameters makes the graphs unfit."""
        self._function, self._modules = function, modules
        given, self._layout = _private.flatten(sample)
        self._given = [
            it.detach().clone().requires_grad_(it.requires_grad) if _is_on_card(it) else it
            for it in given
        ]
        self._inputs = list(filter(_is_on_card, self._given))
        self._passes = 0
        self._unfinished: Callable[[], object] = lambda: None
        """The latest pass, while a backward pass may yet need its memory."""
        device = self._inputs[0].device
        with torch.cuda.device(device), _leaving_no_trace(modules, device):
            torch.cuda.synchronize()
            try:
                with torch.cuda.stream(stream := torch.cuda.Stream()):
                    self._rehearse(warm_ups)
                    self._capture(stream)
            finally:
                torch.cuda.synchronize()
        self._signature = self._signature_of(given, self._layout)

    def _forward(self) -> tuple[list[Any], Any]:
        arguments, keywords = _private.unflatten(self._given, self._layout)
        results, layout = _private.flatten(self._function(*arguments, **keywords))
        if not all(it is None or _is_on_card(it) for it in results):
            raise Unsupported("a result that is not a CUDA tensor cannot come from a CUDA graph")
        return results, layout

    def _rehearse(self, warm_ups: int) -> None:
        # Only the first pass may wait, as it does to make a table.
        for index in range(max(warm_ups, 2)):
            with _captures.rehearsal(), _refusing_waits() if index else contextlib.nullcontext():
                results = [it for it in self._forward()[0] if it is not None and it.requires_grad]
                if leaves := _leaves(results):
                    torch.autograd.grad(results, leaves, list(map(torch.zeros_like, results)))

    def _capture(self, stream: torch.cuda.Stream) -> None:
        self._graphs = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graphs[0], stream=stream):
            results, self._result_layout = self._forward()
        self._are_differentiable = [it is not None and it.requires_grad for it in results]
        self._results = [it if it is None else it.detach() for it in results]
        results = [it for it in results if it is not None and it.requires_grad]
        leaves, own = _leaves(results), {id(it) for it in self._inputs}
        self._parameters = [it for it in leaves if id(it) not in own]
        self._incoming = [torch.zeros_like(it) for it in results]
        if not leaves:
            return
        with torch.cuda.graph(self._graphs[1], pool=self._graphs[0].pool(), stream=stream):
            # What the forward pass has saved stays, so that a second backward pass is right too.
            found = torch.autograd.grad(
                results, leaves, self._incoming, retain_graph=True, allow_unused=True
            )
        by_leaf = dict(zip(map(id, leaves), found, strict=True))
        self._gradients = [by_leaf.get(id(it)) for it in (*self._inputs, *self._parameters)]

    def _signature_of(self, given: Sequence[Any], layout: Any) -> object:
        owned = [it for each in self._modules for it in each._parameters.values() if it is not None]
        parameters = [(it.data_ptr(), it.requires_grad) for it in (*owned, *self._parameters)]
        modes = [each.training for each in self._modules], _private.modes(), _context.ambient()
        return layout, list(map(_describe, given)), parameters, modes

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Runs the function itself where the graphs could give another result."""
        given, layout = _private.flatten((arguments, keywords))
        is_free = self._unfinished() is None and _captures.current() is None
        if (
            is_free
            and _private.is_ordinary()
            and self._signature_of(given, layout) == self._signature
        ):
            with contextlib.suppress(_captures.Stale):
                results = _Replay.apply(self, *filter(_is_on_card, given), *self._parameters)
                return _private.unflatten(results, self._result_layout)
        return self._function(*arguments, **keywords)


class _Pass:
    """It lives as long as autograd's node."""


class _Replay(torch.autograd.Function):
    """All results are copies. The graphs' own memory is overwritten by the next pass."""

    @staticmethod
    def forward(ctx: Any, graphed: Graphed, *tensors: Tensor) -> Any:
        for own, given in zip(graphed._inputs, tensors, strict=False):
            own.copy_(given)
        graphed._graphs[0].replay()
        graphed._passes += 1
        ctx.graphed, ctx.number, ctx.token = graphed, graphed._passes, _Pass()
        graphed._unfinished = weakref.ref(ctx.token)
        results = [it if it is None else it.clone() for it in graphed._results]
        pairs = zip(results, graphed._are_differentiable, strict=True)
        ctx.mark_non_differentiable(*[it for it, is_so in pairs if it is not None and not is_so])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        graphed, ctx.token = ctx.graphed, None
        if torch.is_grad_enabled():
            raise Unsupported("a graphed callable does not work with create_graph=True")
        if ctx.number != graphed._passes:
            raise Error("a graphed callable has run again since this pass's first backward pass")
        pairs = zip(incoming, graphed._are_differentiable, strict=True)
        for own, given in zip(graphed._incoming, [it for it, is_so in pairs if is_so], strict=True):
            own.copy_(given)
        graphed._graphs[1].replay()
        return None, *[it if it is None else it.clone() for it in graphed._gradients]
