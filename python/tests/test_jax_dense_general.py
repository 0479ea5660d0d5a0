import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import samebits
import samebits.jax as sj
import samebits.jax.flax as te_flax
from samebits import recipe as recipes

DELAYED = recipes.DelayedScaling(amax_history_len=3)
# The default generator is slow to compile.
KEY = jax.random.key(0, impl="unsafe_rbg")
LORA = dict(enable_low_rank_adaptation=True, low_rank_adaptation_dim=3)


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32).astype(dtype)


X, DY = normal(0, 4, 6, 2, 20), normal(1, 4, 6, 4, 10)


def projection(**fields):
    return te_flax.DenseGeneral((4, 10), axis=(-2, -1), **fields)


def drawn(layer, x):
    """Variables with no zeros among their parameters."""
    variables = jax.eval_shape(layer.init, KEY, x)
    params = jax.tree.map(lambda p: normal(p.size, *p.shape, dtype=p.dtype), variables["params"])
    return {"params": params} | ({"fp8_metas": sj.init_state()} if "fp8_metas" in variables else {})


def step(apply, variables, x, dy):
    y, backward = jax.vjp(apply, variables, x)
    return y, *backward(dy)


jitted_step = jax.jit(step, static_argnums=0)


def by_dense(variables, x):
    params = nn.unbox(variables["params"])
    operands = x.reshape(-1, 40), params["kernel"].reshape(40, 40), params["bias"].reshape(40)
    return sj.dense(*operands, state=variables.get("fp8_metas")).reshape(*x.shape[:-2], 4, 10)


def each_pair(check, found, expected):
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        ours, theirs = map(np.asarray, pair)
        assert ours.shape == theirs.shape
        assert check(ours, theirs), f"{ours} against {theirs}"


def assert_same(found, expected):
    each_pair(lambda a, b: (a.dtype, a.tobytes()) == (b.dtype, b.tobytes()), found, expected)


def assert_close(found, expected, within=2e-6):
    each_pair(lambda a, b: abs(a - b).max() <= within * abs(b).max(), found, expected)


def in_f64(apply, *arguments):
    with jax.enable_x64():
        wide = jax.tree.map(lambda each: np.asarray(each, np.float64), nn.unbox(arguments))
        return jax.device_get(jitted_step(apply, *wide))


def test_the_fields_are_transformer_engines():
    fields = [(each.name, each.default) for each in dataclasses.fields(te_flax.DenseGeneral)]
    assert fields[1:14] == [
        ("kernel_init", None),
        ("kernel_axes", ()),
        ("use_bias", True),
        ("bias_init", nn.initializers.zeros),
        ("bias_axes", ()),
        ("enable_low_rank_adaptation", False),
        ("low_rank_adaptation_dim", 32),
        ("low_rank_adaptation_alpha", None),
        ("axis", -1),
        ("dtype", jnp.float32),
        ("input_axes", ()),
        ("transpose_batch_sequence", False),
        ("quantization_checkpoint_name", None),
    ]


@pytest.mark.parametrize(
    ("features", "axis", "use_bias"),
    [(5, -1, True), ((3, 5), (-2, -1), False), ([2, 1, 3], [0, 2], True), (5, range(4), True)],
)
def test_without_fp8_it_is_flaxs_layer(features, axis, use_bias):
    ours = te_flax.DenseGeneral(features, axis=axis, use_bias=use_bias)
    theirs = nn.DenseGeneral(features, axis=axis, use_bias=use_bias)
    y, expected = jax.eval_shape(theirs.init_with_output, KEY, X)
    variables, dy = drawn(ours, X), normal(2, *y.shape)
    assert jax.tree.map(np.shape, nn.unbox(variables)) == jax.tree.map(np.shape, expected)
    assert_close(jitted_step(ours.apply, variables, X, dy), in_f64(theirs.apply, variables, X, dy))


def test_the_kernel_has_its_axes_in_the_given_order():
    layer = te_flax.DenseGeneral(5, use_bias=False, axis=(3, 1), transpose_batch_sequence=True)
    variables = drawn(layer, X)
    kernel = variables["params"]["kernel"].value.astype(np.float64)
    assert_close(layer.apply(variables, X), np.einsum("abcd,dbf->acf", X, kernel))


