"""Scaling that is right by default, under the default recipe and under delayed scaling."""

import copy

import peft
import pytest
import torch
from helpers import TENSORS, assert_same, error, every_recipe, five_modules, gradients, randn
from torch.utils.checkpoint import checkpoint

import samebits.torch as te
from samebits.recipe import DelayedScaling, Float8CurrentScaling, Format

both_recipes = pytest.mark.parametrize(
    "recipe", [None, DelayedScaling()], ids=["default", "delayed"]
)


def scales(layer):
    return {name: meta.scale[0].item() for name, meta in layer.fp8_meta.items()}


def worst_error(layer, recipe, x, dy):
    """Of the output and both gradients, against f64."""
    x = x.clone().requires_grad_()
    with te.autocast(recipe=recipe):
        y = layer(x)
    dx, dw = torch.autograd.grad(y, [x, layer.weight], dy)
    x, weight, dy = (each.detach().double() for each in (x, layer.weight, dy))
    pairs = (y, x @ weight.T), (dx, dy @ weight), (dw, dy.T @ x)
    return max(float((found.detach() - exact).norm() / exact.norm()) for found, exact in pairs)


@both_recipes
@pytest.mark.parametrize(
    ("size", "gradient_size"), [(1e-4, 1), (3000, 1), (1, 1e-6), (1e20, 1e-25)]
)
def test_a_first_pass_is_right_at_any_size(recipe, size, gradient_size):
    x, dy = randn(0, 16, 64) * size, randn(1, 16, 64) * gradient_size
    assert worst_error(te.Linear(64, 64), recipe, x, dy) < 0.1


def test_zeros_leave_no_history():
    layer, x, recipe = te.Linear(64, 64), randn(0, 16, 64) * 1e-4, DelayedScaling()
    te.autocast(recipe=recipe)(layer.forward)(x * 0).backward(x * 0)
    assert worst_error(layer, recipe, x, x * 1e-3) < 0.1


def test_when_delayed_scales_move():
    layer, recipe = te.Linear(2, 2), DelayedScaling(margin=1, amax_history_len=3)
    with te.autocast(recipe=recipe):
        with te.autocast(recipe=recipe):
            y = layer(torch.tensor([[7.0, -1]]))
        assert scales(layer) == {"scaling_fwd": 1}
    assert scales(layer) == {"scaling_fwd": 448 / 7 / 2}
    y.backward(torch.tensor([[0.5, -4]]))
    assert scales(layer) == {"scaling_fwd": 32, "scaling_bwd": 57344 / 4 / 2}

    x = torch.tensor([[28.0, 0]])
    with torch.no_grad(), te.autocast(enabled=False, calibrating=True, recipe=recipe):
        calibrated = layer(x)
    assert_same(calibrated, layer(x))
    assert scales(layer)["scaling_fwd"] == 8
    assert_same(layer.fp8_meta["scaling_fwd"].amax_history[:, 0], torch.tensor([0, 7.0, 28]))


def test_a_history_sets_the_scale_of_the_next_pass():
    layer, recipe = te.Linear(2, 2, bias=False, init_method=torch.nn.init.eye_), DelayedScaling()
    forward = te.autocast(recipe=recipe)(layer.forward)
    assert forward(torch.tensor([7.0, 1]))[0].item() == pytest.approx(7)
    assert [forward(torch.tensor([14.0, 1]))[0].item() for _ in range(2)] == pytest.approx([7, 14])


def train(layer, scope_of_a_step, between=lambda layer: None):
    results = []
    for step in range(3):
        with scope_of_a_step:
            results.append(layer(randn(step, 5, 32) * 0.1**step))
        results[-1].square().sum().backward()
        between(layer)
    return [*results, *gradients(layer), layer.state_dict()]


