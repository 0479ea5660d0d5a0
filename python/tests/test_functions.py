"""The array functions against ml_dtypes, torchao and f64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_same, randn
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

import samebits

FORMATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}
RANDOM = np.random.default_rng(0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_casts_equal_ml_dtypes(format):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    words = RANDOM.integers(1 << 32, size=1 << 20, dtype=np.uint32)
    for x in (patterns.view(np.float16), patterns.view(ml_dtypes.bfloat16), words.view(np.float32)):
        expected, found = (
            x.astype(FORMATS[format]),
            samebits.cast(x, format, overflow="nonsaturating"),
        )
        # The sign and payload of a NaN are each library's own.
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(found[~is_nan], expected.view(np.uint8)[~is_nan])
        assert np.isnan(found.view(FORMATS[format])[is_nan]).all()
        finite, largest = (
            x[np.isfinite(x)].astype(np.float32),
            float(ml_dtypes.finfo(FORMATS[format]).max),
        )
        clipped = finite.clip(-largest, largest).astype(FORMATS[format])
        np.testing.assert_array_equal(samebits.cast(finite, format), clipped.view(np.uint8))
    codes = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(
        samebits.decode(codes, format, log2_scale=-3),
        codes.view(FORMATS[format]).astype(np.float32) / 8,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("format", "element"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]
)
@pytest.mark.parametrize(("rule", "mode"), [("e8m0-floor", "FLOOR"), ("e8m0-ceil", "RCEIL")])
def test_mxfp8_equals_torchao(dtype, format, element, rule, mode):
    x = (
        randn(0, 256, 512) * torch.exp2(randn(1, 256, 16).mul(12).round()).repeat_interleave(32, 1)
    ).to(dtype)
    scale, codes = to_mx(x, element, 32, ScaleCalculationMode[mode])
    q = samebits.quantize(x, format=format, block="1x32", scale_rule=rule)
    assert_same([q.codes, q.scale], [codes.view(torch.uint8), scale.view(torch.uint8)])
    assert_same(samebits.dequantize(q), codes.float() * scale.float().repeat_interleave(32, 1))


@pytest.mark.parametrize(
    ("block", "rule"), [("tensor", "f32"), ("row", "pow2"), ("1x32", "e8m0-ceil")]
)
def test_gemm_is_the_product_of_the_dequantized_operands_on_every_backend(block, rule):
    a, b = (
        samebits.quantize(RANDOM.standard_normal(shape, np.float32), block=block, scale_rule=rule)
        for shape in [(2, 5, 200), (7, 200)]
    )
    bias = RANDOM.standard_normal(7, np.float32)
    exact = samebits.dequantize(a).astype(np.float64) @ samebits.dequantize(b).T + bias
    np.testing.assert_allclose(samebits.gemm(a, b, bias), exact, atol=2e-5)
    replayed = [
        samebits.gemm(a, b, bias=bias, accumulate="hopper", split_k=2, backend=name)
        for name in ("reference", "cpu", "wgpu")
    ]
    assert len({each.tobytes() for each in replayed}) == 1
    assert 2e-5 < abs(replayed[0] - exact).max() < 0.05


def test_cross_entropy_of_arrays():
    loss, gradient = samebits.cross_entropy(
        np.zeros((2, 4), np.float32), np.array([0, -100], np.int32)
    )
    assert loss.shape == () and loss == pytest.approx(np.log(4))
    np.testing.assert_array_equal(gradient, [[-0.75, 0.25, 0.25, 0.25], [0, 0, 0, 0]])


@pytest.mark.parametrize(
    ("format", "value", "log2_scale", "code", "saturated"),
    [
        (samebits.float8_143, 0.75, 0, 0x3C, 0x3C),
        (samebits.float8_143, 0.75, -2, 0x2C, 0x2C),
        (samebits.float8_143, 0.75, 1, 0x44, 0x44),
        (samebits.float8_143, 250, 0, 0x80, 0x7F),
        (samebits.float8_152, 0.25, -3, 0x2C, 0x2C),
        (samebits.float8_152, 70000, 0, 0x80, 0x7F),
    ],
)
def test_power_of_two_casts(format, value, log2_scale, code, saturated):
    x, k = np.float32([value]), np.array(log2_scale, np.int32)
    for to_fp8, from_fp8 in [
        (samebits.pow2scale_cast_to_fp8, samebits.pow2scale_cast_from_fp8),
        (samebits.host_pow2scale_cast_to_fp8, samebits.host_pow2scale_cast_from_fp8),
    ]:
        assert [to_fp8(x, format, k), to_fp8(x, format, k, nan_on_overflow=False)] == [
            code,
            saturated,
        ]
        expected = np.float16([value if code == saturated else np.nan])
        np.testing.assert_array_equal(
            from_fp8(np.uint8([code]), format, -k, out="f16"), expected, strict=True
        )
    as_f64 = samebits.host_pow2scale_cast_from_fp8(
        np.uint8([0x3C]), samebits.float8_143, 200, np.float64, False
    )
    assert as_f64 == 0.75 * 2.0**200


def test_the_range_and_type_of_log2_scale():
    x, codes = np.float32([2**-40]), np.full((1, 1), 0x40, np.uint8).view(FORMATS["e4m3fnuz"])
    for bad, message in [
        (32, "outside -32..=31"),
        (-33, "outside"),
        (1.0, "one integer"),
        (torch.tensor([1]), "one integer"),
    ]:
        with pytest.raises(samebits.Error, match=message):
            samebits.pow2scale_cast_to_fp8(x, samebits.float8_143, bad)
        with pytest.raises(samebits.Error, match=message):
            samebits.matmul_pow2scaled(codes, codes, bad)
    assert samebits.pow2scale_cast_to_fp8(x, samebits.float8_143, 40, check_range=False) == 0x40
    assert [
        samebits.matmul_pow2scaled(codes, codes, k, check_range=False) for k in (-500, 500)
    ] == [0, np.inf]


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 5), (5, 4)),
        ((2, 1, 3, 5), (6, 5, 4)),
        ((3, 5), (2, 5, 4)),
        ((5,), (2, 5, 4)),
        ((3, 5), (5,)),
        ((5,), (5,)),
    ],
)
def test_matmul_pow2scaled_broadcasts_as_numpy_does(shapes):
    lhs, rhs = (
        RANDOM.integers(-4, 5, shape).astype(FORMATS[format])
        for shape, format in zip(shapes, ["e4m3fnuz", "e5m2fnuz"], strict=True)
    )
    expected = (lhs.astype(np.float64) @ rhs.astype(np.float64) / 8).astype(np.float16)
    np.testing.assert_array_equal(samebits.matmul_pow2scaled(lhs, rhs, -3), expected, strict=True)
    as_bytes = samebits.matmul_pow2scaled(lhs.view(np.uint8), rhs, -3, samebits.float8_143)
    np.testing.assert_array_equal(as_bytes, expected)


def test_traffic_counts_what_a_call_moves():
    x = np.ones(1000, np.float32)
    for backend, expected in ("cpu", [0, 0, 0]), ("wgpu", [4000, 1000, 1]):
        samebits.cast(x, backend=backend)
        before = samebits.traffic(backend)
        samebits.cast(x, backend=backend)
        moved = {name: count - before[name] for name, count in samebits.traffic(backend).items()}
        assert [moved["uploaded"], moved["downloaded"], moved["waits"]] == expected
        assert (moved["launches"] > 0) == (backend == "wgpu")