def test_first_parameters():
    class Expected(nn.Module):
        @nn.compact
        def __call__(self):
            init = nn.initializers.variance_scaling(1.0, "fan_in", "truncated_normal")
            self.param("kernel", init, (2, 20, 4, 10), jnp.bfloat16)
            self.param("bias", nn.initializers.ones, (4, 10), jnp.bfloat16)
            self.param("lora_a_kernel", init, (2, 20, 4, 3), jnp.bfloat16)
            self.param("lora_b_kernel", nn.initializers.zeros, (4, 3, 10), jnp.bfloat16)

    layer = projection(
        kernel_axes=["a", None, "b", None],
        bias_init=nn.with_partitioning(nn.initializers.ones, ("tp", None)),
        dtype=jnp.bfloat16,
        **LORA,
    )
    variables = jax.jit(layer.init)(KEY, X)
    assert_same(variables, jax.jit(Expected().init)(KEY))
    assert nn.get_partition_spec(variables)["params"] == {
        "kernel": P("a", None, "b", None),
        "bias": P("tp", None),
        "lora_a_kernel": P(None, None, None, None),
        "lora_b_kernel": P(None, None, None),
    }


@pytest.mark.parametrize(
    ("recipe", "input_type", "dtype"),
    [
        (None, jnp.bfloat16, jnp.float32),
        (DELAYED, jnp.float32, jnp.float32),
        (recipes.Float8CurrentScaling(), jnp.float32, jnp.bfloat16),
        (recipes.MXFP8BlockScaling(), jnp.bfloat16, jnp.float32),
        (recipes.Float8BlockScaling(), jnp.float16, jnp.float16),
    ],
    ids=["off", "delayed", "current", "mxfp8", "block"],
)
def test_it_has_the_bits_of_dense(recipe, input_type, dtype):
    layer, dy = projection(dtype=dtype), DY.astype(input_type)
    with sj.autocast(recipe is not None, recipe):
        variables = drawn(layer, X)
        assert ("fp8_metas" in variables) == (recipe is DELAYED)
        for size in 1, 4, 0.5:
            x = (X * size).astype(input_type)
            found = jitted_step(layer.apply, variables, x, dy)
            assert_same(found, jitted_step(by_dense, variables, x, dy))
            variables = found[1] | {"params": variables["params"]}


def test_vmap_and_a_shared_state():
    def twice(apply):
        def run(variables, x):
            variables = sj.share_state(variables)
            mapped = jax.vmap(apply, in_axes=(None, 0))
            return mapped(variables, mapped(variables, x).reshape(x.shape))

        return jitted_step(run, variables, X, DY)

    with sj.autocast(True, DELAYED):
        variables = drawn(projection(), X)
        assert_same(twice(projection().apply), twice(by_dense))


@pytest.mark.parametrize(("features", "alpha"), [((10,), None), ((2, 2, 10), 7)])
def test_low_rank_adaptation(features, alpha):
    def exact(variables, x):
        p = variables["params"]
        low = jnp.tensordot(x, p["lora_a_kernel"], 2)
        update = (low[..., None] * p["lora_b_kernel"]).sum(-2) * (alpha / 3 if alpha else 1)
        return jnp.tensordot(x, p["kernel"], 2) + update + p["bias"]

    layer = te_flax.DenseGeneral(features, axis=(2, 3), low_rank_adaptation_alpha=alpha, **LORA)
    arguments = drawn(layer, X), X, normal(2, 4, 6, *features)
    plain = jitted_step(layer.apply, *arguments)
    assert_close(plain, in_f64(exact, *arguments))
    with sj.autocast(True):
        found = jitted_step(layer.apply, *arguments)[1]["params"]
    # FP8 reaches the kernel alone.
    for name, gradient in plain[1]["params"].items():
        assert np.array_equal(found[name].value, gradient.value) == (name != "kernel")


def test_jit_keeps_the_roundings_of_low_rank_adaptation():
    # With no reshape, which would keep them by itself.
    layer = te_flax.DenseGeneral(20, low_rank_adaptation_alpha=7, **LORA)

    def widened(variables, x):
        return layer.apply(variables, x.astype(jnp.bfloat16)).astype(jnp.float32)

    y, _, dx = jitted_step(widened, drawn(layer, X), X, X)
    for each in map(np.asarray, (y, dx)):
        assert_same(each, each.astype(jnp.bfloat16).astype(np.float32))


