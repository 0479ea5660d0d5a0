"""PyTorch's own tools on our modules: hooks, torch.func, torch.compile and export."""

import copy
import importlib

import pytest
import torch
from helpers import RECIPES, assert_same, error, every_module, five_modules, gradients, randn
from torch.utils.checkpoint import checkpoint

import samebits
import samebits.torch as te
from samebits.recipe import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling


def step(module, recipe, call=None, size=1):
    x = (randn(0, 5, 2, 32) * size).requires_grad_()
    module.zero_grad()
    torch.manual_seed(1)
    with te.autocast(recipe is not None, recipe=recipe):
        y = (call or module)(x)
    y.backward(randn(1, 5, 2, 32))
    return [y, x.grad, *gradients(module)]


@every_module
def test_saved_tensor_hooks_get_all_that_backward_needs(index):
    module, packed = five_modules()[index], []
    expected = step(module, MXFP8BlockScaling())

    def pack(tensor):
        packed.append(tensor)
        return copy.deepcopy(tensor.detach())

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        assert_same(step(module, MXFP8BlockScaling()), expected)
    assert any(each.dtype == torch.uint8 and each.shape == (10, 32) for each in packed)


def test_a_frozen_layer_saves_only_its_weights_codes():
    layer, sizes = te.Linear(32, 16).requires_grad_(False), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t)
    with hooks, te.autocast():
        layer(randn(0, 100, 32).requires_grad_())
    assert sum(sizes) == 32 * 16 + 4


