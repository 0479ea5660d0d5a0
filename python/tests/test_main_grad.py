import functools

import pytest
import torch
from helpers import RECIPES, assert_same, every_recipe, randn
from torch.utils.checkpoint import checkpoint

import samebits
import samebits.torch as te

MODULES = {
    "linear": functools.partial(te.Linear, 32, 32),
    "split": functools.partial(te.LayerNormLinear, 32, 32, parameters_split={"a": 8, "b": 24}),
    "mlp": functools.partial(te.LayerNormMLP, 32, 48),
    "grouped": functools.partial(te.GroupedLinear, 3, 32, 32),
}


def weights(module):
    return [each for each in module.parameters() if each.ndim == 2]


def pair(kind="linear", **options):
    """A fused module whose buffers are all ones, and its plain twin."""
    fused, plain = MODULES[kind](fuse_wgrad_accumulation=True, **options), MODULES[kind](**options)
    plain.load_state_dict(fused.state_dict())
    for weight in weights(fused):
        weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    return fused, plain


def loss(module, seed, is_first=None, recipe=None, wrap=lambda f, x: f(x), dtype=torch.float32):
    x = randn(seed, 6, 32, dtype=dtype).requires_grad_()
    sizes = [[2, 0, 4]] if isinstance(module, te.GroupedLinear) else []
    with te.autocast(recipe is not None, recipe=recipe):
        y = wrap(lambda x: module(x, *sizes, is_first_microbatch=is_first), x)
    return (y * randn(seed + 9, 6, 32, dtype=dtype)).sum()


def assert_accumulated(fused, plain):
    for own, twin in zip(fused.parameters(), plain.parameters(), strict=True):
        assert (own.grad is None) == (own.ndim == 2)
        assert_same(own.main_grad if own.ndim == 2 else own.grad, twin.grad)


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("recipe", [None, *RECIPES.values()], ids=["none", *RECIPES])
def test_microbatches_add_up_from_the_first(kind, recipe):
    modules = pair(kind)
    for batch in range(2):
        for module in modules:
            module.zero_grad()
            for index in range(2):
                loss(module, batch + index, index == 0, recipe).backward()
        assert_accumulated(*modules)


@every_recipe
def test_a_bf16_weight_adds_its_gradient_in_f32(recipe):
    fused, plain = pair(params_dtype=torch.bfloat16)
    for module in fused, plain.float():
        loss(module, 0, None, recipe, dtype=torch.bfloat16).backward()
    assert_same(fused.weight.main_grad, 1 + plain.weight.grad)


@pytest.mark.parametrize("kind", ["split", "grouped"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints_add_each_gradient_once(kind, use_reentrant):
    fused, plain = pair(kind)
    wrap = functools.partial(checkpoint, use_reentrant=use_reentrant)
    for index in range(3):
        loss(fused, index, index == 0, RECIPES["delayed"], wrap).backward()
        loss(plain, index, index == 0, RECIPES["delayed"]).backward()
    assert_accumulated(fused, plain)


@pytest.mark.parametrize("second_is_first", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda f, x: f(x), functools.partial(checkpoint, use_reentrant=True)]
)
def test_two_uses_in_one_backward_pass_lose_nothing(second_is_first, wrap):
    modules = pair()
    for module in modules:
        (
            loss(module, 0, True, None, wrap) + loss(module, 1, second_is_first, None, wrap)
        ).backward()
    assert_accumulated(*modules)


def test_megatrons_attributes():
    fused, plain = pair()
    weight, buffer = fused.weight, vars(fused.weight).pop("main_grad")
    weight.grad_added_to_main_grad, weight.overwrite_main_grad = False, True
    weight.__fsdp_param__, weight.get_main_grad = True, lambda: buffer
    seen = []
    weight.register_post_accumulate_grad_hook(lambda it: seen.append(it.grad_added_to_main_grad))
    for module in fused, plain:
        loss(module, 0, False).backward()
    assert_same([buffer, weight.grad], [plain.weight.grad, torch.zeros_like(buffer)])
    assert seen == [True]


def test_only_wanted_gradients_are_added():
    fused, _ = pair("split")
    x = randn(0, 6, 32).requires_grad_()
    torch.autograd.grad(fused(x).sum(), x)
    assert (fused.b_weight.main_grad == 1).all()
    del fused.a_weight.requires_grad_(False).main_grad
    fused(x).sum().backward()
    assert (fused.b_weight.main_grad != 1).any()


@pytest.mark.parametrize("buffer", [None, torch.zeros(32), torch.zeros(32, 32, dtype=torch.int32)])
def test_a_missing_or_unfit_buffer_is_named(buffer):
    linear = te.Linear(32, 32, fuse_wgrad_accumulation=True)
    if buffer is not None:
        linear.weight.main_grad = buffer
    with pytest.raises(samebits.Error, match="main_grad"):
        loss(linear, 0).backward()


def test_adamw_does_not_skip_the_weight_in_silence():
    fused, plain = pair()
    for module in fused, plain:
        loss(module, 0, True).backward()
    with pytest.raises(samebits.Error, match="main_grad"):
        te.AdamW(fused.parameters()).step()
    fused.weight.grad = fused.weight.main_grad
    for module in fused, plain:
        te.AdamW(module.parameters()).step()
    assert_same(fused.state_dict(), plain.state_dict())


def test_compiling_is_right_or_refused():
    fused, plain = pair("mlp")
    x = randn(0, 6, 32)
    with pytest.raises(Exception, match="fuse_wgrad_accumulation and"):
        torch.compile(fused, fullgraph=True, backend="aot_eager")(x)
    with pytest.raises(NotImplementedError, match="fuse_wgrad_accumulation"):
        torch.export.export(fused, (x,))
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(fused(x).sum(), fused.fc1_bias, create_graph=True)
    fused.compile(backend="aot_eager")
    for module in fused, plain:
        for index in range(2):
            loss(module, index, index == 0, RECIPES["current"]).backward()
    assert_accumulated(fused, plain)
    torch.compiler.reset()
