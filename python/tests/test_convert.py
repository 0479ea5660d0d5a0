import copy
import functools
import pickle

import accelerate
import pytest
import torch
import transformers
from helpers import assert_same, error, gradients, randn
from torch import nn
from torch.nn.utils import prune

import samebits
import samebits.torch as te
from samebits.recipe import DelayedScaling, MXFP8BlockScaling

CONFIGS = {
    "gpt2": transformers.GPT2Config(
        vocab_size=50, n_embd=24, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    ),
    "llama": transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=24,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    ),
}


def converted_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, te.Linear)]


@pytest.mark.parametrize(("kind", "layers"), [("gpt2", 9), ("llama", 15)])
def test_a_hugging_face_model_keeps_its_function_ties_and_files(kind, layers, tmp_path):
    torch.manual_seed(0)
    plain, tokens = (
        transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]).eval(),
        torch.arange(14).view(2, 7),
    )
    model = copy.deepcopy(plain)
    parameters = list(model.parameters())
    assert te.convert(model) is model and len(converted_names(model)) == layers
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert [key for key in model.state_dict() if "_extra_state" not in key] == list(
        plain.state_dict()
    )

    with te.autocast(enabled=False):
        found, expected = (each(tokens, labels=tokens) for each in (model, plain))
    (found.loss + expected.loss).backward()
    assert error(found.logits, expected.logits) < 1e-5
    assert max(map(error, gradients(model), gradients(plain))) < 1e-4
    with te.autocast():
        assert 1e-3 < error(model(tokens).logits, expected.logits) < 0.2
    model.save_pretrained(tmp_path)
    assert_same(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), plain.state_dict()
    )


def test_skip_takes_parts_of_paths_patterns_or_a_function():
    def kept(skip):
        model = nn.ModuleDict(
            {"layers": nn.ModuleList(nn.Linear(2, 2) for _ in range(11)), "head": nn.Linear(2, 2)}
        )
        return [
            name
            for name, module in te.convert(model, skip=skip).named_modules()
            if type(module) is nn.Linear
        ]

    assert kept("head") == ["head"] and kept(["layers.1"]) == ["layers.1"]
    assert (
        kept({"layers.1*"})
        == kept(lambda name, _: name.startswith("layers.1"))
        == ["layers.1", "layers.10"]
    )
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(samebits.Error, match="skip matches no linear layer: lm_haed"):
        te.convert(model, skip="lm_haed")
    assert type(model[0]) is nn.Linear


def test_a_layer_stays_what_it_was_with_all_that_it_holds():
    class Marked(nn.Linear):
        def describe(self):
            return self.note

    layer, calls, x = Marked(4, 4), [], randn(0, 3, 4)
    layer.note, layer.gain, layer.part = "mine", nn.Parameter(torch.ones(4)), nn.LayerNorm(4)
    layer.register_buffer("mask", torch.ones(4))
    layer.register_state_dict_pre_hook(lambda *_: calls.append(1))
    state = layer.state_dict()
    assert te.convert(nn.Sequential(layer), recipe=MXFP8BlockScaling())[0] is layer
    assert isinstance(layer, Marked) and layer.describe() == "mine"
    assert_same(layer.state_dict(), state)
    assert calls == [1, 1] and 1e-3 < error(layer(x), x @ layer.weight.T + layer.bias) < 0.2

    layer = te.convert(nn.Linear(4, 4), recipe=DelayedScaling())
    layer(x).sum().backward()
    for each in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same([each(x * 9), each.state_dict()], [layer(x * 9), layer.state_dict()])
    layer.reset_parameters()
    assert layer.bias.any() and layer.fp8_meta["scaling_fwd"].scale.tolist() == [1, 1, 1]


def test_a_converted_model_has_a_recipe_or_a_scope_or_is_not_trained():
    plain, x, recipe = nn.Linear(32, 32), randn(0, 3, 32), MXFP8BlockScaling()
    own, scoped = te.convert(copy.deepcopy(plain), recipe=recipe), te.convert(copy.deepcopy(plain))
    with pytest.raises(samebits.Error, match="give convert a recipe"):
        scoped(x).sum().backward()
    expected = te.autocast(recipe=recipe)(scoped.forward)(x)
    assert_same([own(x), te.autocast()(own.forward)(x)], [expected, expected])
    for scope in (te.autocast(enabled=False), te.autocast(recipe=DelayedScaling())):
        assert_same(scope(own.forward)(x), scope(scoped.forward)(x))
    # Leaving the scope is now a choice.
    scoped(x).sum().backward()
    assert error(scoped.weight.grad, x.sum(0).expand(32, 32)) < 1e-6


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.parametrizations.weight_norm,
        accelerate.cpu_offload,
    ],
)
def test_pruned_parametrized_and_offloaded_layers_are_converted(change):
    layer, x, recipe = nn.Linear(32, 32), randn(0, 3, 32), MXFP8BlockScaling()
    before, after = copy.deepcopy(layer), te.convert(copy.deepcopy(layer), recipe=recipe)
    arguments = ["cpu"] * (change is accelerate.cpu_offload)
    change(before, *arguments), change(after, *arguments)
    plain = before(x)
    assert_same(te.convert(before, recipe=recipe)(x), after(x))
    assert 1e-3 < error(before(x), plain) < 0.2


def test_a_tied_weight_that_is_loaded_under_its_other_name_meets_no_old_scale():
    model = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 32, bias=False))
    model[1].weight, x = model[0].weight, randn(0, 3, 32)
    te.convert(model, recipe=DelayedScaling())[1](x).sum().backward()
    model.load_state_dict({"0.weight": model[0].weight * 10}, strict=False)
    assert error(model[1](x), x @ model[0].weight.T) < 0.1


def test_from_pretrained_keeps_the_state_of_a_model_that_has_our_modules(tmp_path):
    class Model(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.layer = te.Linear(4, 4)
            self.post_init()

    model = Model(transformers.PreTrainedConfig())
    te.autocast(recipe=DelayedScaling())(model.layer.forward)(randn(0, 3, 4))
    model.save_pretrained(tmp_path)
    assert_same(Model.from_pretrained(tmp_path).state_dict(), model.state_dict())
    assert model.layer.fp8_meta["scaling_fwd"].scale[0] != 1


def test_embeddings_can_be_resized_afterwards():
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS["llama"]))
    te.convert(model, recipe=MXFP8BlockScaling()).resize_token_embeddings(60, mean_resizing=False)
    assert model(torch.arange(53, 60)[None]).logits.shape == (1, 7, 60)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_shared_layers_hooks_subclasses_and_a_lone_layer():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared, calls = nn.Linear(2, 2), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(samebits.Warning, match="stay: 1$"):
        model = te.convert(nn.Sequential(shared, Doubling(2, 2), shared))
    model(torch.ones(2))
    with pytest.raises(samebits.Error, match="no layer can be converted"):
        te.convert(Doubling(2, 2))
    assert (
        model[0] is model[2]
        and converted_names(te.convert(model, skip="1")) == ["0"]
        and calls == [1, 1]
    )
    assert te.convert(shared).weight is shared.weight


def test_pytorchs_fused_encoder_does_not_bypass_fp8():
    with pytest.warns(samebits.Warning, match="self_attn.out_proj"):
        layer, x = (
            te.convert(
                nn.TransformerEncoder(
                    nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1
                ).eval()
            ),
            randn(0, 2, 3, 8),
        )
    run = functools.partial(layer, x, src_key_padding_mask=torch.eye(3).bool()[[2, 2]])
    with torch.no_grad():
        assert error(te.autocast(recipe=MXFP8BlockScaling())(run)(), run()) > 1e-3
