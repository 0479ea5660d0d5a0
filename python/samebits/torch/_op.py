"""Makes the engine's steps ops of PyTorch, which it can trace, checkpoint and differentiate."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._arrays import is_dtensor
from .._errors import BadType, BadValue, Error, Unsupported
from . import _private

_library = torch.library.Library("samebits", "DEF")

Kernel: TypeAlias = Callable[..., Any]


def check_input(x: object) -> None:
    if not isinstance(x, Tensor):
        raise BadType(f"the input is a {type(x).__name__}; expected a torch.Tensor")


def check_parameters(x: Tensor, *parameters: Tensor | None) -> None:
    for each in parameters:
        if each is not None and each.device != x.device:
            raise BadValue(f"the input is on {x.device}, and a parameter on {each.device}")


def check_allocated(*saved: Tensor) -> None:
    """Sharding libraries empty a tensor's storage, and leave its shape."""
    if any(each.numel() and not each.untyped_storage().nbytes() for each in saved):
        raise Error("the memory of an input or a parameter was freed between forward and backward")


def define(schema: str, kernel: Kernel, shapes: Kernel, tags: Sequence[torch.Tag] = ()) -> Kernel:
    """`torch.ops.samebits.NAME`. `shapes` takes the same arguments, and gives empty results."""
    # Ours keep tensors between calls, which the CUDA graphs of `torch.compile` do not allow.
    name = _library.define(
        schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe, *tags)
    )
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"samebits::{name}", shapes, lib=_library)
    op: Kernel = getattr(torch.ops.samebits, name).default
    return op


class _Final(torch.autograd.Function):
    """A gradient, as a function of what it depends on. It would otherwise pass for a constant."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, *causes: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise Unsupported(
            "the layers and the loss of samebits have no second derivative, which a gradient "
            "penalty or create_graph=True leads to; use PyTorch's own for that part of the model"
        )


def _on_whole_tensors(function: Kernel, arguments: Sequence[Any]) -> Any:
    """Each rank of the DTensors' mesh computes all of the result."""
    from torch.distributed.tensor import DTensor

    if not is_dtensor(arguments[0]):
        raise BadType("a parameter is a DTensor, and the input is not")
    result = function(*[each.full_tensor() if is_dtensor(each) else each for each in arguments])
    return DTensor.from_local(result, arguments[0].device_mesh)


def _distinct(arguments: Sequence[Any]) -> list[Any]:
    """A compiler cannot trace a function that is given one tensor twice."""
    distinct: list[Any] = []
    for each in arguments:
        is_repeat = isinstance(each, Tensor) and any(each is other for other in distinct)
        distinct.append(each.view_as(each) if is_repeat else each)
    return distinct


def differentiable(
    name: str,
    arguments: str,
    results: int,
    kernel: Kernel,
    shapes: Kernel,
    save: Callable[[Sequence[Any], Sequence[Tensor]], tuple[Sequence[Tensor | None], Any]],
    gradients: Callable[[Sequence[Any], Any, Tensor], Sequence[Tensor | None]],
    saves_result: bool = False,
) -> Callable[..., Tensor]:
    """A function that runs the op, and gives the first of its `results` tensors.

    The others are for the backward pass. `save(arguments, others)` gives the tensors and the
    settings that this needs, and `gradients(tensors, settings, dy)` those of the first arguments.
    With `saves_result`, the first result comes before the others.
    """

    def anchored(function: Kernel) -> Kernel:
        # An empty last result, which leads from saved codes back to the inputs: see _Final.
        def extended(*given: Any) -> tuple[Tensor, ...]:
            return *function(*given), given[0].new_empty(0)

        return extended

    schema = f"{name}({arguments}) -> ({', '.join(['Tensor'] * (results + 1))})"
    op, count = define(schema, anchored(kernel), anchored(shapes)), arguments.count(",") + 1

    leading = arguments.count("Tensor")

    class Node(torch.autograd.Function):
        """`torch.func` needs this form, which the class of `register_autograd` lacks."""

        generate_vmap_rule = True

        @staticmethod
        def forward(*given: Any) -> Any:
            return op(*given)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            tensors, ctx.settings = save(inputs, output[0 if saves_result else 1 : -1])
            ctx.save_for_backward(*tensors, output[-1])
            ctx.mark_non_differentiable(*output[1:-1])
            if not torch.compiler.is_compiling():
                ctx.set_materialize_grads(False)

        @staticmethod
        def backward(ctx: Any, dy: Tensor | None, *unused: Any) -> Any:
            if dy is None:
                return (None,) * count
            *tensors, anchor = ctx.saved_tensors
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                with torch.no_grad():
                    found = gradients(tensors, ctx.settings, dy)
                found = [each if each is None else _Final.apply(each, anchor, dy) for each in found]
            else:
                found = gradients(tensors, ctx.settings, dy)
            needs = zip(found, ctx.needs_input_grad, strict=False)
            if not torch.compiler.is_compiling() and any(a is None and b for a, b in needs):
                raise Error(f"{name} was traced for inputs that needed no gradient, and they do")
            return *found, *[None] * (count - len(found))

    def run(*given: Any) -> Any:
        with _private.below_autograd():
            return op(*given)

    class EagerNode(torch.autograd.Function):
        """The same in the older form, whose every call does not inspect its signature."""

        @staticmethod
        def forward(ctx: Any, *given: Any) -> Any:
            Node.setup_context(ctx, given, output := run(*given))
            return output

        backward = staticmethod(Node.backward)

    torch.library.register_autograd(
        f"samebits::{name}", Node.backward, setup_context=Node.setup_context, lib=_library
    )

    def call(*given: Any) -> Any:
        if any(is_dtensor(each) for each in given[:leading]):
            return _on_whole_tensors(call, given)
        is_followed = torch.is_grad_enabled() or _private.may_have_tangents()
        if not (torch.compiler.is_compiling() or _private.is_transforming()):
            return (EagerNode.apply(*given) if is_followed else run(*given))[0]
        result = (Node.apply(*_distinct(given)) if is_followed else op(*given))[0]
        # `vmap` gives a view, which could not be changed in place.
        return result.clone() if _private.is_transforming() else result

    return call
