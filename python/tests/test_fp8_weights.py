import copy
import io
import json

import pytest
import torch
from helpers import RECIPES, assert_same, error, every_recipe, gradients, randn
from torch.utils.checkpoint import checkpoint

import samebits
import samebits.torch as te
from samebits import debug
from samebits.recipe import Float8BlockScaling, Float8CurrentScaling, MXFP8BlockScaling

SCHEMES = {
    "delayed": ("tensor", "f32"),
    "current": ("tensor", "f32"),
    "mxfp8": ("1x32", "e8m0-ceil"),
    "block": ("128x128", "pow2"),
}
STATELESS = [
    RECIPES["current"],
    RECIPES["block"],
    Float8CurrentScaling(use_power_2_scales=True, amax_epsilon=0.5),
    Float8CurrentScaling(backward_override="dequantized"),
    MXFP8BlockScaling(enable_2d_quantization=True),
    Float8BlockScaling(use_f32_scales=True),
]
every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def make(recipe=None, kind=te.Linear, sizes=(160, 40), *, seed=0, fp8=True, keep=False, **options):
    torch.manual_seed(seed)
    with te.quantized_model_init(fp8, recipe, keep):
        return kind(*sizes, **options)


def values(module):
    return {name: 1 * each.detach() for name, each in module.named_parameters()}


def plain_twin(module, *arguments, **options):
    twin = make(None, *arguments, fp8=False, **options)
    twin.load_state_dict(module.state_dict())
    return twin


def run(module, recipe, seed=0, wrap=lambda module, x: module(x)):
    dtype = next(module.parameters()).dtype
    x = randn(seed, 3, 2, 160, dtype=dtype).requires_grad_()
    module.zero_grad()
    with te.autocast(recipe is not None, recipe=recipe):
        y = wrap(module, x)
    y.backward(randn(seed + 9, *y.shape, dtype=dtype))
    return [y, x.grad, *gradients(module)]


def rounded(weight, name="current"):
    return samebits.dequantize(samebits.quantize(weight.detach(), "e4m3", *SCHEMES[name]))


