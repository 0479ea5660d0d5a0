import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import samebits
import samebits.jax as sj
import samebits.torch as te
from samebits import recipe as recipes

DELAYED = recipes.DelayedScaling(amax_history_len=3)
RECIPES = {
    "off": None,
    "delayed": DELAYED,
    "recent": recipes.DelayedScaling(1.5, recipes.Format.E4M3, 2, "most_recent"),
    "hopper": recipes.DelayedScaling(amax_history_len=3, accumulate="hopper"),
    "current": recipes.Float8CurrentScaling(),
    "override": recipes.Float8CurrentScaling(backward_override="dequantized"),
    "mxfp8": recipes.MXFP8BlockScaling(),
    "block": recipes.Float8BlockScaling(),
}


def normal(seed, *shape, dtype=jnp.float32, size=1.0):
    values = np.random.default_rng(seed).normal(0, size, shape)
    return jnp.asarray(values.astype(np.float32).astype(dtype))


def to_torch(array):
    dtype = getattr(torch, array.dtype.name)
    return torch.tensor(np.asarray(array).astype(np.float32)).to(dtype)


def from_torch(tensor):
    return tensor.detach().float().numpy().astype(jnp.dtype(str(tensor.dtype)[6:]))


def assert_same(found, expected):
    def same(found, expected):
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes(), f"{found} against {expected}"

    jax.tree.map(same, found, expected)


def linear(kernel, bias):
    weight = to_torch(kernel.T)
    layer = te.Linear(*kernel.shape, bias=bias is not None, params_dtype=weight.dtype)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": to_torch(bias)}))
    return layer


def torch_state(layer):
    return {
        f"{name}_{key.removeprefix('scaling_')}": from_torch(getattr(scaling, name))
        for key, scaling in layer.fp8_meta.items()
        if key.startswith("scaling_")
        for name in ("scale", "amax_history")
    }


def torch_step(layer, recipe, x, dy, uses=1):
    layer.zero_grad()
    y = x = to_torch(x).requires_grad_()
    with te.autocast(recipe is not None, recipe=recipe):
        for _ in range(uses):
            y = layer(y)
    y.backward(to_torch(dy))
    db = from_torch(layer.bias.grad) if len(list(layer.parameters())) == 2 else None
    dw = from_torch(layer.weight.grad).T
    return from_torch(y), from_torch(x.grad), dw, db, torch_state(layer)


def product(x, kernel, bias, state):
    return sj.dense(x, kernel, bias, state=state)


def step(x, kernel, bias, state, dy, function=product):
    y, pull = jax.vjp(function, x, kernel, bias, state)
    return y, *pull(dy)


def assert_matches_torch(run, recipe, x, kernel, bias, steps=4, uses=1):
    layer = linear(kernel, bias)
    with sj.autocast(recipe is not None, recipe):
        state = sj.init_state() if recipe else {}
        for index, size in enumerate([1, 8, 0.25, 0.5][:steps]):
            dy = normal(index, *x.shape[:-1], kernel.shape[1], dtype=x.dtype, size=size / 64)
            scaled = x if size == 1 else x * size
            found = run(scaled, kernel, bias, state, dy)
            assert_same(found, torch_step(layer, recipe, scaled, dy, uses))
            state = found[-1]


X, KERNEL, BIAS, DY = normal(1, 8, 16), normal(2, 16, 16), normal(3, 16), normal(4, 8, 16)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_steps_have_the_bits_of_torch(recipe, dtype):
    arrays = [normal(7, *shape, dtype=dtype) for shape in [(5, 7, 150), (150, 37), (37,)]]
    assert_matches_torch(jax.jit(step), recipe, *arrays)


@pytest.mark.parametrize("recipe", ["off", "delayed", "mxfp8"])
@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 0, 16)])
def test_vectors_and_empty_batches_without_a_bias(recipe, shape):
    assert_matches_torch(step, RECIPES[recipe], normal(0, *shape), KERNEL, None, steps=2)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_narrow_input_with_f32_parameters(dtype):
    assert_matches_torch(step, DELAYED, X.astype(dtype), KERNEL, BIAS)


def test_subnormals_survive_xla():
    assert_matches_torch(jax.jit(step), DELAYED, normal(0, 8, 16, size=1e-40), KERNEL, None, 1)


def test_large_arrays():
    assert_matches_torch(jax.jit(step), DELAYED, normal(0, 512, 512), normal(1, 512, 512), None, 2)


def test_a_checkpoint_changes_nothing():
    run = jax.jit(lambda *arguments: step(*arguments, jax.checkpoint(product)))
    assert_matches_torch(run, DELAYED, X, KERNEL, BIAS)


