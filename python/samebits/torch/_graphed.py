"""One callable's forward and backward pass as two CUDA graphs, for calls like a sample one."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import Error, Unsupported
from . import _captures, _context, _private
from ._updates import Updates

_Edge = tuple[Any, int, Tensor]
"""A node, the number of one of its gradients, and the leaf that takes that."""
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


def _edges(output: Tensor) -> list[_Edge]:
    """To all that takes a gradient. A function's parameters can be found in no other way."""
    nodes: list[Any] = [output.grad_fn]
    seen, edges = set(nodes), []
    for node in nodes:
        for index, (later, _) in enumerate(node.next_functions):
            if hasattr(later, "variable"):
                edges.append((node, index, later.variable))
            elif later is not None and later not in seen:
                seen.add(later)
                nodes.append(later)
    return edges


def _gradients(output: Tensor, incoming: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each leaf with each of its gradients, unsummed and in autograd's order.

    Others may come from outside the graph, and a sum has its bits only in that order.
    """
    edges, found = _edges(output), list[tuple[Tensor, Tensor]]()

    def note(index: int, leaf: Tensor, gradients: Sequence[Tensor | None], _: object) -> None:
        if (gradient := gradients[index]) is not None:
            found.append((leaf, gradient))

    leaves = list({id(leaf): leaf for _, _, leaf in edges}.values())
    with contextlib.ExitStack() as undo:
        for node, index, leaf in edges:
            undo.enter_context(node.register_hook(functools.partial(note, index, leaf)))
        # They run when a replay's gradient arrives.
        for hooks in filter(None, [leaf._backward_hooks for leaf in leaves]):
            undo.callback(hooks.update, hooks.copy())
            hooks.clear()
        # What the forward pass has saved stays, so that a second backward pass is right too.
        torch.autograd.grad(output, leaves, incoming, retain_graph=True, allow_unused=True)
    return found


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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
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
        self._sources: list[tuple[Callable[[], object], int]] = [
            (weakref.ref(it), _private.version(it)) for it in filter(_is_on_card, given)
        ]
        """The tensor that each input was last copied from, and its version then."""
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

    def _forward(self) -> tuple[list[Any], Any, Tensor | None]:
        """The last is the one result that has a gradient."""
        arguments, keywords = _private.unflatten(self._given, self._layout)
        versions = list(map(_private.version, self._inputs))
        results, layout = _private.flatten(self._function(*arguments, **keywords))
        if not all(it is None or _is_on_card(it) for it in results):
            raise Unsupported("a result that is not a CUDA tensor cannot come from a CUDA graph")
        if versions != list(map(_private.version, self._inputs)):
            raise Unsupported("a write to an input would reach only the graph's copy of it")
        outputs = [it for it in results if it is not None and it.requires_grad]
        if outputs[1:] or any(it.is_leaf for it in outputs):
            # A loss may leave one out, and a backward graph could not.
            raise Unsupported("only one result may have a gradient, and it must be computed")
        return results, layout, next(iter(outputs), None)

    def _rehearse(self, warm_ups: int) -> None:
        # Only the first pass may wait, as it does to make a table.
        for index in range(max(warm_ups, 2)):
            with _captures.rehearsal(), _refusing_waits() if index else contextlib.nullcontext():
                if (output := self._forward()[2]) is not None:
                    _gradients(output, torch.zeros_like(output))

    def _capture(self, stream: torch.cuda.Stream) -> None:
        self._graphs = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graphs[0], stream=stream):
            results, self._result_layout, output = self._forward()
        self._output = next((at for at, it in enumerate(results) if it is output), -1)
        self._results = [it if it is None else it.detach() for it in results]
        self._gradients: list[tuple[Tensor, Tensor]] = []
        if output is not None:
            self._incoming = torch.zeros_like(output)
            with torch.cuda.graph(self._graphs[1], pool=self._graphs[0].pool(), stream=stream):
                self._gradients = _gradients(output, self._incoming)
        own = set(map(id, self._inputs))
        self._parameters = [leaf for leaf, _ in self._gradients if id(leaf) not in own]

    def _signature_of(self, given: Sequence[Any], layout: Any) -> object:
        groups = [it for each in self._modules for it in (each._parameters, each._buffers)]
        owned = [it for each in groups for it in each.values() if it is not None]
        tensors = [(it.data_ptr(), it.requires_grad) for it in (*owned, *self._parameters)]
        hooks = [list(getattr(each, name)) for each in self._modules[1:] for name in _HOOKS]
        modes = [each.training for each in self._modules], _private.modes(), _context.ambient()
        scope = _context.current().scope
        functions = scope and [*filter(callable, vars(scope.recipe).values()), scope.group]
        return layout, list(map(_describe, given)), tensors, hooks, modes, functions

    def _copy_in(self, inputs: Sequence[Tensor]) -> None:
        for index, (own, given) in enumerate(zip(self._inputs, inputs, strict=True)):
            source, version = self._sources[index]
            # The copy counts as changed only when the input does, so rotary angles cost no wait.
            is_same = source() is given and version == _private.version(given)
            (own.data if is_same else own).copy_(given)
            self._sources[index] = weakref.ref(given), _private.version(given)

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
                inputs = list(filter(_is_on_card, given))
                by_copy = dict(zip(map(id, self._inputs), inputs, strict=True))
                takers = [by_copy.get(id(leaf), leaf) for leaf, _ in self._gradients]
                results = _Replay.apply(self, inputs, *takers)
                return _private.unflatten(results, self._result_layout)
        return self._function(*arguments, **keywords)


class _Pass:
    """It lives as long as autograd's node."""


class _Replay(torch.autograd.Function):
    """All results are copies. The graphs' own memory is overwritten by the next pass."""

    @staticmethod
    def forward(ctx: Any, graphed: Graphed, inputs: list[Tensor], *takers: Tensor) -> Any:
        graphed._copy_in(inputs)
        graphed._graphs[0].replay()
        graphed._passes += 1
        ctx.graphed, ctx.number, ctx.token = graphed, graphed._passes, _Pass()
        graphed._unfinished = weakref.ref(ctx.token)
        results = [it if it is None else it.clone() for it in graphed._results]
        others = [it for at, it in enumerate(results) if it is not None and at != graphed._output]
        ctx.mark_non_differentiable(*others)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*graphed._parameters)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        graphed, ctx.token = ctx.graphed, None
        if torch.is_grad_enabled():
            raise Unsupported("a graphed callable does not work with create_graph=True")
        if ctx.number != graphed._passes:
            raise Error("a graphed callable has run again since this pass's first backward pass")
        # This raises if a parameter has changed since the forward pass.
        _ = ctx.saved_tensors
        if (given := incoming[graphed._output]) is None:
            return None, None, *[None for _ in graphed._gradients]
        graphed._incoming.copy_(given)
        graphed._graphs[1].replay()
        return None, None, *[gradient.clone() for _, gradient in graphed._gradients]
