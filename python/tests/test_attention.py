"""`DotProductAttention` against f64, and what may not change its bits."""

import itertools
from functools import partial

import pytest
import torch
from helpers import GPU, RECIPES, assert_same, error, randn, run_python
from plain_attention import assert_near, attend, distances, rotate, with_gradients

import samebits
import samebits.torch as te
from samebits import recipe


def qkv(queries=300, keys=None, batch=2, heads=4, groups=2, size=16, dtype=torch.float32):
    shapes = [(queries, heads), (keys or queries, groups), (keys or queries, groups)]
    return [randn(i, n, batch, h, size, dtype=dtype) for i, (n, h) in enumerate(shapes)]


def core(**options):
    return te.DotProductAttention(4, 16, 2, **options)


def sums(*lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


@pytest.mark.parametrize(
    ("mask_type", "window", "lengths", "before", "after", "bottom_right"),
    [
        ("causal", None, (300, 300), None, 0, False),
        ("no_mask", None, (70, 290), None, None, False),
        ("causal", None, (140, 290), None, 0, False),
        ("causal_bottom_right", None, (140, 290), None, 0, True),
        ("causal_bottom_right", (150, 0), (290, 140), 150, 0, True),
        ("causal", (33, 0), (300, 300), 33, 0, False),
        ("no_mask", (5, 140), (200, 290), 5, 140, True),
    ],
)
def test_masks_and_windows(mask_type, window, lengths, before, after, bottom_right):
    apart = distances(*lengths, bottom_right)
    hidden = (apart > (999 if before is None else before)) | (
        -apart > (999 if after is None else after)
    )
    ours = core(attn_mask_type=mask_type, window_size=window)
    assert_near(ours, partial(attend, hidden=hidden), qkv(*lengths))


@pytest.mark.parametrize(("dtype", "room"), [(torch.bfloat16, 1.5e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize("accumulate", ["f32", "hopper", "ada"])
def test_16_bit_inputs(dtype, room, accumulate):
    ours = te.convert(core(), recipe=recipe.Float8CurrentScaling(accumulate=accumulate))
    assert_near(ours, partial(attend, hidden=distances(200, 200) < 0), qkv(200, dtype=dtype), room)
    q, k, v = qkv(1, dtype=dtype)
    assert_same(ours(q, k, v), v.repeat_interleave(2, 2).flatten(-2))


def test_peaked_scores_a_scale_and_values_of_another_size():
    q, k, _ = qkv()
    ours = te.DotProductAttention(4, (16, 5), 2, attn_mask_type="no_mask", softmax_scale=2.0)
    assert_near(ours, partial(attend, scale=2.0), [q, k, randn(3, 300, 2, 2, 5)])


@pytest.mark.parametrize("shape", [(2, 4, 140, 150), (2, 1, 140, 150), (140, 150), (2, 1, 1, 150)])
def test_an_arbitrary_mask(shape):
    hidden = randn(5, *shape) > 0.5
    ours = partial(core(attn_mask_type="arbitrary"), attention_mask=hidden)
    assert_near(ours, partial(attend, hidden=hidden), qkv(140, 150))


@pytest.mark.parametrize("shape", [(1, 4, 140, 150), (2, 1, 140, 150), (2, 4, 1, 150)])
@pytest.mark.parametrize("kind", ["pre_scale_bias", "post_scale_bias"])
def test_a_bias_has_its_gradient(shape, kind):
    hidden, factor = distances(140, 150) < 0, 0.25 if kind == "pre_scale_bias" else 1
    assert_near(
        lambda q, k, v, b: core()(q, k, v, core_attention_bias_type=kind, core_attention_bias=b),
        lambda q, k, v, b: attend(q, k, v, hidden, b * factor),
        [*qkv(140, 150), randn(6, *shape)],
    )


def test_alibi():
    apart = distances(140, 200, True)
    usual = torch.tensor([2.0**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3])
    for slopes, given in (usual, None), (randn(7, 2, 6).abs() / 9,) * 2:
        layer = te.DotProductAttention(6, 16, 2, attn_mask_type="no_mask")
        ours = partial(layer, core_attention_bias_type="alibi", alibi_slopes=given)
        bias = -slopes.double()[..., None, None] * apart.abs()
        assert_near(ours, partial(attend, bias=bias), qkv(140, 200, heads=6))


def test_padding_between_tokens_and_in_cross_attention():
    pads = [randn(seed, 2, 1, 1, length) > 0.8 for seed, length in [(1, 140), (2, 200)]]
    layer = core(attn_mask_type="padding", attention_type="cross")
    plain = partial(attend, hidden=pads[0].transpose(2, 3) | pads[1])
    assert_near(partial(layer, attention_mask=tuple(pads)), plain, qkv(140, 200))
    assert_near(partial(layer, attention_mask=pads[1]), partial(attend, hidden=pads[1]), qkv(200))


def test_masks_that_look_like_hugging_faces_keep_their_meaning():
    future, first = distances(6, 6) < 0, (torch.arange(6) < torch.tensor([[1], [0]]))[:, None, None]
    for given in first.expand(2, 1, 6, 6), distances(6, 6)[None, None] > 2, (None, first):
        hidden = future | (first if isinstance(given, tuple) else given)
        assert_near(partial(core(), attention_mask=given), partial(attend, hidden=hidden), qkv(6))
    expected = core()(*qkv(6), first)
    assert_same(core()(*qkv(6), (~first[:, 0, 0]).long()), expected)
    assert_same(core(attn_mask_type="padding_causal")(*qkv(6), first[:, 0, 0]), expected)


def test_a_mask_of_one_token_that_has_two_readings_is_refused():
    mask = torch.tensor([True, False]).view(2, 1, 1, 1)
    with pytest.raises(samebits.Error, match="name a mask type with padding"):
        core()(*qkv(1), mask)
    y = core(attn_mask_type="padding_causal")(*qkv(1), mask)
    assert not y[0, 0].any() and y[0, 1].all()


def test_assigned_frequencies_are_used_and_saved():
    rotary, other = te.RotaryPositionEmbedding(8), te.RotaryPositionEmbedding(8, rotary_base=5e5)
    usual = rotary(9)
    rotary.load_state_dict({"inv_freq": rotary.inv_freq.bfloat16()})
    assert_same(rotary(9), usual)
    assert not rotary.state_dict()
    rotary.inv_freq, loaded = other.inv_freq, te.RotaryPositionEmbedding(8)
    loaded.load_state_dict(rotary.state_dict())
    assert_same([rotary(9), loaded(9)], [other(9)] * 2)


def test_dropout_has_one_mask_in_both_passes():
    layer = te.DotProductAttention(2, 150, attention_dropout=0.25, attn_mask_type="no_mask")

    def ours(*inputs):
        torch.manual_seed(3)
        return layer(*inputs)

    inputs = qkv(140, 150, heads=2, size=150)
    units = torch.eye(150)[:, None, None].expand(150, 2, 2, 150)
    weights = ours(inputs[0] * 0, inputs[1], units).unflatten(-1, (2, 150)).permute(1, 2, 0, 3)
    kept = weights != 0
    assert abs(kept.double().mean() - 0.75) < 0.01
    assert (kept[0] != kept[1]).any() and (kept[:, 0] != kept[:, 1]).any()
    assert_near(ours, partial(attend, kept=kept.double() / 0.75), inputs)
    assert_near(layer.eval(), attend, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mask_type", ["padding_causal", "padding"])
def test_padding_and_packing_change_no_bit(dtype, mask_type):
    lengths, options = [150, 1, 290], dict(core_attention_bias_type="alibi", window_size=(200, 90))
    alone = [
        [x[:length, i, None] for x in qkv(290, batch=3, dtype=dtype)]
        for i, length in enumerate(lengths)
    ]
    dys = [randn(9, length, 1, 64, dtype=dtype) for length in lengths]

    def results(inputs, dy, **given):
        inputs = [x.detach().requires_grad_() for x in inputs]
        y = core(attn_mask_type=mask_type)(*inputs, **options, **given)
        return [y, *torch.autograd.grad(y, inputs, dy)]

    expected = [
        results(x, dy, cu_seqlens_q=sums(len(dy))) for x, dy in zip(alone, dys, strict=True)
    ]
    parts = [*zip(*alone, strict=True), dys]
    for firsts in [0, 0, 0], [151, 300, 11], [77, 129, 3]:
        mask = torch.ones(3, 1, 1, 301, dtype=torch.bool)
        padded = [x[0].new_full((3, 301, *x[0].shape[2:]), torch.nan) for x in parts]
        for i, (first, length) in enumerate(zip(firsts, lengths, strict=True)):
            mask[i, ..., first : first + length] = False
            for whole, each in zip(padded, parts, strict=True):
                whole[i, first : first + length] = each[i][:, 0]
        given = dict(attention_mask=mask) if any(firsts) else dict(cu_seqlens_q=sums(*lengths))
        for index, found in enumerate(results(padded[:3], padded[3], qkv_format="bshd", **given)):
            assert_same(found[~mask[:, 0, 0]], torch.cat([it[index][:, 0] for it in expected]))
            assert not found[mask[:, 0, 0]].any()

    for gap in 0, 5:
        packed = [
            torch.cat([torch.cat([x[:, 0], x.new_ones(gap, *x.shape[2:])]) for x in each])
            for each in parts
        ]
        given = dict(
            cu_seqlens_q=sums(*lengths), cu_seqlens_q_padded=sums(*[n + gap for n in lengths])
        )
        for index, found in enumerate(results(packed[:3], packed[3], qkv_format="thd", **given)):
            for piece, it in zip(found.split([n + gap for n in lengths]), expected, strict=True):
                assert_same(piece[: len(piece) - gap], it[index][:, 0])


@pytest.mark.parametrize("which", range(3))
def test_what_is_not_finite_reaches_only_those_who_see_it(which):
    clean, spoilt = qkv(), qkv()
    spoilt[which][200, 0, :, 3] = torch.nan if which < 2 else torch.inf
    found, expected = with_gradients(core(), *spoilt), with_gradients(core(), *clean)
    assert found[0][200, 0].isnan().all()
    assert_same([x[:200] for x in found[:2]], [x[:200] for x in expected[:2]])
    assert_same([x[:, 1] for x in found], [x[:, 1] for x in expected])


def test_a_gradient_that_is_not_finite_stays_so():
    inputs = [x.requires_grad_() for x in qkv(20)]
    dy = torch.zeros(20, 2, 64).index_fill(0, torch.tensor(7), torch.inf)
    assert not any(x.isfinite().all() for x in torch.autograd.grad(core()(*inputs), inputs, dy))


def test_another_backend_gives_the_same_bits():
    def results():
        torch.manual_seed(0)
        return with_gradients(core(attention_dropout=0.1), *qkv(140, dtype=torch.bfloat16))

    samebits.set_backend("cpu")
    expected = results()
    samebits.set_backend(GPU)
    assert_same(results(), expected)


def test_16384_tokens_take_under_200_megabytes():
    grown = run_python("""
import resource, sys, torch, samebits, samebits.torch as te
samebits.set_backend("cpu")
layer = te.DotProductAttention(2, 32)
def step(tokens):
    layer(*[torch.randn(tokens, 1, 2, 32, requires_grad=True) for _ in "qkv"]).sum().backward()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)
before = step(16)
print(step(16384) - before)
""")
    assert int(grown) < 200e6


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("option", ["fp8_dpa", "fp8_mha"])
def test_fp8_attention(name, option):
    inputs, used = qkv(140), type(RECIPES[name])(**{option: True})
    plain = with_gradients(core(), *inputs)
    with te.autocast(recipe=RECIPES[name]):
        assert_same(with_gradients(core(), *inputs), plain)
    with te.autocast(recipe=used):
        found = with_gradients(core(), *inputs)
    assert all(0.01 < error(*pair) < 0.15 for pair in zip(found, plain, strict=True))
    assert_same(with_gradients(te.convert(core(), recipe=used), *inputs), found)
    if name == "current":
        rounded = [samebits.dequantize(samebits.quantize(x)) for x in inputs]
        assert_same(found[0], core()(*rounded))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("share", [1, 0.5])
def test_rotary_positions(interleaved, share):
    angles, x = te.RotaryPositionEmbedding(16, share, interleaved=interleaved)(40), qkv(30)[0]
    turn = partial(te.apply_rotary_pos_emb, freqs=angles, interleaved=interleaved)
    assert angles.shape[-1] == 16 * share
    assert_near(turn, partial(rotate, angles=angles, interleaved=interleaved), [x], 1e-6)
    whole = turn(x)
    assert_same(turn(x.transpose(0, 1), tensor_format="bshd").transpose(0, 1), whole)
    assert_same(turn(x[7:], start_positions=torch.tensor([7, 7])), whole[7:])
    packed = turn(torch.cat([x[:, 0], x[:9, 1]]), tensor_format="thd", cu_seqlens=sums(30, 9))
    assert_same(packed, torch.cat([whole[:, 0], whole[:9, 1]]))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dict(attn_mask_type="upper"), "the mask type is 'upper'"),
        (dict(attn_mask_type="padding"), "needs an attention_mask"),
        (dict(attention_mask=torch.ones(2, 1, 1, 4).bool()), r"\[2, 1, 1, 5\]"),
        (dict(attention_mask=torch.ones(3, 1, 5, 5).bool()), "the mask is"),
        (dict(attention_mask=torch.ones(2, 1, 1, 5).long()), "expected bool"),
        (dict(attention_mask=torch.ones(2, 1, 5, 5)), "core_attention_bias"),
        (dict(cu_seqlens_q=torch.tensor([0, 3, 2])), "never fall"),
        (dict(cu_seqlens_q=torch.tensor([0, 3, 9])), "ends at token 6"),
        (dict(cu_seqlens_q=torch.tensor([0, 3])), "lengths for 1 sequences"),
        (dict(qkv_format="thd"), r"expected \[t, 4, 16\]"),
        (dict(window_size=(-2, 0)), "window_size"),
        (dict(core_attention_bias=torch.ones(5, 5)), "pre_scale_bias or post_scale_bias"),
        (dict(core_attention_bias_type="alibi", alibi_slopes=torch.ones(3)), r"expected \[4\]"),
        (dict(attention_mask=torch.zeros(2, 5).bool()), "true at a real token"),
        (dict(cu_seqlens_q=[0, 5, 10]), "tensor of integers"),
        (dict(score_mod=abs), "score_mod"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(samebits.Error, match=message):
        core()(*qkv(5), **given)
