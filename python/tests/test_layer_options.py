"""The shapes that a `TransformerLayer` can take, against the same steps in f64."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, gradients, randn
from plain_attention import assert_near, attend, distances, rotate

import samebits.torch as te
from samebits.recipe import MXFP8BlockScaling


def layer_with(**options):
    torch.manual_seed(0)
    options = dict(hidden_dropout=0, attention_dropout=0, num_gqa_groups=2) | options
    layer = te.TransformerLayer(32, 48, 4, **options)
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data += randn(seed, *parameter.shape) * 0.15
    return layer


def plain_layer(layer, options, angles, x, memory=None):
    state = {name: value.double() for name, value in layer.named_parameters()}

    def linear(prefix, x):
        return F.linear(x, state[prefix + "weight"], state[prefix + "bias"])

    def norm(prefix, x, eps=1e-5):
        return F.layer_norm(x, x.shape[-1:], state[prefix + "weight"], state[prefix + "bias"], eps)

    def head_norm(prefix, x):
        kind = options.get("qk_norm_type")
        if kind == "LayerNorm":
            return norm(prefix, x, 1e-6)
        return F.rms_norm(x, [8], state.get(prefix + "weight"), 1e-6) if kind else x

    def attention(prefix, q, k, v, hidden):
        q, k, v = [each.unflatten(-1, (-1, 8)) for each in (q, k, v)]
        turn = partial(rotate, angles=angles, interleaved=options.get("rotary_pos_interleaved"))
        if options.get("qk_norm_before_rope"):
            q, k = turn(head_norm(prefix + "q_norm.", q)), turn(head_norm(prefix + "k_norm.", k))
        else:
            q, k = head_norm(prefix + "q_norm.", turn(q)), head_norm(prefix + "k_norm.", turn(k))
        return linear(prefix + "proj.", attend(q, k, v, hidden))

    adds_norm = options.get("apply_residual_connection_post_layernorm")
    first = "self_attention.layernorm_qkv."
    normed = norm(first + "layer_norm_", x)
    parts = [linear(f"{first}{name}_", normed) for name in ("query", "key", "value")]
    apart = distances(len(x), len(x))
    branch = attention(
        "self_attention.", *parts, (apart < 0) | (apart > options.get("window_size", [99])[0])
    )
    h = x if options.get("parallel_attention_mlp") else (normed if adds_norm else x) + branch
    if memory is not None:
        normed = norm("inter_attention.layernorm_query.layer_norm_", h)
        q = linear("inter_attention.layernorm_query.query_", normed)
        k, v = [linear(f"inter_attention.key_value.{name}_", memory) for name in ("key", "value")]
        h = (normed if adds_norm else h) + attention("inter_attention.", q, k, v, None)
    normed = norm("layernorm_mlp.layer_norm_", h)
    mlp = linear(
        "layernorm_mlp.fc2_", F.gelu(linear("layernorm_mlp.fc1_", normed), approximate="tanh")
    )
    return (
        (normed if adds_norm else h)
        + mlp
        + (branch if options.get("parallel_attention_mlp") else 0)
    )


@pytest.mark.parametrize(
    "options",
    [
        dict(qk_norm_type="RMSNorm", window_size=(3, 0)),
        dict(qk_norm_type="LayerNorm", qk_norm_before_rope=True),
        dict(qk_norm_type="L2Normalization", rotary_pos_interleaved=True),
        dict(parallel_attention_mlp=True),
        dict(apply_residual_connection_post_layernorm=True),
        dict(layer_type="decoder"),
        dict(layer_type="decoder", apply_residual_connection_post_layernorm=True),
    ],
    ids=lambda options: "-".join(options),
)
def test_they_equal_plain_pytorch(options):
    layer, interleaved = layer_with(**options), options.get("rotary_pos_interleaved", False)
    angles = te.RotaryPositionEmbedding(8, 0.5, interleaved=interleaved)(20)
    inputs = [randn(1, 9, 2, 32), randn(2, 13, 2, 32)][: 1 + ("layer_type" in options)]
    assert_near(
        lambda x, memory=None: layer(x, encoder_output=memory, rotary_pos_emb=angles),
        partial(plain_layer, layer, options, angles),
        inputs,
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_fused_weight_of_keys_and_values(interleaved):
    options = dict(num_gqa_groups=2, attention_type="cross", attn_mask_type="no_mask", bias=False)
    apart = te.MultiheadAttention(32, 4, **options).eval()
    fused = te.MultiheadAttention(
        32, 4, fuse_qkv_params=True, qkv_weight_interleaved=interleaved, **options
    )
    state = apart.state_dict()
    parts = [
        state.pop(f"key_value.{name}_weight").unflatten(0, (2, 8)) for name in ("key", "value")
    ]
    fused.load_state_dict(
        state | {"key_value.weight": torch.cat(parts, int(interleaved)).flatten(0, 1)}
    )
    x, memory = randn(1, 9, 2, 32), randn(2, 13, 2, 32)
    assert_same(fused.eval()(x, encoder_output=memory), apart(x, encoder_output=memory))


@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_drop_path_drops_whole_sequences(layout):
    layer = layer_with(drop_path_rate=0.5, parallel_attention_mlp=True, attn_input_format=layout)
    x = randn(1, 200, 3, 32)
    given = dict(cu_seqlens_q=torch.arange(0, 601, 3)) if layout == "thd" else {}

    def branch():
        y = layer({"sbhd": x.transpose(0, 1), "bshd": x, "thd": x.flatten(0, 1)}[layout], **given)
        return (y.transpose(0, 1) if layout == "sbhd" else y.view(x.shape)) - x

    found = branch()
    layer.eval()
    kept = found.flatten(1).any(1)
    assert 75 < kept.sum() < 125
    torch.testing.assert_close(found[kept], 2 * branch()[kept], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("recipe", [None, MXFP8BlockScaling(fp8_dpa=True)])
def test_a_padded_or_packed_sequence_has_its_own_bits(recipe):
    angles, (x, dy) = te.RotaryPositionEmbedding(8)(300), randn(1, 2, 150, 1, 32)

    def results(x, dy, layout="sbhd", **given):
        x, layer = x.detach().requires_grad_(), layer_with(attn_input_format=layout)
        with te.autocast(recipe is not None, recipe=recipe):
            y = layer(x, rotary_pos_emb=angles, **given)
        return [y, *torch.autograd.grad(y, x, dy)]

    expected = results(x, dy)
    for first in 0, 140, 61:
        padded = [F.pad(each, (0, 0, 0, 0, first, 140 - first), value=0.5) for each in (x, dy)]
        mask = F.pad(torch.zeros(1, 1, 1, 150).bool(), (first, 140 - first), value=True)
        found = results(*padded, attention_mask=mask)
        assert_same([each[first : first + 150] for each in found], expected)
    packed = [torch.cat([randn(3, 37, 32), each[:, 0]]) for each in (x, dy)]
    found = results(*packed, "thd", cu_seqlens_q=torch.tensor([0, 37, 187]))
    assert_same([each[37:, None] for each in found], expected)


def test_angles_that_are_not_evenly_spaced_stay_with_their_tokens():
    layer, x = layer_with(), randn(1, 9, 1, 32)
    angles = te.RotaryPositionEmbedding(8)(20)[[0, 0, 0, 1, 2, 7, 8, 9, 19]]
    mask = (torch.arange(9) < 2).view(1, 1, 1, 9)
    assert_same(layer(x, mask, rotary_pos_emb=angles)[2:], layer(x[2:], rotary_pos_emb=angles[2:]))


def test_a_compiled_decoder_has_the_eager_bits():
    layer = layer_with(
        layer_type="decoder", qk_norm_type="RMSNorm", drop_path_rate=0.3, attention_dropout=0.1
    )
    mask = (torch.arange(9) < torch.tensor([[0], [2]])).view(2, 1, 1, 9)

    def step(layer, call):
        torch.manual_seed(1)
        given = dict(
            encoder_output=randn(2, 13, 2, 32), rotary_pos_emb=te.RotaryPositionEmbedding(8)(20)
        )
        with te.autocast(recipe=MXFP8BlockScaling(fp8_dpa=True)):
            y = call(randn(1, 9, 2, 32), mask, core_attention_bias_type="alibi", **given)
        y.backward(randn(3, 9, 2, 32))
        return [y, *gradients(layer)]

    torch.compiler.reset()
    twin = copy.deepcopy(layer)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    assert_same(step(twin, compiled), step(layer, layer))


def test_fused_weight_gradients_reach_every_part():
    options = dict(layer_type="decoder", fuse_qkv_params=True)
    plain, fused = layer_with(**options), layer_with(fuse_wgrad_accumulation=True, **options)
    weights = {name: each for name, each in fused.named_parameters() if each.ndim == 2}
    for weight in weights.values():
        weight.main_grad = torch.zeros_like(weight)
    for layer in plain, fused:
        layer(randn(1, 9, 2, 32), encoder_output=randn(2, 13, 2, 32)).sum().backward()
    assert len(weights) == 7
    for name, weight in weights.items():
        assert torch.equal(weight.main_grad, plain.get_parameter(name).grad)