RULES = ("batch", "dp"), ("width", "tp")
NAMED = dict(
    kernel_axes=(None, None, None, "width"), bias_axes=(None, "width"), input_axes=("batch",)
)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays_have_the_bits_of_one_device(kind):
    layer = projection(**NAMED, **LORA)
    mesh = jax.make_mesh((2, 2), ("dp", "tp"), axis_types=(kind, kind))
    with sj.autocast(True, DELAYED):
        variables = drawn(layer, X)
        expected = jitted_step(layer.apply, variables, X, DY)
        with jax.set_mesh(mesh), nn.logical_axis_rules(RULES):
            layout = nn.logical_to_mesh_sharding(nn.get_partition_spec(variables), mesh)
            wide = NamedSharding(mesh, P("dp", None, None, "tp"))
            arguments = jax.device_put((variables, X, DY), (layout, wide, wide))
            found = jitted_step(layer.apply, *arguments)
    assert_same(found, expected)
    assert found[1]["params"]["kernel"].value.sharding.spec == P(None, None, None, "tp")
    # Under automatic axes, `input_axes` decides.
    assert found[2].addressable_shards[0].data.shape[::3] == (
        2,
        20 if kind is AxisType.Auto else 10,
    )


def test_shard_map():
    layer = projection(**NAMED)
    mesh = jax.make_mesh((4,), ("dp",), axis_types=(AxisType.Auto,))
    layout = dict(mesh=mesh, in_specs=(P(), P("dp")), out_specs=P("dp"))
    with sj.autocast(True, DELAYED), nn.logical_axis_rules(RULES):
        variables = drawn(layer, X)
        found = jitted_step(jax.shard_map(layer.apply, **layout), variables, X, DY)
    with sj.autocast(True, DELAYED):
        assert_same(found, jitted_step(jax.shard_map(by_dense, **layout), variables, X, DY))


class Attention(nn.Module):
    projection: type

    @nn.compact
    def __call__(self, x):
        qkv = self.projection(features=(3, 2, 8), use_bias=False, name="qkv")(nn.LayerNorm()(x))
        mask = nn.make_causal_mask(x[..., 0])
        mixed = nn.dot_product_attention(*jnp.unstack(qkv, axis=2), mask=mask)
        return self.projection(features=x.shape[-1], axis=(-2, -1), name="out")(mixed)


def test_a_ported_attention_block_trains_as_the_original_does():
    x, target = normal(0, 2, 8, 16), normal(1, 2, 8, 16)
    original, ported = Attention(nn.DenseGeneral), Attention(te_flax.DenseGeneral)

    def train(model, variables):
        @jax.jit
        def update(variables):
            loss, grads = jax.value_and_grad(lambda v: ((model.apply(v, x) - target) ** 2).mean())(
                variables
            )
            params = jax.tree.map(lambda p, g: p - 0.5 * g, variables["params"], grads["params"])
            return loss, sj.update_collections({"params": params}, grads)

        losses = []
        for _ in range(20):
            loss, variables = update(variables)
            losses.append(float(loss))
        return losses, variables

    with sj.autocast(enabled=True, recipe=DELAYED, mesh_resource=sj.MeshResource()):
        first = jax.jit(ported.init)(KEY, x)
        found, last = train(ported, first)
    expected, _ = train(original, {"params": nn.unbox(first["params"])})
    assert found[-1] < 0.7 * found[0]
    assert found != expected
    np.testing.assert_allclose(found, expected, rtol=0.05)
    for name in "qkv", "out":
        assert np.all(last["fp8_metas"][name]["amax_history_fwd"][1:, :2] > 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(features=()), "features is empty"),
        (dict(features=(2, -1)), "features is -1"),
        (dict(features=2.0), "features is 2.0"),
        (dict(axis=4), "axis is 4; expected -4 to 3"),
        (dict(axis=(3, -1)), "names a dimension twice"),
        (dict(dtype=jnp.int8), "dtype is int8"),
        (dict(kernel_axes="embed"), "kernel_axes is 'embed'"),
        (dict(bias_axes=("a", "b")), "bias_axes .* too many names"),
        (dict(input_axes=[None] * 5), "input_axes .* too many names"),
        (dict(kernel_init=lambda *_: jnp.ones((5, 20))), r"kernel is \(5, 20\)"),
        (LORA | dict(low_rank_adaptation_dim=0), "low_rank_adaptation_dim is 0"),
        (LORA | dict(low_rank_adaptation_alpha=np.nan), "low_rank_adaptation_alpha is nan"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(samebits.Error, match=message):
        jax.eval_shape(te_flax.DenseGeneral(**dict(features=5) | fields).init, KEY, X)


def test_other_modules_are_refused_by_name():
    with pytest.raises(NotImplementedError, match="has no LayerNormMLP"):
        from samebits.jax.flax import LayerNormMLP  # noqa: F401
    assert not hasattr(te_flax, "Linear")


def test_the_package_imports_its_flax_module_on_first_use(monkeypatch):
    monkeypatch.delattr(sj, "flax")
    assert sj.flax is te_flax
