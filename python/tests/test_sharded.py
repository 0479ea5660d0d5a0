"""The sharded MXFP8 calls, and `scaled_mm`."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, error, randn
from torchao.prototype.mx_formats.utils import to_blocked

import samebits
import samebits.torch as te

E4M3 = torch.float8_e4m3fn


def padded(grid, multiples):
    return F.pad(grid, (0, -grid.shape[1] % multiples[1], 0, -grid.shape[0] % multiples[0]))


@pytest.mark.parametrize(
    ("n", "h", "w", "start"),
    [
        (3, 32, 64, 31),
        (4094, 64, 64, 1),
        (32768, 256, 128, 0),
        (131072, 768, 256, 0),
        (65536, 768, 256, 131072),
        (98304, 128, 768, 0),
        (0, 32, 32, 7),
    ],
)
def test_partial_amax_scales_and_cast_equal_plain_pytorch(n, h, w, start):
    shard = randn(0, n, dtype=torch.bfloat16)
    matrix = F.pad(shard, (start, h * w - start - n)).view(h, w)
    expected = [
        padded(matrix.abs().view(h, -1, 32).amax(2), (128, 4)),
        padded(matrix.abs().view(-1, 32, w).amax(1), (4, 128)),
    ]
    # Views of one buffer, as ranks reduce them.
    buffer = torch.zeros(sum(each.numel() for each in expected), dtype=torch.bfloat16)
    amaxes = [
        part.view_as(each)
        for part, each in zip(
            buffer.split([each.numel() for each in expected]), expected, strict=True
        )
    ]
    te.mxfp8_scaling_compute_partial_amax(shard, *amaxes, h, w, start)
    assert_same(amaxes, expected)

    scales = [torch.full_like(each, 9, dtype=torch.uint8) for each in amaxes]
    te.multi_tensor_applier(te.multi_tensor_compute_scale_inv_e8m0, None, [amaxes, scales])
    assert_same(
        scales, [((each.double() / 448).log2().ceil() + 127).clamp(min=0).byte() for each in amaxes]
    )

    codes = torch.full((2, n + 2), 9, dtype=torch.uint8)
    te.mxfp8_scaling_partial_cast(shard, codes[0, 1:-1], codes[1, 1:-1], *scales, h, w, start)
    spread = scales[0].repeat_interleave(32, 1)[:h, :w], scales[1].repeat_interleave(32, 0)[:h, :w]
    scaled = [
        (matrix.double() * torch.exp2(127 - each.double())).flatten()[start : start + n]
        for each in spread
    ]
    assert_same(codes, F.pad(torch.stack(scaled).to(E4M3).view(torch.uint8), (1, 1), value=9))


def test_a_refused_sharded_call_writes_nothing():
    shard, rowwise, columnwise = torch.ones(8), torch.zeros(128, 4), torch.zeros(4, 128)
    for arguments, message in [
        ((columnwise, 32, 33, 0), "multiples of 32"),
        ((columnwise, 32, 32, 1020), "1020"),
        ((columnwise[:1], 32, 32, 0), "expected at least"),
    ]:
        with pytest.raises(samebits.Error, match=message):
            te.mxfp8_scaling_compute_partial_amax(shard, rowwise, *arguments)
    codes = torch.zeros(8, dtype=torch.uint8)
    with pytest.raises(samebits.Error, match=r"an output is \[7\]"):
        te.mxfp8_scaling_partial_cast(
            shard, codes, codes[1:], rowwise.byte(), columnwise.byte(), 32, 32, 0
        )
    assert not rowwise.any() and not codes.any()


def test_scaled_mm_equals_pytorchs():
    a, b, bias = randn(0, 48, 64).to(E4M3), randn(1, 32, 64).to(torch.float8_e5m2).T, randn(2, 32)
    scales = torch.tensor(0.3), torch.tensor([1.7])
    expected = torch._scaled_mm(a, b, *scales, bias=bias, out_dtype=torch.float32)
    found = te.scaled_mm(a, b, *scales, bias, out_dtype=torch.float32, use_fast_accum=True)
    assert error(found, expected) < 1e-6
    assert_same(
        te.scaled_mm(a, b.contiguous(), *scales, bias, out_dtype=torch.bfloat16), found.bfloat16()
    )
    assert_same(
        te.scaled_mm(a, b, *scales, bias, torch.tensor(40.0)),
        (found * 40).clamp(-448, 448).to(E4M3),
    )
    with pytest.raises(samebits.Error, match=r"scale_b is \[5\]"):
        te.scaled_mm(a, b, scales[0], torch.ones(5))


@pytest.mark.parametrize(
    ("block_a", "block_b", "rule"),
    [
        ("row", "row", "f32"),
        ("1x128", "128x128", "f32"),
        ("1x128", "1x128", "pow2"),
        ("1x32", "1x32", "e8m0-ceil"),
    ],
)
def test_scaled_mm_tells_blocks_by_the_shapes_of_scales(block_a, block_b, rule):
    a, b = (
        samebits.quantize(randn(seed, rows, 256), block=block, scale_rule=rule)
        for seed, rows, block in [(0, 130, block_a), (1, 256, block_b)]
    )
    forms = [(a.scale, b.scale.T)]
    if rule == "e8m0-ceil":
        as_e8m0 = [each.scale.view(torch.float8_e8m0fnu) for each in (a, b)]
        forms += [as_e8m0, [to_blocked(each).flatten() for each in as_e8m0]]
    for scales in forms:
        found = te.scaled_mm(
            a.codes.view(E4M3),
            b.codes.view(E4M3).T,
            *scales,
            out_dtype=torch.float32,
            accumulate="hopper",
        )
        assert_same(found, samebits.gemm(a, b, accumulate="hopper"))
        assert (
            error(found, samebits.dequantize(a).double() @ samebits.dequantize(b).double().T) < 1e-3
        )


def product_with(scale_a, scale_b, a, b, **options):
    codes = a.codes.view(E4M3), b.codes.view(E4M3).T
    return te.scaled_mm(*codes, scale_a, scale_b, out_dtype=torch.float32, **options)


def operands(n, k, block, rule):
    return [
        samebits.quantize(
            randn(seed, rows, k) * randn(2, rows, k).exp(), block=block, scale_rule=rule
        )
        for seed, rows in [(0, 130), (1, n)]
    ]


@pytest.mark.parametrize(
    ("n", "k", "ambiguous"),
    [
        (128, 256, []),
        (130, 160, []),
        (128, 1024, ["torchao's", "transposed copy", "torchao's, transposed"]),
        (8, 256, ["transposed"]),
    ],
)
def test_e8m0_scales_in_any_form_are_right_or_refused(n, k, ambiguous):
    a, b = operands(n, k, "1x32", "e8m0-ceil")

    def tiled(scale):
        return to_blocked(scale).view(-(-len(scale) // 128) * 32, -1)

    forms = {
        "compact": b.scale,
        "transposed": b.scale.T,
        "flat": to_blocked(b.scale),
        "stacked": to_blocked(b.scale).view(-1, 32, 16),
        "torchao's": tiled(b.scale),
        "torchao's, transposed": tiled(b.scale).T,
    }
    if n != k // 32:
        forms["transposed copy"] = b.scale.T.contiguous()
    for name, scale in forms.items():
        if name in ambiguous:
            with pytest.raises(samebits.Error, match="ambiguous"):
                product_with(tiled(a.scale), scale, a, b)
        else:
            assert_same(product_with(tiled(a.scale), scale, a, b), samebits.gemm(a, b))
    with pytest.raises(samebits.Error, match=r"scale_a is \[256, "):
        product_with(padded(a.scale, (128, 4)), b.scale, a, b)


def test_float_scales_lie_over_their_operand_whether_or_not_it_is_square():
    a, b = operands(256, 256, "128x128", "f32")
    assert_same(product_with(a.scale, b.scale.T.contiguous(), a, b), samebits.gemm(a, b))
    a, b = operands(256, 384, "128x128", "f32")
    with pytest.raises(samebits.Error, match=r"\[3, 2\] for 128x128"):
        product_with(a.scale, b.scale, a, b)
    a, b = operands(2, 256, "row", "f32")
    with pytest.raises(samebits.Error, match="ambiguous"):
        product_with(a.scale, b.scale, a, b)
    assert_same(product_with(a.scale, b.scale, a, b, block_b="row"), samebits.gemm(a, b))