@every_module
@pytest.mark.parametrize("recipe", [None, DelayedScaling()])
def test_func_grad_has_the_bits_of_backward(index, recipe):
    module, x, target = five_modules()[index].eval(), randn(0, 5, 2, 32), torch.ones(5, 2).long()

    @te.autocast(recipe=recipe)
    def loss(parameters):
        y = torch.func.functional_call(module, parameters, x)
        return te.parallel_cross_entropy(y, target, reduce_loss=True)

    parameters = dict(module.named_parameters())
    fresh = copy.deepcopy(module.state_dict())
    loss(parameters).backward()
    expected = copy.deepcopy(module.state_dict())
    module.load_state_dict(fresh)
    assert_same(list(torch.func.grad(loss)(parameters).values()), gradients(module))
    assert_same(module.state_dict(), expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_drops_no_gradient():
    layers = torch.nn.Linear(32, 32), torch.nn.ReLU(inplace=True), torch.nn.Linear(32, 8)
    model = te.convert(torch.nn.Sequential(*layers), recipe=MXFP8BlockScaling())
    x = randn(0, 2, 3, 32).requires_grad_()
    found, expected = (
        torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
        for y in (torch.vmap(model)(x), torch.stack([model(each) for each in x]))
    )
    assert max(map(error, found, expected)) < 1e-6


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("kind", ["linear", "norm", "transformer", "loss"])
def test_a_second_derivative_raises(fp8, kind):
    function = {
        "linear": te.Linear(32, 32),
        "norm": te.LayerNorm(32),
        "transformer": five_modules()[4].eval(),
        "loss": lambda x: te.parallel_cross_entropy(x, torch.ones(5, 2).long()),
    }[kind]
    x, total = randn(0, 5, 2, 32).requires_grad_(), te.autocast(fp8)(lambda x: function(x).sum())
    (dx,) = torch.autograd.grad(total(x), x, create_graph=True)
    for differentiate in (
        lambda: (x.sum() + dx.square().sum()).backward(retain_graph=True),
        lambda: torch.autograd.grad(x.sum() + dx.square().sum(), x),
        lambda: torch.func.grad(lambda x: torch.func.grad(total)(x).square().sum())(x),
    ):
        with pytest.raises(samebits.Error, match="no second derivative"):
            differentiate()
    with torch.no_grad(), pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(total, (x,), (x,))


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return lambda module, **options: torch.compile(
        module, **{"fullgraph": True, "backend": "aot_eager", **options}
    )


def test_a_compiled_layer_follows_the_scope_with_the_eager_bits(compiled):
    eager, module = five_modules()[4], five_modules()[4]
    call = compiled(module)
    for recipe, size in [(None, 1), *[(RECIPES["delayed"], size) for size in (1, 30, 1)]]:
        assert_same(step(module, recipe, call, size), step(eager, recipe, size=size))
    assert_same(step(module, RECIPES["mxfp8"], call), step(eager, RECIPES["mxfp8"]))
    assert_same(module.state_dict(), eager.state_dict())


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_compilers_still_take_no_grad_once_it_is_wrapped(compiled):
    def function(x):
        with torch.no_grad():
            y = x * 2
        return x * y

    def with_break(x):
        with torch.no_grad():
            y = torch.compiler.disable(torch.mul)(x, 2)
        return x * y

    x = randn(0, 4).requires_grad_()
    with te.autocast():
        calls = (
            torch.jit._script.script(function),
            compiled(function),
            compiled(with_break, fullgraph=False),
        )
        for call in calls:
            assert_same(torch.autograd.grad(call(x).sum(), x), [x * 2])


@pytest.mark.parametrize("breaks", [False, True])
def test_a_scope_inside_a_compiled_function(compiled, breaks):
    layer, recipe = five_modules()[0], MXFP8BlockScaling()

    def function(x):
        with te.autocast():
            x = layer(x)
            if breaks:
                x = checkpoint(torch.compiler.disable(layer), x, use_reentrant=True)
            with te.autocast(recipe=recipe):
                x = layer(x)
            x = layer(x)
        return layer(x)

    call = torch.compile(function, backend="aot_eager") if breaks else compiled(function)
    for recipe.accumulate in ("f32", "hopper"):
        found, expected = step(layer, None, call), step(layer, None, function)
        assert_same(found[:2], expected[:2])


def test_inductor_changes_no_bit(compiled):
    def twice(layer):
        target = torch.ones(5, 2).long()
        return lambda x: (layer(x) - layer(x)) * te.parallel_cross_entropy(x, target)[..., None]

    layer = five_modules()[4]
    found, expected = (
        step(layer, Float8CurrentScaling(), call)
        for call in (compiled(twice(layer), backend="inductor"), twice(layer))
    )
    assert_same([found[0], *found[2:]], [expected[0], *expected[2:]])
    assert found[0].any() and error(found[1], expected[1]) < 1e-6


@pytest.mark.parametrize("where", ["inside", "around", "reentrant around"])
def test_compiling_and_checkpointing_together(compiled, where):
    eager, module = five_modules()[2], five_modules()[2]
    inner = compiled(module)
    call = {
        "inside": compiled(lambda x: checkpoint(module, x, use_reentrant=False)),
        "around": lambda x: checkpoint(inner, x, use_reentrant=False),
        "reentrant around": lambda x: checkpoint(inner, x, use_reentrant=True),
    }[where]
    for size in (1, 30, 1):
        recipe = RECIPES["delayed"]
        assert_same(step(module, recipe, call, size), step(eager, recipe, size=size))


def test_a_converted_model_compiles_for_any_batch_and_exports(compiled):
    plain = torch.nn.Sequential(torch.nn.Linear(32, 40), torch.nn.ReLU(), torch.nn.Linear(40, 8))
    model = te.convert(plain, recipe=MXFP8BlockScaling())
    with torch.no_grad():
        exported = torch.export.export(model, (randn(0, 70, 32),)).module()
    for call, rows in [(compiled(model, dynamic=True), (5, 70)), (exported, (70,))]:
        for x in (randn(0, count, 32) for count in rows):
            found, expected = (
                [y := each(x), *torch.autograd.grad(y.square().sum(), model.parameters())]
                for each in (call, model)
            )
            assert_same(found, expected)
    with pytest.raises(samebits.Error, match="cannot hold delayed scales"):
        torch.export.export(te.convert(model, recipe=DelayedScaling()), (x,))


@pytest.mark.parametrize("recipe", [None, *RECIPES.values()], ids=["none", *RECIPES])
def test_every_op_describes_its_results(recipe):
    """The shapes that a compiler is told are the real ones."""
    calls = {}

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if op.namespace == "samebits":
                calls[op] = [a.detach() if torch.is_tensor(a) else a for a in arguments]
            return op(*arguments, **keywords or {})

    options = dict(num_gqa_groups=2, activation="swiglu", params_dtype=torch.bfloat16)
    layer, x = te.TransformerLayer(32, 150, 4, **options), randn(0, 5, 2, 32).requires_grad_()
    with Recorder(), te.autocast(recipe is not None, recipe=recipe):
        y = te.RMSNorm(32)(layer(x.bfloat16()))
        te.parallel_cross_entropy(y, torch.ones(5, 2).long()).sum().backward()
    assert len(calls) == 12
    for op, arguments in calls.items():
        torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])


