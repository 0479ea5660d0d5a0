"""A weight without a gradient is quantized once, and again after any change."""

import copy
import ctypes
import gc
import pickle
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import RECIPES, assert_same, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import samebits
import samebits.torch as te
from samebits.torch import _frozen, _watch

MXFP8 = RECIPES["mxfp8"]
stateless = pytest.mark.parametrize("recipe", ["current", "mxfp8", "block"])
X = randn(0, 3, 64).cpu()


@pytest.fixture
def quantized(monkeypatch):
    """A weak reference for each time that a weight is quantized to be kept."""
    made = []

    class Counted(_frozen.Frozen):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(weakref.ref(self))

    monkeypatch.setattr(_frozen, "Frozen", Counted)
    return made


def frozen_layer(weight=None, recipe=MXFP8):
    layer = nn.Linear(64, 40, device="cpu")
    layer.weight = nn.Parameter(randn(1, 40, 64).cpu() if weight is None else weight)
    return te.convert(layer.requires_grad_(False), recipe=recipe)


def passes(layer):
    """Without a gradient, and with that of the input."""
    x = X.clone().requires_grad_()
    y = layer(x)
    return [layer(X), y, *torch.autograd.grad(y, x, y.detach())]


def afresh(layer):
    """A weight that is trained is quantized in each pass."""
    return passes(copy.deepcopy(layer).requires_grad_())


@stateless
def test_an_unchanged_weight_is_quantized_once_to_the_same_bits(recipe, quantized):
    layer = frozen_layer(recipe=RECIPES[recipe])
    for _ in range(3):
        assert_same(passes(layer), afresh(layer))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        found = layer(X)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(found, copy.deepcopy(layer).requires_grad_()(X))
    assert len(quantized) == 1


def _through_address(weight):
    ctypes.c_float.from_address(weight.data_ptr() + 4 * 77).value = 9


def _by_optimizer(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=1, fused=True).step()


def _under_exact(weight):
    with te.exact():
        weight.data.mul_(3)


ROUTES = {
    "in place": lambda w: w.mul_(3),
    "one element of data": lambda w: w.data[1].__setitem__(13, 9),
    "assigning data": lambda w: setattr(w, "data", w * 3),
    "negating view": lambda w: setattr(w, "data", torch._neg_view(w.data)),
    "set_": lambda w: w.set_(w * 3),
    "numpy": lambda w: w.numpy().__setitem__((1, 13), 9),
    "dlpack": lambda w: torch.from_dlpack(w).__setitem__((1, 13), 9),
    "storage": lambda w: w.untyped_storage().__setitem__(4 * 77 + 3, 0x41),
    "address": _through_address,
    "out": lambda w: torch.mul(w, 3, out=w.data),
    "foreach": lambda w: torch._foreach_mul_([w.data], 3),
    "optimizer": _by_optimizer,
    "exact": _under_exact,
    "swap": lambda w: torch.utils.swap_tensors(w, nn.Parameter(w * 3, requires_grad=False)),
    "shared memory": lambda w: w.share_memory_().mul_(3),
}


@pytest.mark.parametrize("change", ROUTES.values(), ids=ROUTES)
def test_a_change_by_any_route_is_seen(change):
    layer = frozen_layer()
    before = passes(layer)[0]
    change(layer.weight)
    assert_same(layer(X[:1]), afresh(layer)[0][:1])
    assert_same(passes(layer), afresh(layer))
    assert not torch.equal(layer(X), before)


ALIASES = {
    "numpy": lambda w: w.numpy(),
    "dlpack": np.from_dlpack,
    "dlpack of data": lambda w: np.from_dlpack(w.data),
    "data": lambda w: w.data,
}


@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
def test_so_is_one_through_an_alias_from_before(alias):
    layer = frozen_layer()
    values = alias(layer.weight)
    before = passes(layer)[0]
    if isinstance(values, np.ndarray):
        ctypes.c_float.from_address(values.ctypes.data + 4 * 77).value = 9
    else:
        values[1, 13] = 9
    assert_same(layer(X[:1]), afresh(layer)[0][:1])
    assert_same(passes(layer), afresh(layer))
    assert not torch.equal(layer(X), before)