def test_backward_has_the_settings_of_forward():
    def run(*arguments):
        y, pull = jax.vjp(jax.checkpoint(product), *arguments[:4])
        with sj.autocast(True, RECIPES["mxfp8"]):
            return y, *pull(arguments[4])

    assert_matches_torch(run, DELAYED, X, KERNEL, BIAS)


def test_jit_traces_once_for_each_recipe():
    traces, recipe = [], recipes.Float8CurrentScaling()
    jitted = jax.jit(lambda: traces.append(1) or sj.dense(X, KERNEL))
    for enabled, power_of_two in [(True, False), (True, True), (False, False), (True, False)]:
        recipe.use_power_2_scales = power_of_two
        with sj.autocast(enabled, recipe):
            expected = torch_step(linear(KERNEL, None), recipe if enabled else None, X, DY)
            assert_same(jitted(), expected[0])
    assert len(traces) == 3


def trained_state():
    with sj.autocast(True, DELAYED):
        return step(X * 3, KERNEL, BIAS, sj.init_state(), DY)[-1]


@pytest.mark.parametrize("recipe", [None, RECIPES["mxfp8"]])
def test_other_recipes_keep_the_state(recipe):
    state = trained_state()
    with sj.autocast(recipe is not None, recipe):
        assert_same(step(X, KERNEL, BIAS, state, DY)[-1], state)
        shared = jax.jit(lambda state: step(X, KERNEL, BIAS, state, DY, sharing(twice)))
        assert_same(shared(state)[-1], state)


def test_a_state_of_zeros_starts_afresh():
    with sj.autocast(True, DELAYED):
        first = sj.init_state()
        zeros = jax.tree.map(jnp.zeros_like, first)
        assert_same(step(X, KERNEL, BIAS, zeros, DY), step(X, KERNEL, BIAS, first, DY))


def twice(x, kernel, bias, state):
    return product(product(x, kernel, bias, state), kernel, bias, state)


def sharing(function):
    return lambda x, kernel, bias, state: function(x, kernel, bias, sj.share_state(state))


def twice_by_scan(x, kernel, bias, state):
    return jax.lax.scan(lambda x, _: (product(x, kernel, bias, state), None), x, length=2)[0]


def twice_by_flax(x, kernel, bias, state):
    variables = {"params": {"kernel": kernel, "bias": bias}, "fp8_metas": state}
    return sj.Dense(16).apply(variables, x, method=lambda layer, x: layer(layer(x)))


@pytest.mark.parametrize("function", [twice, twice_by_scan, twice_by_flax, jax.checkpoint(twice)])
def test_a_shared_state_is_updated_once(function):
    run = jax.jit(lambda *arguments: step(*arguments, sharing(function)))
    assert_matches_torch(run, DELAYED, X, KERNEL, BIAS, uses=2)


def test_share_state_takes_a_collection_of_stacked_layers():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            layer = sj.Dense(16)
            return layer(layer(x)), None

    axes = {"params": 0, "fp8_metas": 0}
    model = nn.scan(Layer, variable_axes=axes, split_rngs={"params": True}, length=2)()
    with sj.autocast(True, DELAYED):
        variables = model.init(jax.random.key(0), X, None)
        gradient = jax.grad(lambda each: (model.apply(sj.share_state(each), X, None)[0] * DY).sum())
        found = jax.jit(gradient)(variables)
        assert_same(gradient(variables), found)
    found, parameters = found["fp8_metas"]["Dense_0"], variables["params"]["Dense_0"]
    layers = [linear(parameters["kernel"][at], parameters["bias"][at]) for at in range(2)]
    with te.autocast(recipe=DELAYED):
        y = layers[1](layers[1](layers[0](layers[0](to_torch(X)))))
    y.backward(to_torch(DY))
    for at, layer in enumerate(layers):
        assert_same({name: each[at] for name, each in found.items()}, torch_state(layer))


def test_a_summed_state_is_refused():
    with sj.autocast(True, DELAYED):
        summed = step(X, KERNEL, BIAS, sj.init_state(), DY, twice)[-1]
        with pytest.raises(samebits.Error, match="share_state"):
            product(X, KERNEL, BIAS, summed)
        with pytest.raises(jax.errors.JaxRuntimeError, match="share_state"):
            jax.jit(product)(X, KERNEL, BIAS, summed).block_until_ready()