def test_a_layer_is_made_of_parts_that_can_be_called_hooked_and_changed():
    layer, x, seen = five_modules()[4].eval(), randn(0, 5, 2, 32), []
    with te.autocast():
        h = x + layer.self_attention(x)
        assert_same(layer(x), h + layer.layernorm_mlp(h))
        for name, part in list(layer.named_modules())[1:]:
            part.register_forward_hook(lambda *_, name=name: seen.append(name.rpartition(".")[2]))
        layer.layernorm_mlp.register_forward_hook(lambda _, __, y: y * 0)
        assert_same(layer(x), h)
        assert seen == [
            "layernorm_qkv",
            "core_attention",
            "proj",
            "self_attention",
            "layernorm_mlp",
        ]
        layer.layernorm_mlp = torch.nn.Identity()
        assert_same(layer(x), h + h)
        layer.train().hidden_dropout = 1
        assert_same(layer(x), x)
        layer.hidden_dropout = layer.attention_dropout = 0
        assert_same(layer(x), h + h)


def test_the_parts_of_a_batch_first_layer_are_batch_first():
    options = dict(output_layernorm=True, fuse_qkv_params=True)
    layers = []
    for layout in ("sbhd", "bshd"):
        torch.manual_seed(0)
        layers.append(te.TransformerLayer(32, 48, 4, attn_input_format=layout, **options))
    shapes = []
    for part in layers[1].children():
        part.register_forward_hook(lambda _, inputs, y: shapes.extend([inputs[0].shape, y.shape]))
    found = step(
        layers[1], RECIPES["mxfp8"], lambda x: layers[1](x.transpose(0, 1)).transpose(0, 1)
    )
    assert_same(found, step(layers[0], RECIPES["mxfp8"]))
    assert shapes == [(2, 5, 32)] * 6


def test_a_module_from_the_meta_device_becomes_the_same_as_any():
    for make_real in (lambda layer: layer, lambda layer: layer.to_empty(device="cpu")):
        layer = make_real(five_modules(device="meta")[4])
        torch.manual_seed(3)
        layer.reset_parameters()
        torch.manual_seed(3)
        expected = te.TransformerLayer(32, 48, 4)
        assert_same(layer.state_dict(), expected.state_dict())
        assert_same(step(layer, DelayedScaling()), step(expected, DelayedScaling()))


def test_transformer_engines_paths_and_spelled_out_defaults():
    for path, name in [
        ("attention", "RotaryPositionEmbedding"),
        ("attention.rope", "RotaryPositionEmbedding"),
        ("module", "Linear"),
        ("distributed", "checkpoint"),
        ("fp8", "fp8_autocast"),
    ]:
        module = importlib.import_module(f"samebits.torch.{path}")
        assert getattr(module, name) is getattr(te, name)
    defaults = dict(qk_norm_eps=1e-6, softcap=0.0, drop_path_rate=0.0, bottom_right_diagonal=None)
    layer = te.TransformerLayer(32, 48, 4, window_size=(-1, 0), **defaults)
    angles = te.attention.RotaryPositionEmbedding(8, rotary_percent=1.0, interleaved=False)(5)
    assert layer(randn(0, 5, 2, 32), rotary_pos_emb=angles, softcap=None).isfinite().all()
    with pytest.raises(samebits.Error, match="only softcap"):
        te.TransformerLayer(32, 48, 4, softcap=30.0)
