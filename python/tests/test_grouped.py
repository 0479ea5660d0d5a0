import copy
import json

import pytest
import torch
from helpers import RECIPES, assert_same, error, every_recipe, gradients, randn

import samebits.torch as te
from samebits import debug
from samebits.recipe import DelayedScaling

SPLITS = [[5, 0, 35], [0, 33, 7], [0, 0, 0], [1, 38, 1]]


def grouped_and_linears(**options):
    torch.manual_seed(0)
    grouped, linears = te.GroupedLinear(3, 40, 24, **options), []
    for group in range(3):
        getattr(grouped, f"bias{group}").data.copy_(randn(group, 24))
        linears.append(te.Linear(40, 24, **options))
        linears[-1].load_state_dict(
            {name: getattr(grouped, f"{name}{group}") for name in ("weight", "bias")}
        )
    return grouped, torch.nn.ModuleList(linears)


def step(module, recipe, sizes, seed=0, is_first=None, dtype=torch.float32):
    x = randn(seed, sum(sizes), 40, dtype=dtype).requires_grad_()
    module.zero_grad()
    with te.autocast(recipe is not None, recipe=recipe):
        if isinstance(module, te.GroupedLinear):
            y = module(x, sizes, is_first)
        else:
            pairs = zip(module, x.split(sizes), strict=True)
            y = torch.cat([linear(rows, is_first) for linear, rows in pairs])
    y.backward(randn(seed + 9, *y.shape, dtype=dtype))
    return [y, x.grad, *gradients(module)]


@pytest.mark.parametrize("recipe", [None, *RECIPES.values()], ids=["none", *RECIPES])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_group_trains_as_a_linear(recipe, dtype):
    modules = grouped_and_linears(params_dtype=dtype)
    optimizers = [te.AdamW(each.parameters(), lr=0.01) for each in modules]
    for seed, sizes in enumerate(SPLITS):
        found, expected = (step(each, recipe, sizes, seed, dtype=dtype) for each in modules)
        assert_same(found, expected)
        for group, size in enumerate(sizes):
            assert all(bool(each.any()) == bool(size) for each in found[2 + 2 * group :][:2])
        for optimizer in optimizers:
            optimizer.step()


def test_it_is_the_product_in_f64_for_any_leading_dimensions():
    grouped, _ = grouped_and_linears()
    x, owners = randn(0, 3, 2, 40), [0, 0, 0, 0, 2, 2]
    weights, biases = (
        torch.stack([getattr(grouped, f"{name}{group}") for group in owners]).double()
        for name in ("weight", "bias")
    )
    expected = torch.einsum("roi,ri->ro", weights, x.double().flatten(0, 1)) + biases
    assert error(grouped(x, torch.tensor([4, 0, 2])), expected.view(3, 2, 24)) < 1e-6
    grouped.return_bias = True
    y, returned = grouped(x, (4, 0, 2))
    assert error(y, (expected - biases).view(3, 2, 24)) < 1e-6
    assert_same(returned, [grouped.bias0, grouped.bias1, grouped.bias2])
    names = [name for name, _ in te.GroupedLinear(2, 4, 4, bias=False).named_parameters()]
    assert names == ["weight0", "weight1"]


@pytest.mark.parametrize(
    "recipe",
    [
        DelayedScaling(amax_history_len=2, amax_compute_algo="most_recent"),
        DelayedScaling(
            amax_history_len=2,
            amax_compute_algo=lambda history: history[0],
            scaling_factor_compute_algo=lambda amax, old, largest, _: largest / amax,
        ),
    ],
)
def test_empty_steps_leave_delayed_scales_alone(recipe):
    idle, _ = grouped_and_linears()
    step(idle, recipe, [9, 9, 9])
    busy = copy.deepcopy(idle)
    for _ in range(3):
        step(idle, recipe, [0, 0, 0])
    assert_same(step(idle, recipe, [9, 9, 9], 1), step(busy, recipe, [9, 9, 9], 1))


@every_recipe
def test_a_group_that_is_empty_in_the_first_microbatch_gets_the_new_weight(recipe):
    modules = grouped_and_linears()
    for module in modules:
        step(module, recipe, [9, 9, 9], is_first=True)
        for parameter in module.parameters():
            parameter.data.neg_()
        step(module, recipe, [9, 0, 9], is_first=True)
    assert_same(step(modules[0], recipe, [9, 9, 9], 0, False), step(modules[1], recipe, [9, 9, 9]))


def test_scaling_state_saves_and_loads():
    (grouped, linears), recipe = grouped_and_linears(), RECIPES["delayed"]
    for module in grouped, linears:
        step(module, recipe, SPLITS[0])
    for key, state in grouped.fp8_meta.items():
        assert_same(state.scale, torch.cat([each.fp8_meta[key].scale for each in linears]))
    loaded, without = te.GroupedLinear(3, 40, 24), grouped_and_linears()[0]
    loaded.load_state_dict(grouped.state_dict())
    expected = step(grouped, recipe, SPLITS[3], 1)
    assert_same(step(loaded, recipe, SPLITS[3], 1), expected)
    assert not torch.equal(step(without, recipe, SPLITS[3], 1)[0], expected[0])


def test_debug_features_reach_each_group_by_its_name(tmp_path):
    grouped, _ = grouped_and_linears(name="experts")
    plain, fp8 = (step(grouped, each, [4, 4, 0])[0] for each in (None, RECIPES["current"]))
    (tmp_path / "debug.yaml").write_text(
        """a:
  enabled: True
  layers: {exact_layer_names: [experts.gemm_1, experts.gemm_2]}
  transformer_engine:
    DisableFP8Layer: {enabled: True}
    LogTensorStats: {enabled: True, stats: [max], tensors: [activation]}"""
    )
    debug.initialize(tmp_path / "debug.yaml", log_dir=tmp_path)
    assert_same(step(grouped, RECIPES["current"], [4, 4, 0])[0], torch.cat([fp8[:4], plain[4:]]))
    debug.step()
    line = json.loads((tmp_path / "samebits_logs/rank-0.jsonl").read_text())
    assert line["layer"] == "experts.gemm_1"
    assert line["value"] == pytest.approx(randn(0, 8, 40)[4:].max().item())


def test_it_compiles():
    grouped, _ = grouped_and_linears()
    expected = step(grouped, RECIPES["current"], SPLITS[0])
    grouped.compile(fullgraph=True, backend="aot_eager")
    assert_same(step(grouped, RECIPES["current"], SPLITS[0]), expected)


@pytest.mark.parametrize(
    "m_splits", [[4, 2], [1, 1, 1], [7, -1, 0], [2.0, 2.0, 2.0], torch.tensor(6), None]
)
def test_bad_splits_are_named(m_splits):
    with pytest.raises((TypeError, ValueError), match="m_splits"):
        te.GroupedLinear(3, 8, 8)(randn(0, 6, 8), m_splits)


def test_transformer_engines_empty_biases_load():
    layer = te.GroupedLinear(2, 4, 4, bias=False)
    state = {"weight0": torch.ones(4, 4), "weight1": torch.ones(4, 4)}
    layer.load_state_dict(state | {"bias0": torch.empty(0), "bias1": torch.empty(0)})
    assert layer.bias0 is None and layer.weight1.sum() == 16
