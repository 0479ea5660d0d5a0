"""Scaling is right without care, and under each of JAX's transformations."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import samebits
import samebits.jax as sj
from samebits import recipe as recipes
from samebits.jax import _host, _tally

DELAYED = recipes.DelayedScaling(amax_history_len=3)
RECIPES = {
    "default": None,
    "delayed": DELAYED,
    "mxfp8": recipes.MXFP8BlockScaling(),
    "block": recipes.Float8BlockScaling(),
}
X, KERNEL, DY = (jax.random.normal(jax.random.key(seed), (16, 16)) for seed in range(3))
SHARDS = X.reshape(4, 4, 16) * jnp.array([1, 100, 0.01, 3])[:, None, None]
MESH = jax.make_mesh((4,), ("i",), (AxisType.Auto,))


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def assert_same(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def total(state, x):
    return sj.dense(x, KERNEL, state=state).sum()


def shared_total(state, x):
    return total(sj.share_state(state), x)


next_state = jax.grad(total)


@pytest.mark.parametrize("recipe", ["default", "delayed"])
@pytest.mark.parametrize("has_state", [True, False])
def test_a_state_that_is_missing_or_never_updated_is_right(recipe, has_state):
    model = sj.Dense(16, use_bias=False)
    with sj.autocast(True, RECIPES[recipe]):
        state = model.init(jax.random.key(0), X)["fp8_metas"] if has_state else {}
        for x, dy in (X * 1e-4, DY), (X * 3000, DY * 1e-6):
            y, pull = jax.vjp(
                lambda params, x=x: model.apply({"params": params, "fp8_metas": state}, x),
                {"kernel": KERNEL},
            )
            assert error(y, x @ KERNEL) < 0.06
            assert error(pull(dy)[0]["kernel"], x.T @ dy) < 0.09


@pytest.mark.parametrize("module", [sj.Dense, nn.remat(sj.Dense)], ids=["plain", "remat"])
def test_the_default_recipe_hands_any_state_on(module):
    model = module(16)
    gradient = jax.grad(lambda variables: model.apply(variables, X).sum())
    with sj.autocast(True, recipes.DelayedScaling()):
        stored = model.init(jax.random.key(0), X)
        stored = sj.update_collections({"fp8_metas": gradient(stored)["fp8_metas"]}, stored)
    with sj.autocast(True, recipes.Float8CurrentScaling()):
        assert list(model.init(jax.random.key(0), X)) == ["params"]
        expected = model.apply({"params": stored["params"]}, X)
    with sj.fp8_autocast(enabled=True):
        new = model.init(jax.random.key(0), X)
        assert jax.tree.leaves(gradient(new)["fp8_metas"]) == []
        loaded = serialization.from_bytes(new, serialization.to_bytes(stored))
        assert_same(gradient(loaded)["fp8_metas"], stored["fp8_metas"])
        assert_same([model.apply(each, X) for each in (new, loaded)], [expected] * 2)
        assert_same(next_state(sj.init_state(), X), sj.init_state())


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_gradient_that_is_not_finite_stays_so(recipe, value):
    with sj.autocast(True, RECIPES[recipe]):
        state = next_state(sj.init_state(), X)
        _, pull = jax.vjp(
            lambda x, kernel, state: sj.dense(x, kernel, state=state), X, KERNEL, state
        )
    dx, dw, state = pull(DY.at[3, 5].set(value))
    assert not np.isfinite(dx[3]).any() and not np.isfinite(dw[:, 5]).any()
    assert all(np.isfinite(array).all() for array in state.values())


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda function: function])
def test_second_derivatives_are_refused(enabled, wrap):
    loss = wrap(lambda x, kernel: (sj.dense(x, kernel) ** 2).sum())
    penalty = jax.grad(lambda kernel: (jax.grad(loss)(X, kernel) ** 2).sum())
    for second in penalty, jax.hessian(lambda kernel: loss(X, kernel)):
        with sj.autocast(enabled), pytest.raises(samebits.Error, match="no second"):
            second(KERNEL)


@pytest.mark.parametrize("factor", [10, 1e-6])
def test_inference_with_a_kernel_from_elsewhere_does_not_meet_old_scales(factor):
    with sj.autocast(True, DELAYED):
        state, kernel = next_state(sj.init_state(), X * 3), KERNEL * factor
        assert_same(sj.dense(X, kernel, state=state), sj.dense(X, kernel))


def test_a_mean_of_states_is_not_trusted():
    with sj.autocast(True, DELAYED):
        state = sj.init_state()
        for _ in range(3):
            assert error(sj.dense(SHARDS[1], KERNEL, state=state), SHARDS[1] @ KERNEL) < 0.06
            states = [next_state(state, x) for x in SHARDS]
            state = jax.tree.map(lambda *each: sum(each) / 4, *states)


def test_a_mean_is_not_trusted_after_a_history_either():
    with sj.autocast(True, recipes.DelayedScaling(amax_history_len=16)):
        state = next_state(sj.init_state(), X * 10)
        for _ in range(2):
            states = [next_state(state, X * size) for size in (1, 1, 1, 25)]
            state = jax.tree.map(lambda *each: sum(each) / 4, *states)
            assert error(sj.dense(X * 25, KERNEL, state=state), X * 25 @ KERNEL) < 0.06


def on_every_device(tree):
    return jax.tree.map(lambda array: jnp.stack([array] * 4), tree)


@pytest.mark.parametrize("function", [total, shared_total])
def test_pmap_with_pmean_gives_the_scales_of_one_device(function):
    step = jax.pmap(lambda state, x: lax.pmean(jax.grad(function)(state, x), "i"), "i")
    with sj.autocast(True, DELAYED):
        expected = sj.init_state()
        found = on_every_device(expected)
        for x in SHARDS, SHARDS / 3:
            found, expected = step(found, x), next_state(expected, x)
            assert_same(found, on_every_device(expected))


@pytest.mark.filterwarnings("ignore:The jitted function .* includes a pmap")
@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_share_state_around_pmap(wrap):
    def loss(state):
        return jax.pmap(total, in_axes=(None, 0))(sj.share_state(state), SHARDS).sum()

    with sj.autocast(True, DELAYED):
        assert_same(wrap(jax.grad(loss))(sj.init_state()), next_state(sj.init_state(), SHARDS))


def some_of(state, x, is_taken):
    return lax.cond(is_taken, total, lambda state, x: x.sum(), state, x)


IS_TAKEN = np.array([True, False, True, True])


def test_share_state_through_vmap_of_cond():
    def loss(state):
        return jax.vmap(some_of, (None, 0, 0))(sj.share_state(state), SHARDS, IS_TAKEN).sum()

    with sj.autocast(True, DELAYED):
        state = sj.init_state()
        assert_same(jax.jit(jax.grad(loss))(state), next_state(state, SHARDS[IS_TAKEN]))


def test_devices_may_take_different_branches():
    step = jax.grad(lambda state, *rest: some_of(sj.share_state(state), *rest))
    with sj.autocast(True, DELAYED):
        found = jax.pmap(step, in_axes=(None, 0, 0))(sj.init_state(), SHARDS, IS_TAKEN)
        assert_same(found, on_every_device(next_state(sj.init_state(), SHARDS[IS_TAKEN])))


def in_a_loop(state, x, steps):
    return lax.fori_loop(0, steps.astype(int), lambda _, state: next_state(state, x), state)


@pytest.mark.parametrize("step", [jax.grad(some_of), jax.grad(jax.checkpoint(some_of)), in_a_loop])
def test_a_reduction_that_some_devices_may_skip_is_refused(step):
    with sj.autocast(True, DELAYED), pytest.raises(samebits.Error, match="before the cond"):
        jax.pmap(step, in_axes=(None, 0, 0))(sj.init_state(), SHARDS, IS_TAKEN)


def test_branches_that_differ_under_shard_map():
    def loss(state, is_prepared):
        def shard(state, x):
            if is_prepared:
                state = lax.pcast(sj.share_state(state), "i", to="varying")
            return some_of(state, x, lax.axis_index("i") != 1)[None]

        return jax.shard_map(shard, mesh=MESH, in_specs=(P(), P("i")), out_specs=P("i"))(
            state, SHARDS
        ).sum()

    step = jax.jit(jax.grad(loss), static_argnums=1)
    with sj.autocast(True, DELAYED):
        with pytest.raises(samebits.Error, match="pcast"):
            step(sj.init_state(), False)
        assert_same(step(sj.init_state(), True), next_state(sj.init_state(), SHARDS[IS_TAKEN]))


def test_mapped_functions_may_give_anything_and_promote_strictly():
    with sj.autocast(True, DELAYED):
        keys = jax.pmap(lambda x: jax.random.key(sj.dense(x, KERNEL).argmax()))(SHARDS)
        empty = jax.pmap(lambda x: sj.dense(x, KERNEL))(SHARDS[:, :0])
        assert (keys.shape, empty.shape) == ((4,), (4, 0, 16))
        expected = on_every_device(next_state(sj.init_state(), SHARDS))
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            assert_same(jax.pmap(next_state, in_axes=(None, 0))(sj.init_state(), SHARDS), expected)


def test_branches_need_no_care_without_state():
    gradient = jax.grad(lambda x, is_taken: some_of(None, x, is_taken))
    with sj.autocast(True):
        assert_same(jax.pmap(gradient)(SHARDS, IS_TAKEN), jax.vmap(gradient)(SHARDS, IS_TAKEN))


def summed_tally(amaxes):
    return np.asarray(jax.jit(lambda amaxes: _tally.of(amaxes).sum(axis=0))(amaxes))


@pytest.mark.parametrize("count", [1, 2, 50, 500])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_tally_tells_the_largest_amax(count, dtype):
    for seed in range(5):
        amaxes = np.random.default_rng(seed).lognormal(size=count).astype(dtype).astype(np.float32)
        assert _tally.largest(summed_tally(amaxes) * 3) == amaxes.max()


def test_too_many_amaxes_start_the_state_afresh():
    def loss(state, rows):
        state = sj.share_state(state)
        return lax.map(lambda row: total(state, row), rows).sum()

    with sj.autocast(True, DELAYED):
        rows = jax.random.normal(jax.random.key(0), (3000, 16))
        assert_same(jax.grad(loss)(next_state(sj.init_state(), X), rows), sj.init_state())


@pytest.fixture
def failed_steps():
    """JAX would report their errors again at exit."""
    yield
    jax._src.dispatch.runtime_tokens.clear()


@pytest.mark.usefixtures("failed_steps")
def test_a_sum_on_one_device_is_refused_on_all():
    step = jax.pmap(lambda state, x: lax.pmean(next_state(state, x), "i"), "i")
    with sj.autocast(True, DELAYED):
        states = jax.tree.map(lambda each: each.at[2].multiply(2), on_every_device(sj.init_state()))
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="is a sum"):
            jax.block_until_ready(step(states, SHARDS))


@pytest.mark.usefixtures("failed_steps")
@pytest.mark.parametrize("name", ["forward", "backward"])
@pytest.mark.parametrize("style", ["pmap", "shard_map", "jit"])
def test_a_failure_on_one_device_is_raised_by_its_step(monkeypatch, style, name):
    def failing(*arguments):
        if next(calls) == 2:
            raise MemoryError("out of memory")
        return function(*arguments)

    def loss(kernel, x):
        return lax.pmean(jnp.sin(sj.dense(x, kernel)).sum(), "i")

    calls, function = itertools.count(), getattr(_host, name)
    monkeypatch.setattr(_host, name, failing)
    mapped = jax.shard_map(loss, mesh=MESH, in_specs=(P(), P("i")), out_specs=P())
    step = {
        "pmap": jax.pmap(
            lambda *each: lax.pmean(jax.grad(loss)(*each), "i"), "i", in_axes=(None, 0)
        ),
        "shard_map": jax.jit(jax.grad(mapped)),
        "jit": jax.jit(jax.grad(lambda kernel, x: jnp.sin(sj.dense(x, kernel)).sum())),
    }[style]
    x = jax.device_put(SHARDS, NamedSharding(MESH, P("i"))) if style == "jit" else SHARDS
    # A recipe of its own, so that nothing compiled is reused.
    with sj.autocast(True, recipes.Float8CurrentScaling(margin=len(style + name))):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of memory"):
            step(KERNEL, x).block_until_ready()
        assert np.isfinite(step(KERNEL, x)).all()


@pytest.mark.parametrize("platform", ["tpu", "METAL"])
def test_devices_without_dlpack(monkeypatch, platform):
    def refuse(*arguments, **keywords):
        raise BufferError(f"no DLPack on {platform}")

    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    for name in "__dlpack__", "__dlpack_device__":
        monkeypatch.setattr(type(X), name, refuse)
    # A recipe of its own, so that nothing compiled is reused.
    with sj.autocast(True, recipes.DelayedScaling(amax_history_len=10 + len(platform))):
        y = sj.dense(X, KERNEL, state=next_state(sj.init_state(), X))
    assert error(y, X @ KERNEL) < 0.06
