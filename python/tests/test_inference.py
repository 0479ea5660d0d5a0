"""Generation with `InferenceParams`, and a Llama that is built from `TransformerLayer`s."""

import pytest
import torch
import transformers
from helpers import assert_same, error, randn
from samebits.torch.attention import InferenceParams, RotaryPositionEmbedding
from transformers.models.llama import modeling_llama

import samebits
import samebits.torch as te
from samebits.recipe import MXFP8BlockScaling

ANGLES = RotaryPositionEmbedding(8)(300)


def model_for(layout, dtype=torch.float32, **options):
    torch.manual_seed(0)
    options |= dict(
        attn_input_format=layout, params_dtype=dtype, self_attn_mask_type="padding_causal"
    )
    return [te.TransformerLayer(32, 48, 4, 2, **options).eval() for _ in range(2)]


def run(model, x, **given):
    for layer in model:
        x = layer(x, rotary_pos_emb=ANGLES, core_attention_bias_type="alibi", **given)
    return x


@pytest.mark.parametrize(
    ("layout", "dtype", "recipe", "window"),
    [
        ("bshd", torch.float32, None, None),
        ("left", torch.float32, None, (100, 0)),
        ("sbhd", torch.bfloat16, MXFP8BlockScaling(accumulate="hopper"), None),
        ("thd", torch.float16, MXFP8BlockScaling(fp8_dpa=True), (140, 0)),
    ],
)
@torch.no_grad()
def test_chunks_and_single_tokens_have_the_bits_of_a_whole_pass(layout, dtype, recipe, window):
    steps = [{0: 100, 1: 3}, {0: 27, 1: 130}, {1: 1, 0: 1}, {0: 1, 2: 5, 1: 1}, {0: 140, 2: 1}]
    steps += [{3: 9, 0: 1}, {0: 1, 3: 1}]
    inputs = {key: randn(key, 271, 32, dtype=dtype) for key in range(4)}
    cache = InferenceParams(3, 271, 2, 8, dtype)
    model = model_for(layout.replace("left", "bshd"), dtype, window_size=window)
    with te.autocast(recipe is not None, recipe=recipe):
        packed, ends = model_for("thd", dtype, window_size=window), torch.tensor([0, 271])
        whole = {key: run(packed, x, cu_seqlens_q=ends) for key, x in inputs.items()}
        for step in steps:
            cache.pre_step(step)
            spans = {
                key: slice(cache.sequences[key] - n, cache.sequences[key])
                for key, n in step.items()
            }
            chunks = [inputs[key][span] for key, span in spans.items()]
            expected = torch.cat([whole[key][span] for key, span in spans.items()])
            if layout == "thd":
                assert_same(run(model, torch.cat(chunks), inference_params=cache), expected)
                continue
            side = "left" if layout == "left" else "right"
            x = torch.nn.utils.rnn.pad_sequence(chunks, True, torch.nan, side)
            pads = x[..., 0].isnan()
            mask = pads[:, None, None] if layout == "left" else None
            swap = (lambda x: x.transpose(0, 1)) if layout == "sbhd" else (lambda x: x)
            y = swap(run(model, swap(x), attention_mask=mask, inference_params=cache))
            assert_same(y[~pads], expected)


def test_a_misused_cache_is_an_error():
    model, x, cache = (
        model_for("bshd"),
        randn(0, 1, 3, 32),
        InferenceParams(1, 7, 2, 8, torch.float32),
    )
    with pytest.raises(samebits.Error, match="pre_step before each pass"):
        run(model, x, inference_params=cache)
    cache.pre_step({0: 3})
    with pytest.raises(samebits.Error, match="no gradient"):
        run(model, x, inference_params=cache).sum().backward()
    with pytest.raises(samebits.Error, match="once after each"):
        run(model, x, inference_params=cache)
    with pytest.raises(samebits.Error, match="max_sequence_length is 7"):
        cache.pre_step({0: 5})
    cache.pre_step({0: 4})
    with pytest.raises(samebits.Error, match=r"given \[4\] new tokens"):
        run(model, x, inference_params=cache)
    cache.reset()
    cache.pre_step({0: 2})
    with pytest.raises(samebits.Error, match="between real tokens"):
        run(model, x, attention_mask=torch.tensor([[False, True, False]]), inference_params=cache)
    cache.reset()
    cache.pre_step({0: 3})
    with pytest.raises(samebits.Error, match=r"cu_seqlens \[2\]"):
        run(model, x, cu_seqlens_q=torch.tensor([0, 2]), inference_params=cache)
    with pytest.raises(samebits.Error, match="same layer_number"):
        run(model_for("bshd", layer_number=1), x, inference_params=cache)


