"""Saving, loading and copying."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_same, error, every_module, five_modules, randn

import samebits
import samebits.torch as te
from samebits.recipe import DelayedScaling


def train(module, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        with te.autocast(recipe=DelayedScaling(amax_history_len=5)):
            y = module(randn(step, 5, 2, 32, dtype=torch.bfloat16) * (3 - step))
        optimizer.zero_grad()
        y.square().sum().backward()
        optimizer.step()
    return module.state_dict()


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@every_module
@pytest.mark.parametrize("store", [through_torch_save, through_safetensors])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(index, store):
    first, second = (five_modules(params_dtype=torch.bfloat16)[index] for _ in range(2))
    optimizers = te.AdamW(first.parameters()), te.AdamW(second.parameters())
    second.load_state_dict(store(train(first, optimizers[0], [0, 1])))
    optimizers[1].load_state_dict(through_torch_save(optimizers[0].state_dict()))
    assert (second.fp8_meta["scaling_bwd"].scale[0] != 1).item()
    assert_same(train(second, optimizers[1], [2]), train(first, optimizers[0], [2]))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("then_load", [False, True])
def test_a_distributed_checkpoint_loads_into_a_new_module(then_load, tmp_path):
    first, second = (five_modules(params_dtype=torch.bfloat16)[4] for _ in range(2))
    optimizers = [torch.optim.SGD(each.parameters(), 1e-3) for each in (first, second)]
    dcp.save(train(first, optimizers[0], [0, 1]), checkpoint_id=tmp_path)
    dcp.load(state := second.state_dict(), checkpoint_id=tmp_path)
    if then_load:
        second.load_state_dict(state)
    assert_same(train(second, optimizers[1], [2]), train(first, optimizers[0], [2]))


def test_a_change_of_type_keeps_the_scaling_state():
    layer = five_modules(params_dtype=torch.bfloat16)[0]
    state = train(layer, te.AdamW(layer.parameters()), [0])["_extra_state"].clone()
    assert_same(layer.half().float().type(torch.bfloat16).get_extra_state(), state)
    assert safetensors.torch.load(state.numpy().tobytes())["length_fwd"] == 5


@pytest.mark.parametrize("recipe", [None, DelayedScaling()])
def test_a_running_average_of_state_dicts_runs_and_loads(recipe):
    layer, average, x = te.Linear(32, 32), te.Linear(32, 32), randn(0, 5, 32)
    with te.autocast(recipe=recipe):
        layer(x).sum().backward()
        average.load_state_dict(layer.state_dict())
        for old, new in zip(
            average.state_dict().values(), layer.state_dict().values(), strict=True
        ):
            old.copy_(0.9 * old + 0.1 * new * 0.99)
        y = average(x)
    assert error(y, average(x)) < 0.1
    layer.load_state_dict(average.state_dict())


def test_a_load_drops_the_amaxes_that_were_waiting():
    layer, x = te.convert(te.Linear(4, 4), recipe=DelayedScaling()), torch.full((4,), 7.0)
    layer(x * 1e6)
    layer.load_state_dict(te.Linear(4, 4).state_dict())
    layer(x).sum().backward()
    assert layer.fp8_meta["scaling_fwd"].scale[0] == 64


def test_copies_have_scaling_state_of_their_own():
    layer = five_modules(params_dtype=torch.bfloat16)[4]
    state = copy.deepcopy(train(layer, te.AdamW(layer.parameters()), [0]))
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    train(layer, te.AdamW(layer.parameters()), [1])
    assert_same([each.state_dict() for each in copies], [state, state])


def test_version_1_of_the_scaling_state_loads():
    layer = te.Linear(2, 2)
    layer.load_state_dict(
        safetensors.torch.load_file(Path(__file__).parent / "linear-v1.safetensors")
    )
    assert layer.fp8_meta["scaling_fwd"].scale.tolist() == [64, 224, 1]
    assert layer.fp8_meta["scaling_bwd"].amax_history.tolist() == [[0, 0], [1, 0]]


def test_version_1_of_a_whole_layers_state_goes_to_its_parts():
    state = safetensors.torch.load_file(Path(__file__).parent / "transformer-v1.safetensors")
    stored, layer = (
        safetensors.torch.load(state["_extra_state"].numpy().tobytes()),
        te.TransformerLayer(4, 4, 2),
    )
    layer.load_state_dict(state)
    products = (
        "self_attention.layernorm_qkv.",
        "self_attention.proj.",
        "layernorm_mlp.fc1_",
        "layernorm_mlp.fc2_",
    )
    for suffix in ("fwd", "bwd"):
        for kind, found in vars(layer.fp8_meta[f"scaling_{suffix}"]).items():
            assert_same(
                found, torch.cat([stored[f"{each}{kind}_{suffix}"] for each in products], -1)
            )


def test_transformer_engines_state_dict_loads():
    layer = te.TransformerLayer(8, 8, 2, output_layernorm=True)
    pickled = torch.frombuffer(bytearray(pickle.dumps({"scale_fwd": 1})), dtype=torch.uint8)
    state = {name: each + 1 for name, each in layer.named_parameters()}
    owners = (
        "self_attention.qkv",
        "self_attention.core_attention",
        "self_attention.proj",
        "layernorm_mlp",
        "layernorm",
    )
    for extra in (pickled, pickled[:0], None, io.BytesIO()):
        layer.load_state_dict(state | {f"{owner}._extra_state": extra for owner in owners})
        assert_same(dict(layer.named_parameters()), state)


def test_plain_and_damaged_states():
    layer, plain = te.Linear(2, 2), torch.nn.Linear(2, 2).state_dict()
    layer.load_state_dict(plain)
    assert_same(layer.weight, plain["weight"])
    with te.autocast(recipe=DelayedScaling()):
        layer(torch.ones(1, 2))
    state, other = layer.get_extra_state().clone(), te.LayerNormMLP(2, 2)
    newer = bytearray(state.numpy().tobytes().replace(b'"version":"2"', b'"version":"3"'))
    for module, bad, message in [
        (layer, state[:-1], "damaged"),
        (layer, state.float(), "float32"),
        (layer, torch.frombuffer(newer, dtype=torch.uint8), "samebits-scaling 3"),
        (other, state, "belongs to no layer"),
    ]:
        with pytest.raises(samebits.Error, match=message):
            module.set_extra_state(bad)
    assert_same(layer.get_extra_state(), state)