@pytest.mark.parametrize("share", [sj.share_state, lambda state: state], ids=["shared", "plain"])
def test_scan_over_stacked_layers(share):
    def scanned(x, kernels, bias, states):
        def body(x, layer):
            return product(x, layer[0], bias, layer[1]), None

        return jax.lax.scan(body, x, (kernels, share(states)))[0]

    def unrolled(x, kernels, bias, states):
        for index in range(2):
            x = product(x, kernels[index], bias, {name: states[name][index] for name in states})
        return x

    with sj.autocast(True, DELAYED):
        states = jax.tree.map(lambda *each: jnp.stack(each), trained_state(), sj.init_state())
        arguments = X, normal(5, 2, 16, 16), None, states, DY
        assert_same(jax.jit(lambda: step(*arguments, scanned))(), step(*arguments, unrolled))


def test_vmap_with_one_state_takes_the_amax_of_the_batch():
    mapped, state = product, trained_state()
    for _ in range(2):
        mapped = jax.vmap(mapped, (0, None, None, None))
    arguments = X.reshape(2, 4, 16), KERNEL, BIAS, state, DY.reshape(2, 4, 16)
    with sj.autocast(True, DELAYED):
        found, expected = step(*arguments, mapped), step(*arguments)
    assert_same([found[at] for at in (0, 1, 4)], [expected[at] for at in (0, 1, 4)])
    np.testing.assert_allclose(found[2], expected[2], atol=1e-5)


def test_vmap_over_an_ensemble():
    with sj.autocast(True, DELAYED):
        members = [(X, KERNEL, BIAS, trained_state(), DY), (DY, -KERNEL, BIAS, sj.init_state(), X)]
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *members)
        expected = jax.tree.map(lambda *each: jnp.stack(each), *(step(*each) for each in members))
        assert_same(step(*stacked, jax.vmap(product)), expected)
        assert_same(jax.vmap(step)(*stacked), expected)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("dp", "tp"), axis_types=(kind, kind))


SPECS = P("dp"), P(None, "tp"), P("tp"), P(), P("dp", "tp")
BOTH = sj.MeshResource("dp", "tp")


def put(mesh, arguments):
    return jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in SPECS))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_sharded_arrays_have_the_bits_of_torch(kind, recipe, capfd):
    def run(*arguments):
        with jax.set_mesh(mesh_of(kind)):
            return jax.jit(step)(*put(mesh_of(kind), arguments))

    assert_matches_torch(run, RECIPES[recipe], X, KERNEL, BIAS)
    assert "rematerialization" not in capfd.readouterr().err


def sharded_step(style, mesh):
    if style in ("inside", "unchecked"):
        # The output and the state alone, since without the check JAX adds up no gradients.
        return jax.shard_map(
            lambda *arguments: step(*arguments)[::4],
            mesh=mesh,
            in_specs=SPECS,
            out_specs=(SPECS[4], P()),
            check_vma=style == "inside",
        )
    mapped = jax.shard_map(product, mesh=mesh, in_specs=SPECS[:4], out_specs=SPECS[4])
    return lambda *arguments: step(*arguments, sharing(mapped) if style == "shared" else mapped)


@pytest.mark.parametrize(
    ("kind", "resource"),
    [(AxisType.Auto, BOTH), (AxisType.Explicit, None)],
    ids=["auto", "explicit"],
)
@pytest.mark.parametrize("style", ["outside", "shared", "inside", "unchecked"])
def test_every_shard_gets_the_scales_of_one_device(style, kind, resource):
    mesh, layer = mesh_of(kind), linear(KERNEL, BIAS)
    run = jax.jit(sharded_step(style, mesh))
    with sj.autocast(True, DELAYED, resource):
        state = sj.init_state()
        for seed in range(3):
            x, dy = normal(seed, 8, 16), normal(seed + 9, 8, 16)
            with jax.set_mesh(mesh):
                y, *gradients, state = run(*put(mesh, (x, KERNEL, BIAS, state, dy)))
            expected = torch_step(layer, DELAYED, x, dy)
            for at in range(4):
                own = {name: each.addressable_shards[at].data for name, each in state.items()}
                assert_same(own, expected[-1])
            if seed == 0:
                # With no history, each shard has used its own amaxes.
                assert np.linalg.norm(np.asarray(y) - expected[0]) < 0.06 * np.linalg.norm(y)
                continue
            assert_same(y, expected[0])
            for found, exact in zip(gradients, expected[1:], strict=False):
                np.testing.assert_allclose(found, exact, atol=1e-5)


