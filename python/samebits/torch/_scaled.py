"""The base of the modules that multiply in FP8, and hold the scaling state for that."""

from typing import Any

import torch

from .._errors import Unsupported
from ..recipe import DelayedScaling, Recipe
from . import _context, _op, _private, _state_file
from ._context import Plan
from ._linear_op import linear
from ._module import EXTRA_STATE, Module, autocast_type
from ._scaling import Scaling


class Scaled(Module):
    def _add_products(self, *prefixes: str) -> None:
        self._scaling = Scaling(self, prefixes, self._name)
        self._own_plan: Plan | None = None
        # From the start, since loaders and DDP go by what a new module has.
        self._scaling.load({})

    def _use(self, recipe: Recipe) -> None:
        """Makes it the module's own."""
        scaling = self._scaling
        scaling.recipe, self._own_plan = recipe, Plan.of(recipe)
        histories = scaling.histories()
        if isinstance(recipe, DelayedScaling):
            scaling.load(histories, recipe.amax_history_len)
        elif not histories:
            scaling.remove()

    def _plan_without_scope(self) -> Plan:
        return Plan()

    def _plan(self, ambient: _context.Ambient) -> Plan:
        own, scoped = self._own_plan, ambient.plan
        if own is None or not ambient.is_default:
            return self._plan_without_scope() if scoped is None else scoped
        if scoped is None or scoped.is_fp8:
            return own
        return Plan(own.recipe, False, True, False, own.accumulate) if own.is_delayed else Plan()

    def _multiply(
        self,
        x: torch.Tensor,
        weight: Any,
        bias: Any,
        is_first_microbatch: bool | None,
        product: int = 0,
    ) -> torch.Tensor:
        _op.check_parameters(x, weight, bias)
        ambient, scaling = _context.ambient(), self._scaling
        plan, out, has_gradients = self._plan(ambient), autocast_type(x), torch.is_grad_enabled()
        if out is not None and not plan.is_fp8:
            x, weight = x.to(out), weight.to(out)
        if ambient.plan is not None and not torch.compiler.is_compiling():
            self._meet_scope(plan, has_gradients)
        # Without state, all layers of one shape can share their compiled code.
        has_state = plan.is_delayed or ambient.is_debugged or is_first_microbatch is not None
        has_state, is_exported = has_state or scaling.has_pins, ambient.is_exported
        if has_state and is_exported:
            raise Unsupported(
                "an exported graph cannot hold delayed scales, kept weights or a debug session"
            )
        # A debug session logs both gradients, and a graph or a transform may come to need them.
        needs_both = ambient.is_debugged or _private.is_transforming()
        return linear(
            x,
            weight,
            bias,
            x.dtype if out is None else out,
            plan.recipe,
            plan.is_fp8,
            plan.saves_codes and not ambient.is_debugged,
            is_exported or (has_gradients and (needs_both or x.requires_grad)),
            is_exported or (has_gradients and (needs_both or weight.requires_grad)),
            scaling.number if has_state else 0,
            product,
            plan.is_delayed
            and (has_gradients or ambient.calibrating or ambient.will_have_gradients),
            None if is_first_microbatch is None else bool(is_first_microbatch),
        )

    def _meet_scope(self, plan: Plan, has_gradients: bool) -> None:
        if plan.is_fp8 and (scope := _context.current().scope) is not None:
            self._scaling.latest_recipe = scope.recipe

    def reset_parameters(self, defer_init: bool = False) -> None:
        super().reset_parameters(defer_init)
        if not defer_init:
            self.set_extra_state(None)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        # Sharding libraries assign the same values again and again, which is no reason to forget.
        is_new = "_scaling" in vars(self) and param is not self._parameters.get(name)
        before = self._scaling.weight_amaxes() if is_new else None
        super().register_parameter(name, param)
        if is_new and not self._scaling.fits_weights(before):
            self.set_extra_state(None)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # It follows the weights, and `to_empty` or `type` must not change its bytes.
        state = self._scaling.state if self._scaling.has_state else None
        self._scaling.remove()
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._scaling.forget_weights()
            if state is not None:
                self._scaling.move(state)

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """A copy of the delayed scales and amax histories, with a column for each tensor."""
        scaling = self._scaling
        histories = scaling.histories()
        if isinstance(recipe := scaling.recipe or scaling.latest_recipe, DelayedScaling):
            for prefix in scaling.prefixes:
                empty = torch.zeros(recipe.amax_history_len, 3, device="cpu")
                histories.setdefault((prefix, "forward"), (empty.new_ones(3), empty))
        return _state_file.joined([_state_file.meta(histories, each) for each in scaling.prefixes])

    def get_extra_state(self) -> torch.Tensor:
        """The bytes of a safetensors file. Like a parameter's, its memory is the module's own."""
        state = self._scaling.saved()
        return torch.zeros_like(state) if self._scaling.is_stale else state

    def set_extra_state(self, state: Any) -> None:
        histories = _state_file.read(state)
        if histories or self._scaling.has_state:
            self._scaling.load(histories)
        self._scaling.loads += 1
        self._scaling.forget_weights()
        self._scaling.note_frozen_weights()

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        has_state = self._scaling.has_state
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not has_state:
            # Its recipe needs none, so the plain model can load this.
            del destination[prefix + EXTRA_STATE]
            self._scaling.remove()

    def _hand_state_to_parts(self, state_dict: dict[str, Any], prefix: str) -> None:
        if prefix + EXTRA_STATE in state_dict:
            return
        # Scales belong to the weights that they were taken with. A tied one has another key.
        is_loaded = any(
            key.startswith(prefix) and "weight" in key[len(prefix) :] for key in state_dict
        )
        is_kept = self._scaling.has_state and not is_loaded and self._scaling.fits_weights()
        state_dict[prefix + EXTRA_STATE] = self._scaling.saved() if is_kept else None
