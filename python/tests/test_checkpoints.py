"""The `samebits` command against transformers and compressed-tensors."""

import json
import os
import re
import shutil
from unittest import mock

import httpx2
import huggingface_hub
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
)
from compressed_tensors.quantization.utils import calculate_qparams
from helpers import assert_same
from hub import download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from loading import samebits
from safetensors.torch import load_file, save_file

TOKENS = torch.arange(1, 9)[None]
SMALL = dict(
    vocab_size=96,
    hidden_size=192,
    intermediate_size=320,
    num_hidden_layers=1,
    num_attention_heads=2,
)


def loaded(folder, dtype, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values())
    # compressed-tensors unpacks weights in the first pass.
    with torch.no_grad():
        assert model(TOKENS).logits.isfinite().all()
    return model.state_dict()


@pytest.fixture(scope="module")
def first_layers(real_model, tmp_path_factory):
    """The real model, with two of its 30 layers."""
    folder = tmp_path_factory.mktemp("first-layers")
    skipped = shutil.ignore_patterns("model.safetensors")
    shutil.copytree(real_model, folder, ignore=skipped, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    weights = load_file(f"{real_model}/model.safetensors")
    kept = {
        name: each for name, each in weights.items() if not re.search(r"\.([2-9]|\d\d)\.", name)
    }
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [
        *((scheme, "compressed-tensors") for scheme in ("tensor", "row", "block128", "mxfp8")),
        ("tensor", "fp8"),
        ("mxfp8", "fp8"),
    ],
)
def test_transformers_loads_a_real_model_to_our_very_weights(
    real_model, first_layers, scheme, layout, tmp_path
):
    is_whole = os.environ.get("SAMEBITS_FULL") == "1" or (scheme, layout) == ("mxfp8", "fp8")
    model, matrices = (real_model, 210) if is_whole else (first_layers, 14)
    name, dtype = ("bf16", torch.bfloat16) if scheme == "mxfp8" else ("f32", torch.float32)
    samebits("quantize", model, "-o", tmp_path / "fp8", "--scheme", scheme, "--layout", layout)
    samebits("dequantize", tmp_path / "fp8", "-o", tmp_path / "back", "--dtype", name)
    theirs, ours = loaded(tmp_path / "fp8", dtype), load_file(tmp_path / "back/model.safetensors")
    original = load_file(f"{model}/model.safetensors")
    assert all(torch.equal(theirs[name], weight.to(dtype)) for name, weight in ours.items())
    errors = [
        ((ours[name].float() - each).norm() / each.float().norm()).item()
        for name, each in original.items()
    ]
    assert sum(error > 0 for error in errors) == matrices and max(errors) < 0.04
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "fp8")("Hello").input_ids
    # Each case would otherwise leave 700 MB behind.
    for file in tmp_path.glob("*/*.safetensors"):
        file.unlink()


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (
            transformers.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=2),
            transformers.AutoModelForCausalLM,
        ),
        (
            transformers.PhimoeConfig(**SMALL, num_key_value_heads=2, num_local_experts=2),
            transformers.AutoModelForCausalLM,
        ),
        (transformers.BioGptConfig(**SMALL), transformers.AutoModelForCausalLM),
        (transformers.BertConfig(**SMALL), transformers.AutoModelForMaskedLM),
        (transformers.ElectraConfig(**SMALL), transformers.AutoModelForMaskedLM),
    ],
)
def test_shards_experts_and_tied_heads_load(config, kind, tmp_path):
    kind.from_config(config).save_pretrained(tmp_path / "model", max_shard_size="500KB")
    assert (tmp_path / "model/model.safetensors.index.json").exists()
    samebits("quantize", tmp_path / "model", "-o", tmp_path / "fp8", "--scheme", "row")
    samebits("dequantize", tmp_path / "fp8", "-o", tmp_path / "back")
    theirs, ours = (loaded(tmp_path / name, torch.float32, kind) for name in ("fp8", "back"))
    assert_same({name: theirs[name] for name in ours}, ours)


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_a_masked_language_model_loads_for_other_tasks(model_type, tmp_path):
    config = transformers.AutoConfig.for_model(model_type, **SMALL)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "model")
    samebits("quantize", tmp_path / "model", "-o", tmp_path / "fp8", "--scheme", "row")
    samebits("dequantize", tmp_path / "fp8", "-o", tmp_path / "back")
    for kind in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        theirs, ours = (kind.from_pretrained(tmp_path / name) for name in ("fp8", "back"))
        with torch.no_grad():
            assert theirs(TOKENS)[0].isfinite().all()
            assert torch.equal(theirs.base_model(TOKENS)[0], ours.base_model(TOKENS)[0])


