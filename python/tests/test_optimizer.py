"""`AdamW`, against PyTorch's and with PyTorch's tools."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_same, error, randn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import samebits
import samebits.torch as te

both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def weight(dtype=torch.float32):
    return torch.nn.Parameter(randn(0, 40, 30, dtype=dtype))


def train(optimizer, steps):
    for step in steps:
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = randn(step, *parameter.shape, dtype=parameter.dtype)
        optimizer.step()
    optimizer.zero_grad()
    return optimizer.param_groups[0]["params"]


@both_types
@pytest.mark.parametrize("maximize", [False, True])
def test_adamw_equals_pytorchs_in_f64(dtype, maximize):
    ours = weight(dtype)
    exact = torch.nn.Parameter(ours.detach().double())
    settings = {"lr": 1e-3, "betas": (0.8, 0.95), "weight_decay": 0.1, "maximize": maximize}
    optimizers = te.AdamW([ours], **settings), torch.optim.AdamW([exact], **settings)
    for step in range(20):
        ours.grad = randn(step, 40, 30, dtype=dtype)
        exact.grad = ours.grad.double()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] *= 0.9
            optimizer.step()
    assert error(optimizers[0].state[ours].get("master_param", ours), exact) < 1e-6
    ours.data.fill_(5)
    optimizers[0].step()
    assert error(ours, torch.full_like(ours, 5)) < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"foreach": True},
        {"fused": True},
        {"capturable": True, "amsgrad": False, "differentiable": False},
        {"lr": torch.tensor(1e-3, dtype=torch.float64)},
    ],
)
def test_pytorchs_options_for_speed_change_no_bit(options):
    found = train(te.AdamW([weight()], **options), range(3))
    assert_same(found, train(te.AdamW([weight()]), range(3)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("amsgrad", True),
        ("differentiable", True),
        ("decoupled_weight_decay", False),
        ("lr", float("nan")),
        ("betas", (0.9, 1)),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused_however_it_arrives(name, value):
    optimizer = te.AdamW([weight()])
    state = optimizer.state_dict()
    state["param_groups"][0][name] = value

    def set_and_step():
        optimizer.param_groups[0][name] = value
        train(optimizer, [0])

    for attempt in (
        lambda: te.AdamW([{"params": [weight()], name: value}]),
        lambda: optimizer.load_state_dict(state),
        set_and_step,
    ):
        with pytest.raises(samebits.Error, match=name):
            attempt()


@pytest.mark.parametrize(
    ("gradient", "cause"),
    [
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.eye(2, dtype=torch.complex64), "complex"),
        (torch.eye(2, dtype=torch.float64), "float64"),
    ],
)
def test_a_refused_step_changes_nothing(gradient, cause):
    sound, other = weight(), torch.nn.Parameter(gradient.to_dense().clone())
    sound.grad, other.grad = torch.ones_like(sound), gradient
    optimizer = te.AdamW([sound, other])
    with pytest.raises(samebits.Error, match=cause):
        optimizer.step()
    assert_same(sound, weight())
    assert not optimizer.state


@pytest.mark.parametrize("path", ["foreach", "fused"])
@pytest.mark.parametrize(
    "kinds", [(te.AdamW, torch.optim.AdamW), (torch.optim.AdamW, te.AdamW)], ids=["to", "from"]
)
def test_a_run_moves_to_and_from_pytorchs_optimizer(kinds, path):
    parameter, options = weight(), {path: True, "maximize": True, "lr": 0.1}
    first, second = kinds[0]([parameter], **options), kinds[1]([parameter])
    train(first, range(3))
    second.load_state_dict(first.state_dict())
    expected = train(torch.optim.AdamW([weight()], **options), range(6))
    assert error(train(second, range(3, 6))[0], expected[0]) < 1e-6


@both_types
def test_a_state_with_an_integer_step_and_four_settings_resumes(dtype):
    parameter = weight(dtype)
    first, second = te.AdamW([parameter]), te.AdamW([parameter], lr=1)
    train(first, range(3))
    state = copy.deepcopy(first.state_dict())
    state["state"][0]["step"] = torch.tensor(3)
    kept = "params", "lr", "betas", "eps", "weight_decay"
    state["param_groups"] = [{name: state["param_groups"][0][name] for name in kept}]
    second.load_state_dict(state)
    assert second.state[parameter]["step"].dtype == torch.float32
    assert_same(train(second, range(3, 6)), train(te.AdamW([weight(dtype)]), range(6)))


def test_load_hooks_see_the_whole_state_and_another_optimizers_is_refused():
    parameter, seen = weight(), []
    optimizer, other = te.AdamW([parameter]), torch.optim.Adamax([parameter])
    train(optimizer, [0])
    optimizer.register_load_state_dict_pre_hook(lambda _, given: seen.append({*given["state"][0]}))
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append({*own.state[parameter]}))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [{"step", "exp_avg", "exp_avg_sq"}] * 2
    train(other, [0])
    with pytest.raises(samebits.Error, match="lacks exp_avg_sq"):
        optimizer.load_state_dict(other.state_dict())


@both_types
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_resumes_to_the_unbroken_runs_bits(dtype, tmp_path):
    models = [torch.nn.Linear(30, 40, dtype=dtype) for _ in range(2)]
    first, second = (te.AdamW(model.parameters()) for model in models)
    train(first, range(3))
    dcp.save(dict(zip("mo", get_state_dict(models[0], first), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(models[1], second), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(models[1], second, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_same(train(second, range(3, 6)), train(first, range(3, 6)))


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_unscales_and_skips_an_overflow(fused):
    parameter = weight()
    optimizer = te.AdamW([parameter], fused=fused)
    scaler = torch.amp.GradScaler(parameter.device.type)
    for gradient in (randn(0, 40, 30), torch.inf, randn(1, 40, 30)):
        optimizer.zero_grad()
        scaler.scale((parameter * gradient).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same([parameter], train(te.AdamW([weight()]), range(2)))