def test_one_scope_round_a_loop_or_none_at_all_updates_in_each_step():
    recipe, nothing = DelayedScaling(amax_compute_algo="most_recent"), torch.enable_grad()
    expected = train(five_modules()[2], te.autocast(recipe=recipe))
    with te.autocast(recipe=recipe):
        assert_same(train(five_modules()[2], nothing), expected)
    assert_same(train(te.convert(five_modules()[2], recipe=recipe), nothing), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_changes_nothing(mode):
    scope, x = te.autocast(recipe=DelayedScaling()), randn(9, 5, 32).requires_grad_()

    def validate(layer):
        with mode(), scope:
            layer(x * 1000)
        with scope, mode():
            checkpoint(layer, x, use_reentrant=True)

    assert_same(train(five_modules()[2], scope, validate), train(five_modules()[2], scope))


@both_recipes
@pytest.mark.parametrize("how", ["load", "reset", "foreign", "assign"])
def test_other_weights_do_not_meet_old_scales(recipe, how):
    layer, x = te.Linear(64, 64), randn(0, 16, 64)
    layer.weight.data /= 100
    worst_error(layer, recipe, x, x)
    plain = {"weight": randn(1, 64, 64), "bias": layer.bias}
    if how == "reset":
        layer.reset_parameters()
    elif how == "assign":
        layer.weight = torch.nn.Parameter(plain["weight"])
    else:
        layer.load_state_dict(plain | ({"_extra_state": None} if how == "foreign" else {}))
    assert worst_error(layer, recipe, x, x) < 0.1


@pytest.mark.parametrize("factor", [100, 1e-6])
@pytest.mark.parametrize("index", range(5))
def test_inference_is_right_after_weights_are_overwritten(index, factor):
    scope, x = te.autocast(recipe=DelayedScaling()), randn(0, 5, 2, 32)
    trained, new = (five_modules()[index].eval() for _ in range(2))
    scope(trained.forward)(x).sum().backward()
    before = scales(trained)
    for parameter in [*trained.parameters(), *new.parameters()]:
        parameter.data *= factor
    with torch.no_grad(), scope:
        assert_same(trained(x), new(x))
    assert scales(trained) == before


def test_assigning_weights_keeps_the_scales_only_if_they_are_the_same():
    layer = te.Linear(2, 4, parameters_split=("a", "b"))
    te.autocast(recipe=DelayedScaling())(layer.forward)(torch.tensor([7.0, 0]))
    layer.a_weight = torch.nn.Parameter(layer.a_weight.detach().clone())
    assert scales(layer) == {"scaling_fwd": 64}
    layer.b_weight = torch.nn.Parameter(
        torch.cat([layer.a_weight, layer.b_weight]).abs().max().expand(2, 2) * 1.2
    )
    assert scales(layer) == {"scaling_fwd": 1}


@pytest.mark.parametrize("then", ["infer", "train", "unfreeze", "save", "resume"])
def test_a_merged_adapter_does_not_meet_old_scales(then):
    def converted():
        torch.manual_seed(0)
        return te.convert(torch.nn.Sequential(torch.nn.Linear(32, 32)), recipe=DelayedScaling())

    def adapted():
        return peft.get_peft_model(converted(), peft.LoraConfig(target_modules=["0"]))

    model, new, x = adapted(), converted(), randn(0, 5, 32).requires_grad_()
    for _ in range(2):
        model(x).sum().backward()
    layer = model.base_model.model[0]
    assert layer.base_layer.fp8_meta["scaling_fwd"].amax_history[:, 1].count_nonzero() == 2
    layer.lora_B["default"].weight.data.fill_(0.1)
    if then == "resume":
        model, state = adapted(), model.state_dict()
        model.load_state_dict(state)
    merged = model.merge_and_unload()
    assert 1.1 < merged[0].weight.abs().max() / new[0].weight.abs().max() < 2
    new[0].weight.data.copy_(merged[0].weight)
    if then == "save":
        merged, state = converted(), merged.state_dict()
        merged.load_state_dict(state)
    merged.requires_grad_(then == "unfreeze")
    with torch.set_grad_enabled(then != "infer"):
        assert_same(merged(x), new(x))


def test_loading_other_parts_of_a_model_keeps_a_layers_scales():
    layer = te.Linear(2, 2)
    te.autocast(recipe=DelayedScaling())(layer.forward)(torch.tensor([7.0, 0]))
    layer.load_state_dict({"bias": torch.ones(2)}, strict=False)
    assert scales(layer) == {"scaling_fwd": 64}


@every_recipe
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_grad_scaler_sees_an_overflow_and_the_next_step_is_right(recipe, bad):
    layer, x = te.Linear(64, 64, bias=False), randn(0, 16, 64).requires_grad_()
    scaler, optimizer = torch.amp.GradScaler(TENSORS), torch.optim.SGD(layer.parameters(), 1)
    before, dy = layer.weight.clone(), randn(1, 16, 64)
    dy[3, 5] = bad
    with te.autocast(recipe=recipe):
        scaler.scale((layer(x) * dy).sum()).backward()
    scaler.step(optimizer)
    assert_same(layer.weight, before)
    assert x.grad.isfinite().all(1).tolist() == [row != 3 for row in range(16)]
    assert all(each.amax_history.isfinite().all() for each in layer.fp8_meta.values())
    assert worst_error(layer, recipe, x.detach(), randn(1, 16, 64)) < 0.1


def test_under_pytorchs_autocast_fp8_takes_the_f32_tensors():
    layer, x = te.Linear(64, 64), randn(0, 16, 64)
    with te.autocast():
        expected = layer(x).bfloat16()
        with torch.autocast(TENSORS, torch.bfloat16):
            assert_same(layer(x), expected)


def test_custom_functions_get_tensors_and_may_raise():
    def scale(amax, old, largest, recipe):
        return old + largest / amax.clamp(min=1) + recipe.margin

    layer, x = te.Linear(2, 2), torch.tensor([[7.0, -1]])
    recipe = DelayedScaling(
        3, amax_compute_algo=lambda history: history[0] * 2, scaling_factor_compute_algo=scale
    )
    te.autocast(recipe=recipe)(layer.forward)(x)
    assert scales(layer) == {"scaling_fwd": 1 + 32 + 3}
    failing = DelayedScaling(amax_compute_algo=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), te.autocast(recipe=failing):
        layer(x)
    assert scales(layer) == {"scaling_fwd": 36}


@pytest.mark.parametrize("length", [1, 2, 1500])
def test_a_history_of_any_length_is_kept_and_loaded(length):
    layer, recipe = te.Linear(2, 2), DelayedScaling(amax_history_len=length)
    for size in (28.0, 14.0, 7.0):
        te.autocast(recipe=recipe)(layer.forward)(torch.tensor([size, 0]))
    loaded = te.Linear(2, 2)
    loaded.load_state_dict(layer.state_dict())
    for each in (layer, loaded, copy.deepcopy(layer)):
        assert scales(each) == {"scaling_fwd": {1: 64, 2: 32, 1500: 16}[length]}
        assert len(each.fp8_meta["scaling_fwd"].amax_history) == length


def test_a_backward_pass_keeps_the_recipe_as_it_was():
    layer, recipe, x = te.Linear(32, 32), Float8CurrentScaling(), randn(0, 5, 32)
    first, second = (te.autocast(recipe=recipe)(layer.forward)(x) for _ in range(2))
    expected = torch.autograd.grad(first, layer.weight, x)
    recipe.fp8_format = Format.E4M3
    assert_same(torch.autograd.grad(second, layer.weight, x), expected)
    assert error(expected[0], x.T @ x) < 0.1