def test_so_is_an_overwrite_through_an_address_from_before():
    layer, new = frozen_layer(), randn(2, 40, 64).cpu()
    address = layer.weight.data_ptr()
    passes(layer)
    ctypes.memmove(address, new.data_ptr(), new.nbytes)
    assert_same(layer(X[:1]), afresh(layer)[0][:1])


def test_and_a_pass_of_several_rows_sees_one_element_written_there(monkeypatch):
    monkeypatch.setattr(_watch, "_PIECE_BYTES", 3000)
    layer = frozen_layer()
    address = layer.weight.data_ptr()
    for at in 77, 40 * 64 - 1:
        before = passes(layer)[0]
        ctypes.c_float.from_address(address + 4 * at).value = 9
        assert not torch.equal(layer(X), before)
        assert_same(layer(X[:1]), afresh(layer)[0][:1])
        assert_same(passes(layer), afresh(layer))


def test_a_step_of_decoding_does_not_read_the_weight(monkeypatch):
    layer = frozen_layer()
    expected = layer(X)
    monkeypatch.delattr(samebits._native, "fingerprint")
    assert_same(layer(X[:, None])[:, 0], expected)


def test_memory_of_a_file_or_of_numpy_is_kept_too(tmp_path, quantized):
    array = randn(1, 40, 64).cpu().numpy().copy()
    safetensors.torch.save_file({"w": torch.from_numpy(array).bfloat16()}, tmp_path / "w")
    mapped = frozen_layer(safetensors.torch.load_file(tmp_path / "w")["w"])
    lent = frozen_layer(torch.from_numpy(array))
    for count in 2, 2, 4:
        if count == 4:
            array[1, 13] = mapped.weight.data[1, 13] = 9
        for layer in mapped, lent:
            assert_same(passes(layer), afresh(layer))
        assert len(quantized) == count


def test_a_weight_whose_readers_take_the_mark_off_comes_to_be_hashed(quantized):
    layer = frozen_layer()
    for _ in range(10):
        layer(X), layer.weight.data_ptr()
    assert len(quantized) == 4
    layer.weight.data[1, 13] = 9
    assert_same(passes(layer), afresh(layer))


def test_layers_that_share_a_weight_all_see_its_change():
    first, second = frozen_layer(), frozen_layer(recipe=RECIPES["current"])
    second.weight = first.weight
    for _ in range(2):
        for layer in first, second:
            assert_same(passes(layer), afresh(layer))
        first.weight.data.mul_(3)


def test_transposed_weights_and_experts_are_kept_and_watched(quantized):
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=32)
    moe = dict(intermediate_size=32, num_key_value_heads=2, num_local_experts=2)
    tokens = torch.arange(8, device="cpu")[None]
    for config, products in [
        (transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0), 5),
        (transformers.MixtralConfig(**sizes, **moe), 9),
    ]:
        model = transformers.AutoModelForCausalLM.from_config(config).cpu().eval()
        te.convert(model, recipe=MXFP8)
        for _ in range(2):
            expected = copy.deepcopy(model)(tokens).logits
            quantized.clear()
            with torch.no_grad():
                assert_same([model(tokens).logits for _ in range(2)], [expected] * 2)
            assert len(quantized) == products
            for each in model.parameters():
                each.data.mul_(1.5)


def test_the_codes_go_with_the_weight_or_when_it_is_trained(quantized):
    dropped, trained = frozen_layer(), frozen_layer()
    size = len(pickle.dumps(dropped))
    passes(dropped), passes(trained)
    assert len(pickle.dumps(dropped)) == size and len(quantized) == 2
    del dropped
    trained.requires_grad_()(X)
    gc.collect()
    assert [each() for each in quantized] == [None, None]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_may_find_the_codes_in_only_one_of_its_passes(is_reentrant):
    layer, x = frozen_layer(), X.clone().requires_grad_()
    alias = layer.weight.data
    y = checkpoint(layer, x, use_reentrant=is_reentrant)
    del alias
    y.backward(y.detach())
    assert_same([y, x.grad], afresh(layer)[1:])


def test_a_backward_pass_has_the_weight_of_its_forward_pass():
    layer, x = frozen_layer(), X.clone().requires_grad_()
    expected, y = afresh(layer)[2], layer(x)
    layer.weight.data.mul_(3)
    passes(layer)
    assert_same(torch.autograd.grad(y, x, y.detach())[0], expected)