def test_large_shards_on_every_device_do_not_hang():
    mesh, x = mesh_of(AxisType.Auto), normal(0, 512, 512)
    with sj.autocast(True, DELAYED, BOTH):
        found = jax.jit(sharded_step("outside", mesh))(*put(mesh, (x, x, x[0], sj.init_state(), x)))
    assert_same(found[-1], torch_step(linear(x, x[0]), DELAYED, x, x)[-1])


def test_the_callback_of_accelerators(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # A recipe of its own, so that nothing compiled is reused.
    assert_matches_torch(step, recipes.DelayedScaling(amax_history_len=5), X, KERNEL, BIAS)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("resource", ["pp_resource", "ep_resource"])
def test_stages_and_experts_keep_their_own_amaxes(resource, check_vma):
    def stage(x, state):
        state = step(x, KERNEL, BIAS, jax.tree.map(lambda each: each[0], state), x)[-1]
        return jax.tree.map(lambda each: each[None], state)

    mesh = jax.make_mesh((2, 2), ("pp", "dp"), axis_types=(AxisType.Auto,) * 2)
    run = jax.shard_map(
        stage,
        mesh=mesh,
        in_specs=(P(("pp", "dp")), P("pp")),
        out_specs=P("pp"),
        check_vma=check_vma,
    )
    with sj.autocast(True, DELAYED, sj.MeshResource("dp", **{resource: "pp"})):
        found = jax.jit(run)(X, jax.tree.map(lambda each: jnp.stack([each] * 2), sj.init_state()))
    for at, x in enumerate([X[:4], X[4:]]):
        expected = torch_step(linear(KERNEL, BIAS), DELAYED, x, x)[-1]
        assert_same({name: each[at] for name, each in found.items()}, expected)


def test_flax_dense_has_the_parameters_of_flax():
    ours, theirs = sj.Dense(5), nn.Dense(5)
    variables = ours.init(jax.random.key(0), X)
    assert_same(variables, theirs.init(jax.random.key(0), X))
    np.testing.assert_allclose(ours.apply(variables, X), theirs.apply(variables, X), atol=1e-5)
    assert sj.Dense(5, dtype=jnp.bfloat16).apply(variables, X).dtype == jnp.bfloat16


@pytest.mark.parametrize("module", [sj.Dense, nn.remat(sj.Dense)], ids=["plain", "remat"])
def test_flax_dense_carries_its_state_in_a_collection(module):
    model = module(16)
    gradient = jax.jit(jax.grad(lambda variables, x: (model.apply(variables, x) * DY).sum()))
    with sj.autocast(True, DELAYED):
        variables = model.init(jax.random.key(0), X)
        layer = linear(**variables["params"])
        for x in X, X * 4, X / 2:
            # Inference changes nothing, even where it may.
            y, after = model.apply(variables, x, mutable=True)
            assert_same(after, variables)
            found, expected = gradient(variables, x), torch_step(layer, DELAYED, x, DY)
            variables = sj.update_collections({"fp8_metas": found["fp8_metas"]}, variables)
            assert_same((y, variables["fp8_metas"]), expected[::4])
            assert_same(found["params"], {"kernel": expected[2], "bias": expected[3]})


def test_train_state_overwrites_the_state():
    name = "_overwrite_with_gradient"
    model = sj.Dense(16, use_bias=False, collection=name)
    with sj.autocast(True, DELAYED):
        variables = model.init(jax.random.key(0), X)
        train = TrainState.create(apply_fn=model.apply, params=variables, tx=optax.sgd(0.1))
        gradients = jax.grad(lambda variables: (model.apply(variables, X) * DY).sum())(variables)
    expected = torch_step(linear(variables["params"]["kernel"], None), DELAYED, X, DY)[-1]
    assert_same(train.apply_gradients(grads=gradients).params[name], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(x=X[:, :3]), r"x is \(8, 3\); expected \(..., 16\)"),
        (dict(x=X[0, 0]), r"x is \(\)"),
        (dict(x=X.astype(int)), "x is int32"),
        (dict(x=[1.0]), "x is a list"),
        (dict(kernel=BIAS), "kernel is"),
        (dict(bias=BIAS[:3]), "bias is"),
        (dict(state=X), "expected a dict"),
        (dict(state={"scale": X}), "state has"),
        (dict(state=sj.init_state()), "amax_history_len"),
        (dict(state=sj.init_state() | {"scale_bwd": np.ones(2, int)}), "expected float32"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(change, message):
    with sj.autocast(True, DELAYED), pytest.raises(samebits.Error, match=message):
        arguments = dict(x=X, kernel=KERNEL, bias=BIAS, state=sj.init_state()) | change
        jax.eval_shape(lambda: sj.dense(**arguments))