def saved(anything):
    torch.save(anything, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("name", RECIPES)
def test_a_weight_holds_only_the_codes_of_its_initial_values(name):
    weight = make(RECIPES[name], sizes=(256, 256)).weight
    assert isinstance(weight, torch.nn.Parameter) and weight.dtype == torch.float32
    assert_same(weight.dequantize(), rounded(make(sizes=(256, 256), fp8=False).weight, name))
    assert type(weight.dequantize()) is torch.Tensor
    held = sum(each.untyped_storage().nbytes() for each in weight.codes[:3])
    assert weight.numel() < held < len(saved(weight)) < 1.1 * weight.numel()
    assert weight.get_high_precision_init_val() is None


def test_scopes_nest_and_have_their_other_names():
    from samebits.torch.fp8 import fp8_model_init
    from samebits.torch.quantization import quantized_model_init

    with fp8_model_init(preserve_high_precision_init_val=True):
        with quantized_model_init(enabled=False):
            torch.manual_seed(0)
            plain = te.Linear(8, 8)
        torch.manual_seed(0)
        weight = te.Linear(8, 8).weight
    assert type(plain.weight) is type(te.Linear(8, 8).weight) is torch.nn.Parameter
    assert_same(weight.get_high_precision_init_val(), plain.weight)
    weight.clear_high_precision_init_val()
    assert weight.get_high_precision_init_val() is None


@pytest.mark.parametrize("recipe", STATELESS)
@every_type
def test_adamw_trains_to_the_bits_of_ordinary_weights(recipe, dtype):
    modules = [
        make(recipe, te.LayerNormMLP, fp8=fp8, keep=True, params_dtype=dtype)
        for fp8 in (True, False)
    ]
    optimizers = [te.AdamW(each.parameters(), lr=1e-4) for each in modules]
    for seed in range(3):
        assert_same(*(run(each, recipe, seed) for each in modules))
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("recipe", [RECIPES["mxfp8"], Float8BlockScaling(w_block_scaling_dim=1)])
def test_blocks_along_columns_are_made_from_its_values(recipe):
    module = make(recipe)
    found = run(module, recipe)
    assert_same(found, run(plain_twin(module), recipe))
    assert_same(found[0], run(make(fp8=False), recipe)[0])


def test_delayed_scaling_takes_the_codes_as_they_are():
    module, twin = make(RECIPES["delayed"]), make(fp8=False)
    for seed in range(3):
        assert_same(*(run(each, RECIPES["delayed"], seed) for each in (module, twin)))


def test_mxfp8_scales_of_every_size_reach_the_product():
    weight = torch.ldexp(torch.full((277, 160), 1.9), torch.arange(-149, 128)[:, None] // 2)
    weight = weight * torch.ldexp(torch.ones(277, 1), (torch.arange(-149, 128)[:, None] + 1) // 2)
    weight[0, 0], weight[1, 0] = torch.inf, torch.nan
    found = []
    for fp8 in True, False:
        module = make(RECIPES["mxfp8"], sizes=(160, 277), fp8=fp8)
        module.weight.data.copy_(weight)
        with torch.no_grad(), te.autocast(recipe=RECIPES["mxfp8"]):
            found.append(module(torch.eye(160)[:2] / 4))
    assert_same(*found)


@pytest.mark.parametrize("recipe", [None, RECIPES["mxfp8"]])
def test_another_recipe_or_none_runs_on_its_values(recipe):
    module = make()
    assert_same(run(module, recipe), run(plain_twin(module), recipe))


@every_recipe
@pytest.mark.parametrize("fuse_qkv_params", [False, True])
def test_a_transformer_layer_has_fp8_weights(recipe, fuse_qkv_params):
    options = dict(fuse_qkv_params=fuse_qkv_params, hidden_dropout=0, attention_dropout=0)
    layer = make(recipe, te.TransformerLayer, (160, 32, 4), keep=True, **options)
    twin = make(None, te.TransformerLayer, (160, 32, 4), fp8=False, **options)
    assert all(hasattr(each, "codes") == (each.ndim == 2) for each in layer.parameters())
    # Parts have scales of their own, where the twin's joined weight shares them.
    is_exact = fuse_qkv_params or recipe.mxfp8()
    for found, expected in zip(run(layer, recipe)[:2], run(twin, recipe), strict=False):
        assert error(found, expected) <= (1e-6 if is_exact else 0.02)


@every_recipe
def test_joining_the_parts_of_a_split_weight_rounds_nothing_again(recipe):
    module = make(recipe, parameters_split={"a": 8, "b": 32})
    module.a_weight.data.copy_(randn(0, 8, 160) / 13)
    with te.autocast(recipe=recipe):
        found = module(torch.eye(160) * 448)
    expected = torch.cat([module.a_weight, module.b_weight]).T * 448
    assert error(found, expected) < 1e-5
    found.sum().backward()
    assert (module.a_weight.grad.shape, module.b_weight.grad.shape) == ((8, 160), (32, 160))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_groups_checkpoints_and_main_grad(use_reentrant):
    recipe, sizes = RECIPES["block"], (2, 160, 40)
    module = make(recipe, te.GroupedLinear, sizes, fuse_wgrad_accumulation=True)
    twin = make(None, te.GroupedLinear, sizes, fp8=False)
    for weight in module.weight0, module.weight1:
        weight.main_grad = torch.zeros_like(weight)
    found = run(
        module, recipe, 0, lambda f, x: checkpoint(f, x, [0, 6], use_reentrant=use_reentrant)
    )
    found[2], found[4] = module.weight0.main_grad, module.weight1.main_grad
    assert_same(found, run(twin, recipe, 0, lambda f, x: f(x, [0, 6])))


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_way_of_setting_it_quantizes(name, mode):
    new = randn(0, 40, 160)

    def in_pieces(module):
        module.weight.data[:24] = new[:24]
        module.weight.T.chunk(5, 1)[3].copy_(new[24:32].T)
        module.weight.reshape(-1)[32 * 160 :] = new[32:].flatten()

    for write in (
        lambda module: module.weight.copy_(new),
        lambda module: module.weight.data.__setitem__(slice(None), new),
        lambda module: module.load_state_dict({"weight": new}, strict=False),
        lambda module: module.load_state_dict({"weight": new}, strict=False, assign=True),
        in_pieces,
    ):
        module = make(RECIPES[name])
        with mode():
            write(module)
            assert_same(module.weight.dequantize(), rounded(new, name))


@every_recipe
@every_type
def test_state_dicts_and_copies_keep_the_bits(recipe, dtype):
    options = dict(params_dtype=dtype, parameters_split=["a", "b"] if recipe.mxfp8() else None)
    module, loaded, cloned = (make(recipe, seed=seed, **options) for seed in range(3))
    run(module, recipe)
    loaded.load_state_dict(torch.load(io.BytesIO(saved(module.state_dict())), weights_only=True))
    cloned.load_state_dict({name: each.clone() for name, each in module.state_dict().items()})
    pickled = torch.load(io.BytesIO(saved(module)), weights_only=False)
    others = [loaded, cloned, copy.deepcopy(module), pickled]
    expected = run(module, recipe, 1)
    for other in others:
        assert_same(next(other.parameters()).codes[:3], next(module.parameters()).codes[:3])
        assert_same(run(other, recipe, 1), expected)


def test_a_saved_weight_of_a_later_version_is_refused():
    restore, (*saved_parts, version) = make().weight.__reduce_ex__(2)
    with pytest.raises(samebits.Error, match=f"version {version + 1}"):
        restore(*saved_parts, version + 1)


def test_it_stays_fp8_when_its_module_is_cast_or_materialized():
    module = make(keep=True)
    weight, expected = module.weight, values(module)
    late = make(device="meta", keep=True)
    assert late(torch.empty(2, 160, device="meta")).shape == (2, 40)
    torch.manual_seed(0)
    late.reset_parameters()
    assert_same(values(late), expected)
    assert_same(late.weight.get_high_precision_init_val(), weight.get_high_precision_init_val())
    empty = make(device="meta").to_empty(device=weight.device)
    empty.load_state_dict(module.state_dict())
    assert_same(empty.weight.codes[:3], weight.codes[:3])
    assert module.bfloat16().weight is weight and weight.dequantize().dtype == torch.bfloat16
    assert_same(values(module.float()), expected)
    torch.nn.ParameterList([weight]).half()
    assert_same(weight.dequantize(), expected["weight"].half())


def test_replicas_that_were_made_differently_stay_alike_once_they_are_set():
    replicas, masters = [make(seed=seed, keep=True) for seed in range(2)], []
    sent = replicas[0].weight.dequantize().detach()
    for replica in replicas:
        replica.weight.data.copy_(sent)
        replica.weight.grad = randn(0, 40, 160)
        (optimizer := te.AdamW([replica.weight])).step()
        masters.append(optimizer.state[replica.weight]["master_param"])
    assert_same(*masters)


def test_small_steps_add_up_and_resume():
    module = make()
    start, optimizer = module.weight.dequantize(), te.AdamW([module.weight], 1e-5, weight_decay=0)
    for index in range(100):
        if index == 50:
            files = io.BytesIO(saved([module.state_dict(), optimizer.state_dict()]))
        module.weight.grad = torch.ones_like(start)
        optimizer.step()
    master = optimizer.state[module.weight]["master_param"]
    assert error(master - start, torch.full_like(start, -1e-3)) < 1e-3
    assert_same(module.weight.dequantize(), rounded(master))
    resumed = make(seed=1)
    optimizer = te.AdamW([resumed.weight])
    for each, state in zip([resumed, optimizer], torch.load(files), strict=True):
        each.load_state_dict(state)
    resumed.weight.grad = torch.ones_like(start)
    for _ in range(50):
        optimizer.step()
    assert_same(values(resumed), values(module))
    resumed.weight.data.fill_(2)
    optimizer.step()
    assert error(resumed.weight, torch.full_like(start, 2)) < 1e-4


@every_recipe
@pytest.mark.parametrize("split", [None, ["a", "b"]])
def test_master_weights_are_cast_into_it(recipe, split):
    module, twin = (make(recipe, parameters_split=split) for _ in range(2))
    weight, twins = next(module.parameters()), next(twin.parameters())
    master = randn(0, *weight.shape)
    twins.data.copy_(master)
    te.cast_master_weights_to_fp8([weight], [master.flatten()], [0])
    assert_same(weight.codes[:3], twins.codes[:3])
    assert error(weight, master) < 0.03
    assert_same(run(module, recipe), run(twin, recipe))


class CopyingSGD(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.copy_(parameter - 1e-3 * parameter.grad)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, CopyingSGD])
def test_other_optimizers_are_refused(optimizer):
    module = make()
    before = values(module)
    run(module, RECIPES["current"])
    with pytest.raises(NotImplementedError, match=r"samebits\.torch\.AdamW"):
        optimizer(module.parameters()).step()
    assert_same(values(module), before)


def test_what_would_lose_a_write_is_refused():
    module = make()
    weight = module.weight
    for change in (
        lambda: weight.data[:4].sub_(1e-6),
        lambda: setattr(weight, "data", weight.data - 1e-6),
        lambda: torch.mul(weight.data, 2, out=weight.data),
        lambda: torch._foreach_add_([weight.data], 1e-6),
        module.share_memory,
        weight.data_ptr,
        lambda: torch.export.export(module, (randn(0, 2, 160),)),
    ):
        with pytest.raises(NotImplementedError, match="quantized_model_init"):
            change()


@every_recipe
def test_debug_features_see_its_values(recipe, tmp_path):
    def start(feature):
        debug.end_debug()
        (tmp_path / "debug.yaml").write_text(
            f"a: {{enabled: True, layers: {{layer_types: [all]}}, transformer_engine: {feature}}}"
        )
        debug.initialize(tmp_path / "debug.yaml", log_dir=tmp_path)

    module, expected, plain = make(recipe), run(make(recipe), recipe), run(make(recipe), None)
    start("{LogTensorStats: {enabled: True, stats: [l2_norm], tensors: [weight]}}")
    assert_same(run(module, recipe), expected)
    debug.step()
    line = json.loads((tmp_path / "samebits_logs/rank-0.jsonl").read_text())
    assert line["value"] == pytest.approx(module.weight.double().norm().item(), rel=1e-6)
    start("{DisableFP8Layer: {enabled: True}}")
    assert_same(run(module, recipe), plain)


def test_compiling_is_right_or_refused():
    module, recipe = make(None, te.LayerNormMLP), RECIPES["current"]
    expected = run(module, recipe)
    with pytest.raises(Exception, match="quantized_model_init"):
        run(torch.compile(module, fullgraph=True, backend="aot_eager"), recipe)
    assert_same(run(torch.compile(module, backend="aot_eager"), recipe), expected)
    torch.compiler.reset()