@pytest.mark.parametrize("left", ["vision_tower", "down_proj"])
def test_what_is_left_is_found_although_transformers_renames_it(left, tmp_path):
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SMALL, image_size=28, patch_size=14),
        text_config=transformers.LlamaConfig(**SMALL),
        image_token_index=90,
    )
    kind = transformers.LlavaForConditionalGeneration
    kind(config).save_pretrained(tmp_path / "model")
    flags = "--scheme", "row", "--exclude", left
    samebits("quantize", tmp_path / "model", "-o", tmp_path / "fp8", *flags)
    samebits("dequantize", tmp_path / "fp8", "-o", tmp_path / "back")
    theirs, ours = (loaded(tmp_path / name, torch.float32, kind) for name in ("fp8", "back"))
    assert_same({name: theirs[name] for name in ours}, ours)


@pytest.mark.parametrize(
    "weights",
    [
        dict(strategy="tensor"),
        dict(strategy="channel"),
        dict(strategy="block", block_structure=[128, 128]),
        dict(strategy="group", group_size=32, scale_dtype=torch.uint8, zp_dtype=torch.uint8),
    ],
    ids=lambda weights: weights["strategy"],
)
def test_what_compressed_tensors_writes_is_read_exactly(weights, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(**SMALL), dtype=torch.bfloat16
    )
    arguments = QuantizationArgs(num_bits=8, type="float", **weights)
    apply_quantization_config(
        model,
        QuantizationConfig(
            config_groups={"all": QuantizationScheme(targets=["Linear"], weights=arguments)},
            ignore=["lm_head"],
        ),
    )
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        # Any scales will do, so long as neighbours differ.
        amax = layer.weight.abs().max() * (1 + 7 * torch.rand_like(layer.weight_scale))
        layer.weight_scale.data = calculate_qparams(-amax, amax, arguments)[0].to(torch.bfloat16)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "theirs")
    compressor.update_config(tmp_path / "theirs")
    assert (
        sum(
            each.dtype == torch.float8_e4m3fn
            for each in load_file(tmp_path / "theirs/model.safetensors").values()
        )
        == 7
    )

    samebits("dequantize", tmp_path / "theirs", "-o", tmp_path / "back")
    theirs, ours = (loaded(tmp_path / name, torch.bfloat16) for name in ("theirs", "back"))
    assert_same({name: theirs[name] for name in ours}, ours)


def answer(status):
    request = httpx2.Request("GET", "https://hub.invalid")
    return HfHubHTTPError("", response=httpx2.Response(status, request=request))


@pytest.mark.parametrize(
    ("cause", "is_skipped"),
    [
        (httpx2.ConnectError("no route"), True),
        (answer(404), True),
        (answer(400), False),
        (httpx2.ConnectError("CERTIFICATE_VERIFY_FAILED"), False),
        (OSError("No space left on device"), False),
        (None, False),
    ],
)
def test_only_a_hub_that_is_out_of_reach_skips_a_test(cause, is_skipped):
    error = LocalEntryNotFoundError("")
    error.__cause__ = cause
    with (
        mock.patch.object(huggingface_hub, "snapshot_download", side_effect=error),
        pytest.raises((pytest.skip.Exception, LocalEntryNotFoundError)) as raised,
    ):
        download("any/model")
    assert (raised.value is not error) == is_skipped
