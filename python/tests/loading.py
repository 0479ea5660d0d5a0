"""Runs the command, and compares what transformers loads with what `dequantize` writes."""

import json
import os
import subprocess
from unittest import mock

import torch
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer


def run(*arguments):
    command = [os.environ["SAMEBITS_COMMAND"], *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def samebits(*arguments):
    ran = run(*arguments)
    assert (ran.returncode, ran.stderr) == (0, "")
    return ran.stdout


def times_scales(codes, scales, block):
    if scales.ndim >= 2 and block:
        for dim, side in zip((-2, -1), block, strict=True):
            scales = scales.float().repeat_interleave(side, dim).narrow(dim, 0, codes.shape[dim])
    return codes.float() * scales.float().reshape(scales.shape + (1,) * (codes.ndim - scales.ndim))


def load(folder, dtype):
    """The values that the model computes with, and the names that the checkpoint did not fill."""
    config = json.loads((folder / "config.json").read_text())
    kind = getattr(transformers, config["architectures"][0])
    model, report = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
        # As the first forward pass does.
        compressor.decompress_model(model)
    values, block = (
        model.state_dict(),
        config.get("quantization_config", {}).get("weight_block_size"),
    )
    for name in [name for name in values if f"{name}_scale_inv" in values]:
        assert values[name].dtype == torch.float8_e4m3fn, f"{name} is taken for codes"
        values[name] = times_scales(values[name], values[f"{name}_scale_inv"], block).to(dtype)
    return values, report["missing_keys"]


def load_as_on_a_gpu(folder, dtype):
    """transformers keeps the fp8 layout's codes unless it finds no GPU, so it may not look."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return load(folder, dtype)


def assert_loads_right(folder):
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    is_mx = "mxfp8" in quantization["quant_method"] + quantization.get("format", "")
    name, dtype = ("bf16", torch.bfloat16) if is_mx else ("f32", torch.float32)
    back = folder.with_name("back")
    samebits("dequantize", folder, "-o", back, "--dtype", name, "--force")
    ours, unfilled = load(back, dtype)
    is_kept = "fp8" in quantization["quant_method"] and not quantization.get("dequantize")
    for loader in (load, load_as_on_a_gpu) if is_kept else (load,):
        theirs, _ = loader(folder, dtype)
        # Some modules are loaded in f32 by one and not by the other.
        theirs = {name: value.to(dtype) for name, value in theirs.items()}
        wrong = [
            name
            for name, value in ours.items()
            if name not in unfilled and not (name in theirs and theirs[name].equal(value.to(dtype)))
        ]
        assert not wrong, f"{loader.__name__}: {len(wrong)} are wrong, such as {wrong[:2]}"
