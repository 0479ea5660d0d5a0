"""Scopes, and how they follow work into threads and checkpoints."""

import asyncio
import gc
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch
from helpers import assert_same, every_module, every_recipe, five_modules, gradients, randn
from torch.utils.checkpoint import checkpoint

import samebits
import samebits.torch as te
from samebits.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MXFP8BlockScaling,
)

DELAYED = DelayedScaling()


def test_scopes_nest_and_restore():
    layer, x = five_modules()[0], randn(0, 4, 32)
    plain = layer(x)
    with te.fp8_autocast(fp8_recipe=MXFP8BlockScaling()):
        mx = layer(x)
        with te.autocast(enabled=False):
            assert_same(layer(x), plain)
        with pytest.raises(KeyError), te.autocast(recipe=Float8CurrentScaling()):
            assert not torch.equal(layer(x), mx)
            raise KeyError
        assert_same(layer(x), mx)
    assert not torch.equal(mx, plain)
    assert_same(layer(x), plain)
    assert te.is_fp8_available() is True and te.is_mxfp8_available(return_reason=True) == (True, "")


def test_the_default_is_current_scaling():
    layer, x = five_modules()[0], randn(0, 4, 32)
    default, current = te.autocast(), te.autocast(recipe=Float8CurrentScaling())
    assert_same(default(layer.forward)(x), current(layer.forward)(x))
    assert (samebits.ARITHMETIC, layer.fp8_meta) == (2, {})


def test_a_thread_or_task_has_the_scope_that_it_was_started_in():
    layer, x = five_modules()[0], randn(0, 4, 32)
    plain, go, seen = layer(x), threading.Event(), {}

    def start(name, waits=lambda: None):
        thread = threading.Thread(target=lambda: (waits(), seen.update({name: layer(x)})))
        thread.start()
        return thread

    with ThreadPoolExecutor(1) as pool:
        inside_scope = threading.Event()
        earlier = start("earlier", inside_scope.wait)
        with te.autocast():
            fp8, late = layer(x), start("outlives", go.wait)
            inside_scope.set()
            earlier.join()
            start("inside").join()
            seen["submitted inside"] = pool.submit(layer, x).result()
        go.set()
        late.join()
        seen["submitted after"] = pool.submit(layer, x).result()
    assert not torch.equal(fp8, plain) and len(seen) == 5
    for name, y in seen.items():
        assert_same(y, plain if name in ("earlier", "submitted after") else fp8)


def test_a_pool_or_a_generator_keeps_no_scope_in_silence():
    layer, x = five_modules()[0], randn(0, 4, 32)
    with te.autocast():
        pool = ThreadPool(1)
        assert_same(pool.map(layer, [x]), [layer(x)])
    with pool:
        assert_same([pool.apply(layer, [x]), *pool.imap(func=layer, iterable=[x])], [layer(x)] * 2)
    with pytest.raises(samebits.Error, match="enter the scope inside it"):
        te.autocast()(lambda: (yield))


def test_coroutines_keep_their_own_scopes():
    layer, x = five_modules()[0], randn(0, 4, 32)

    async def run(enabled):
        with te.autocast(enabled):
            await asyncio.sleep(0)
            return layer(x)

    async def both():
        return await asyncio.gather(run(True), run(False))

    assert_same(asyncio.run(both()), [te.autocast()(layer.forward)(x), layer(x)])


@pytest.mark.skipif(sys.platform == "win32", reason="it has no interval timer")
def test_an_interrupt_at_the_edge_of_a_scope_leaves_none():
    layer, x = te.Linear(4, 4), randn(0, 2, 4)
    plain, scope = layer(x), te.autocast()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + attempt % 37))
                while True:
                    with scope:
                        pass
            except KeyboardInterrupt:
                assert_same(layer(x), plain)
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DelayedScaling(fp8_format=Format.E5M2), "expected Format.E4M3 or"),
        (lambda: DelayedScaling(amax_history_len=0), "amax_history_len is 0"),
        (lambda: DelayedScaling(amax_compute_algo="mean"), "'mean'"),
        (lambda: MXFP8BlockScaling(accumulate="volta"), '"volta"'),
        (lambda: Float8BlockScaling(x_block_scaling_dim=2), "at most one"),
        (lambda: te.autocast(recipe="mxfp8").__enter__(), "one of samebits.recipe"),
    ],
)
def test_impossible_recipes(make, message):
    with pytest.raises(samebits.Error, match=message):
        make()


def test_microbatches_add_their_gradients_and_reuse_the_quantized_weight():
    layer, batches = five_modules()[2], [randn(seed, 6, 32) for seed in range(3)]
    forward = te.autocast(recipe=MXFP8BlockScaling())(layer.forward)
    each = [torch.autograd.grad(forward(x).square().sum(), layer.parameters()) for x in batches]
    for index, x in enumerate(batches):
        forward(x, is_first_microbatch=index == 0).square().sum().backward()
    assert_same(gradients(layer), [a + b + c for a, b, c in zip(*each, strict=True)])
    before = forward(batches[0])
    layer.fc1_weight.data *= 2
    assert_same(forward(batches[0], is_first_microbatch=False), before)
    assert not torch.equal(forward(batches[0]), before)


