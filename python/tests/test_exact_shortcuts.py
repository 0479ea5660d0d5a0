"""On `cpu`, calls are replayed and some skip steps. `reference` replays none."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, randn
from torch.utils.flop_counter import FlopCounterMode

import samebits
import samebits.torch as te


def assert_as_on_reference(work):
    with te.exact("reference"):
        expected = work()
    for _ in range(2):
        with te.exact("cpu"):
            found = work()
        assert_same(found, expected)
        assert [each.stride() for each in found] == [each.stride() for each in expected]


def test_calls_that_differ_in_one_respect_are_not_mistaken_for_each_other():
    def work():
        x, whole = randn(0, 6, 6), torch.arange(36).view(6, 6)
        alike = [x, x.T, x.bfloat16(), x.half(), x[1:], x[:, 1:], x[:1].expand(6, 6), x.flip(0)]
        found = [each * each[:1] for each in alike] + [x * x, x * x.T, x * whole, x * whole.int()]
        found += [x.mul(it) for it in (2, 2.0, 0.0, -0.0, True)]
        found += [x.add(x, alpha=it) for it in (1, 2)]
        found += [x.sum(it, keep) for it in ([0], [1], [0, 1]) for keep in (False, True)]
        found += [x.sum(0, dtype=it) for it in (torch.bfloat16, torch.float16)]
        found += [F.gelu(x, approximate=it) for it in ("none", "tanh")]
        found += [F.layer_norm(x, [6], eps=it) for it in (1e-5, 1)]
        for default in torch.bfloat16, torch.float32:
            torch.set_default_dtype(default)
            found.append(whole.sqrt())
        return found

    assert_as_on_reference(work)


def test_the_profile_is_part_of_a_call():
    a, b = randn(0, 8, 96).bfloat16(), randn(1, 96, 8).bfloat16()
    rules = [f"block=4,align=30,result=9,round={each}" for each in ("up", "down")]
    found = []
    for backend in "cpu", "reference":
        for accumulate in "f32", "hopper", *rules:
            with te.exact(backend, accumulate=accumulate):
                found.append(torch.mm(a, b, out_dtype=torch.float32))
    assert_same(found[:4], found[4:])
    assert len({each.numpy().tobytes() for each in found}) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ops_in_place_read_what_was_there_before(dtype):
    def work():
        x = [randn(seed, 130, 130, dtype=dtype) for seed in range(10)]
        other, long = x.pop(), randn(0, 70_000, dtype=dtype)
        x[0].mul_(other), x[1].T.mul_(other), x[2].mul_(x[2]), x[3].add_(x[3].T)
        x[4][1:].add_(x[4][:-1]), x[5][:, ::2].mul_(3), x[6].div_(x[6][:1])
        x[7].lerp_(other[0].float().to(dtype), 0.25), x[8].sub_(other.float()).log_()
        return [*x, long.addcmul_(long.flip(0), long.roll(1)), other[0, 0].exp_(), other]

    assert_as_on_reference(work)


def test_a_bad_index_is_an_error_each_time_and_leaves_nothing_behind():
    with te.exact("cpu"):
        for index in 9, 1, 9, 1:
            given = 0, torch.tensor([index]), torch.ones(1)
            if index == 1:
                assert torch.zeros(2).index_add(*given).tolist() == [0, 1]
                continue
            with pytest.raises((samebits.Error, IndexError)):
                torch.zeros(2).index_add(*given)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inference_has_the_bits_of_a_pass_with_gradients(dtype):
    def both(function, *given, **options):
        followed = function(given[0].clone().requires_grad_(), *given[1:], **options)
        assert followed.grad_fn is not None
        assert_same(function(*given, **options), followed)

    x, weight, bias = (randn(0, *it, dtype=dtype) for it in ([2, 3, 64], [5, 64], [5]))
    with te.exact():
        for rows in x, x[0, 0], x.transpose(0, 1), x[:0]:
            both(F.linear, rows, weight, bias)
            both(F.linear, rows, weight.T.contiguous().T)
        with torch.autocast("cpu", torch.float16):
            both(F.linear, x, weight, bias)
        for heads, groups, keys in (6, 2, 200), (2, 2, 1), (20, 1, 7):
            q, k = (
                randn(0, 2, heads, 1, 16, dtype=dtype),
                randn(1, 2, groups, keys, 16, dtype=dtype),
            )
            v = randn(2, 2, keys, groups, 8, dtype=dtype).transpose(1, 2)
            both(F.scaled_dot_product_attention, q, k, v, enable_gqa=True, scale=0.3)


def test_a_mode_still_sees_the_product_of_inference():
    with te.exact(), torch.no_grad(), FlopCounterMode(display=False) as counter:
        F.linear(randn(0, 3, 8), randn(1, 5, 8))
    assert counter.get_total_flops() == 2 * 3 * 8 * 5
