"""A function without a gradient never lets a term of one be dropped."""

import copy
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import assert_same, randn
from torch.autograd import forward_ad

import samebits
import samebits.torch as te
from samebits import cast, decode, dequantize, gemm, quantize

E4M3, FNUZ = torch.float8_e4m3fn, samebits.float8_143
W, ONE = randn(1, 32, 32), torch.ones(())


def partial_cast(x):
    codes = torch.zeros(2, 1024, dtype=torch.uint8)
    scales = (torch.full(shape, 127, dtype=torch.uint8) for shape in [(128, 4), (4, 128)])
    te.mxfp8_scaling_partial_cast(x.flatten(), *codes, *scales, 32, 32, 0)
    return codes[0].view(32, 32)


def scaled_mm(a=W, scale=ONE, **options):
    return te.scaled_mm(a.to(E4M3), W.to(E4M3), scale, ONE, **options).float()


TERMS = {
    "gemm": lambda x: gemm(x, W),
    "gemm, by keyword": lambda x: gemm(W, b=x),
    "gemm's bias": lambda x: gemm(W, W, x[0]),
    "gemm's c": lambda x: gemm(cast(W).view(E4M3), cast(W).view(E4M3), accumulate="ada", c=x),
    "gemm of Quantized": lambda x: gemm(quantize(W), quantize(x, "e4m3", "1x32", "e8m0-ceil")),
    "dequantize": lambda x: dequantize(quantize(x)),
    "a Quantized made anew": lambda x: dequantize(samebits.Quantized(quantize(x).codes.T, ONE)),
    "a scale": lambda x: quantize(x).scale,
    "decode": lambda x: decode(cast(x), "e4m3"),
    "decode of FP8": lambda x: decode(x.to(E4M3)),
    "loss": lambda x: samebits.cross_entropy(x, torch.arange(32))[0],
    "the loss's gradient": lambda x: samebits.cross_entropy(x, torch.arange(32))[1],
    "pow2": lambda x: samebits.pow2scale_cast_from_fp8(
        samebits.pow2scale_cast_to_fp8(x, FNUZ, 1), FNUZ, -1
    ),
    "pow2 in f64": lambda x: samebits.host_pow2scale_cast_from_fp8(cast(x, FNUZ), FNUZ, out="f64"),
    "matmul_pow2scaled": lambda x: samebits.matmul_pow2scaled(
        cast(x, FNUZ), cast(W, FNUZ), 0, FNUZ, FNUZ
    ),
    "scaled_mm": lambda x: scaled_mm(x),
    "scaled_mm of codes": lambda x: scaled_mm(cast(x).view(E4M3), out_dtype=torch.float32),
    "scaled_mm's scale": lambda x: scaled_mm(scale=x[0, 0]),
    "scaled_mm's bias": lambda x: scaled_mm(bias=x[0]),
    "a shard's codes": lambda x: decode(partial_cast(x), "e4m3"),
}


@pytest.mark.parametrize("term", TERMS.values(), ids=TERMS)
def test_a_backward_pass_raises_and_a_constant_stays_one(term):
    x = randn(0, 32, 32).requires_grad_()
    with torch.no_grad():
        constant = term(x)
    assert not constant.requires_grad and not term(x.detach()).requires_grad
    assert_same(term(x), constant)
    with pytest.raises(samebits.Error, match="has no gradient"):
        torch.autograd.grad((x + term(x)).sum(), x)
    (x + term(x).detach()).sum().backward()
    assert_same(x.grad, torch.ones_like(x))


def test_results_can_still_be_read_copied_and_saved():
    layer = torch.nn.Linear(32, 32)
    q, expected = quantize(layer.weight), dequantize(quantize(layer.weight.detach()))
    assert q.codes.numpy().dtype == np.uint8 and q.scale.numpy() > 0
    file = io.BytesIO()
    torch.save(dequantize(q), file)
    file.seek(0)
    for found in (
        torch.from_numpy(dequantize(q).numpy()),
        torch.from_numpy(np.asarray(dequantize(q))),
        torch.from_dlpack(dequantize(q)),
        torch.nn.Parameter(dequantize(q)),
        dequantize(copy.deepcopy(q)),
        torch.load(file),
    ):
        assert_same(found, expected)


@pytest.mark.parametrize("function", [lambda x: gemm(x, W), cast, quantize, partial_cast])
def test_forward_mode_and_transforms_are_refused(function):
    with forward_ad.dual_level(), pytest.raises(samebits.Error, match="has no gradient"):
        function(forward_ad.make_dual(W, W))
    for transform in (torch.func.grad, torch.func.vmap, torch.func.jacfwd):
        with pytest.raises(samebits.Error, match=r"torch\.func"):
            transform(function)(W)


def test_a_compiled_function_drops_no_term():
    x = W.clone().requires_grad_()
    y = torch.compile(lambda x: x + gemm(x, W), backend="aot_eager")(x)
    assert_same(y, W + gemm(W, W))
    with pytest.raises(samebits.Error, match="gemm has no gradient"):
        y.sum().backward()


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, jax.jit, jax.vmap])
def test_jax_tracers_are_refused(transform):
    ones = jnp.ones((2, 2))
    for term in (lambda x: gemm(x, ones), lambda x: gemm(ones, x), lambda x: quantize(x).scale):
        with pytest.raises(samebits.Error, match="has no gradient and cannot be traced"):
            transform(term)(ones)