@every_module
@every_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(index, recipe, reentrant):
    def train(wrap):
        module, results = five_modules()[index], []
        for step in range(2):
            outputs = []
            # Two passes wait for their backward passes, while the scales move on.
            for size in (1, 30):
                x = (randn(step, 5, 2, 32) * size).requires_grad_()
                with te.autocast(recipe=recipe):
                    outputs.append((x, wrap(module, wrap(lambda x: module(x).tanh() * 3, x))))
            for x, y in outputs:
                y.square().sum().backward()
                results += [y, x.grad]
        return results, module.state_dict(), gradients(module)

    found, expected = (
        train(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)),
        train(lambda f, x: f(x)),
    )
    assert_same(found[:2], expected[:2])
    # A reentrant checkpoint adds the two uses of a parameter in another order.
    torch.testing.assert_close(found[2], expected[2], rtol=1e-4 * reentrant, atol=1e-3 * reentrant)


def test_a_module_goes_without_a_collection():
    layer, x = five_modules()[4], randn(0, 5, 2, 32)
    # A first call imports much, which holds on to its frames.
    te.checkpoint(torch.tanh, x)
    with te.autocast(recipe=DELAYED):
        y = layer(x) + te.checkpoint(layer, x)
    y.sum().backward()
    gc.disable()
    try:
        part = weakref.ref(layer.self_attention.proj)
        del layer, y
        assert part() is None
    finally:
        gc.enable()


class Recompute(torch.autograd.Function):
    """A reentrant checkpoint as other frameworks write it."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        with torch.no_grad():
            return function(x)

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(dy)
        return None, ctx.x.grad


WRAPS = {
    "reentrant": lambda f, x: checkpoint(f, x, use_reentrant=True),
    "hooks": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "custom": Recompute.apply,
}


def on_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def scope_inside(layer, wrap, x):
    return wrap(te.autocast(recipe=DELAYED)(layer.forward), x)


@te.autocast(recipe=DELAYED)
def two_scopes(layer, wrap, x):
    return wrap(lambda x: te.autocast(enabled=False)(layer.forward)(layer(x)), x)


@te.autocast(recipe=DELAYED)
def nested(layer, wrap, x):
    return wrap(lambda x: wrap(layer, x).tanh(), x)


@te.autocast(recipe=MXFP8BlockScaling())
def scope_between(layer, wrap, x):
    return wrap(lambda x: te.autocast(recipe=DELAYED)(wrap)(layer, layer(x)).tanh(), x)


@te.autocast()
def partly_without_gradients(layer, wrap, x):
    return wrap(lambda x: torch.no_grad()(layer.forward)(x) * layer(x), x)


@te.autocast(recipe=DELAYED)
def larger_without_gradients(layer, wrap, x):
    def segment(x):
        with torch.no_grad():
            teacher = layer(x * 100)
        with torch.set_grad_enabled(False):
            teacher += layer(x * 200)
        return layer(x) * teacher.tanh()

    return wrap(segment, x)


def evaluated_meanwhile(layer, wrap, x):
    with te.autocast(recipe=DELAYED):
        y = wrap(layer, x)
    on_another_thread(torch.no_grad()(lambda: layer(x)))
    return y


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize(
    "forward",
    [
        scope_inside,
        two_scopes,
        nested,
        scope_between,
        partly_without_gradients,
        larger_without_gradients,
        evaluated_meanwhile,
    ],
)
def test_a_repeat_finds_its_own_pass(wrap, forward):
    def train(wrap):
        layer, results = five_modules()[0], []

        def step(size, run_backward):
            x = (randn(0, 5, 32) * size).requires_grad_()
            run_backward(forward(layer, wrap, x).square().sum().backward)
            results.append(x.grad)

        step(1e-3, lambda work: work())
        # On CUDA, autograd has a thread of its own.
        step(1, on_another_thread)
        on_another_thread(lambda: step(30, lambda work: work()))
        return results, layer.state_dict()

    assert_same(train(wrap), train(lambda f, x: f(x)))


def test_a_pass_in_a_hook_is_no_repeat_and_checkpoint_hands_on_keywords():
    layer, x, seen = five_modules()[0], randn(0, 5, 32).requires_grad_(), []
    with te.autocast():
        y = te.checkpoint(layer, x, use_reentrant=True, is_first_microbatch=True)
    y.register_hook(lambda _: seen.append(layer(x)))
    y.sum().backward()
    assert_same(seen, [layer(x)])


def test_threads_that_checkpoint_at_once_repeat_their_own_scopes():
    layer, x, recipes = (
        five_modules()[2],
        randn(0, 5, 32).requires_grad_(),
        [None, MXFP8BlockScaling()],
    )
    barrier = threading.Barrier(2)

    def gradient(recipe, wrap=WRAPS["hooks"], meet=barrier.wait):
        with te.autocast(recipe=recipe):
            y = wrap(layer, x)
        meet()
        return torch.autograd.grad(y.square().sum(), x)

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(gradient, recipes))
    assert_same(found, [gradient(each, lambda f, x: f(x), lambda: None) for each in recipes])


def test_one_scope_serves_two_threads_at_once():
    scope, layer, x, seen = te.autocast(), five_modules()[0], randn(0, 4, 32), []

    def enter(entered, left):
        with scope:
            entered.set()
            left.wait(30)
        seen.append(layer(x))

    # The first to enter is the first to leave.
    events = [threading.Event() for _ in range(4)]
    threads = [threading.Thread(target=enter, args=events[at : at + 2]) for at in (0, 2)]
    for thread, entered in zip(threads, events[::2], strict=True):
        thread.start()
        entered.wait(30)
    for thread, left in zip(threads, events[1::2], strict=True):
        left.set()
        thread.join()
    assert_same(seen, [layer(x)] * 2)