def test_graphed_callables_run_in_the_recipe_that_they_were_made_with():
    (layer, other), x = model_for("bshd"), randn(0, 1, 3, 32)
    given = dict(attention_mask=torch.zeros(1, 3).bool())
    assert te.make_graphed_callables((other,), ((x,),)) == (other,)
    with te.autocast(recipe=MXFP8BlockScaling()):
        expected = layer(x, **given)
    graphed = te.make_graphed_callables(layer, (x,), enabled=True, recipe=MXFP8BlockScaling())
    assert_same(graphed(x, **given), expected)


class LlamaLayer(samebits.pytorch.TransformerLayer):
    cache = None

    def __init__(self, config, index):
        super().__init__(
            config.hidden_size,
            config.intermediate_size,
            config.num_attention_heads,
            num_gqa_groups=config.num_key_value_heads,
            layernorm_epsilon=config.rms_norm_eps,
            hidden_dropout=0,
            attention_dropout=0,
            bias=False,
            normalization="RMSNorm",
            activation="swiglu",
            attn_input_format="bshd",
            layer_number=index + 1,
        )

    def forward(self, hidden_states, *arguments, attention_mask, **keywords):
        given = dict(rotary_pos_emb=ANGLES, inference_params=self.cache)
        return super().forward(hidden_states, attention_mask=attention_mask, **given)

    def take_weights_of(self, theirs):
        attention, mlp = theirs.self_attn, theirs.mlp
        self.load_state_dict(
            {
                "self_attention.layernorm_qkv.layer_norm_weight": theirs.input_layernorm.weight,
                "self_attention.layernorm_qkv.query_weight": attention.q_proj.weight,
                "self_attention.layernorm_qkv.key_weight": attention.k_proj.weight,
                "self_attention.layernorm_qkv.value_weight": attention.v_proj.weight,
                "self_attention.proj.weight": attention.o_proj.weight,
                "layernorm_mlp.layer_norm_weight": theirs.post_attention_layernorm.weight,
                "layernorm_mlp.fc1_weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
                "layernorm_mlp.fc2_weight": mlp.down_proj.weight,
            }
        )


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_a_llama_with_our_layers_generates_what_it_did(implementation, monkeypatch):
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, initializer_range=0.3, eos_token_id=None, **sizes
    )
    config._attn_implementation = implementation
    theirs = transformers.LlamaForCausalLM(config).eval()
    monkeypatch.setattr(modeling_llama, "LlamaDecoderLayer", LlamaLayer)
    ours = transformers.LlamaForCausalLM(config).eval()
    ours.load_state_dict(theirs.state_dict(), strict=False)
    for layer, source in zip(ours.model.layers, theirs.model.layers, strict=True):
        layer.take_weights_of(source)

    tokens = torch.randint(50, (2, 7))
    batch = dict(
        input_ids=tokens, attention_mask=(torch.arange(7) >= torch.tensor([[0], [3]])).long()
    )
    real = batch["attention_mask"].bool()
    assert error(ours(**batch, use_cache=False).logits[real], theirs(**batch).logits[real]) < 1e-5
    settings = dict(max_new_tokens=6, do_sample=False, pad_token_id=0)
    expected = theirs.generate(**batch, **settings)
    assert torch.equal(ours.generate(**batch, use_cache=False, **settings), expected)

    monkeypatch.setattr(LlamaLayer, "cache", InferenceParams(1, 20, 2, 8, torch.float32))
    new = tokens[:1]
    for token in expected[0, 7:]:
        LlamaLayer.cache.pre_step({0: new.shape[1]})
        x = ours.model.embed_tokens(new)
        for layer in ours.model.layers:
            x = layer(x, attention_mask=None)
        new = ours.lm_head(ours.model.norm(x[:, -1:])).argmax(-1)
        assert new == token
