"""Trains small models under `exact()`, and prints a digest of each run.

python python/tests/exact_runs.py BACKEND MODEL[:PRECISION]...
"""

import contextlib
import hashlib
import json
import sys

import torch
import transformers as hf

import samebits.torch as te
from samebits.recipe import MXFP8BlockScaling

SECOND_CPU = dict(ATEN_CPU_CAPABILITY="default", ONEDNN_MAX_CPU_ISA="SSE41", MKL_CBWR="COMPATIBLE")
"""These make PyTorch compute as on another machine."""
_SIZES = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
_TEXT = dict(_SIZES, vocab_size=96, num_key_value_heads=1, pad_token_id=0)
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_TEXT)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**_TEXT, num_local_experts=4)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=96,
            d_model=32,
            d_kv=16,
            d_ff=64,
            num_layers=2,
            num_heads=2,
            decoder_start_token_id=0,
        )
    ),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**_SIZES, image_size=16, patch_size=4, num_labels=5)
    ),
    "mamba": lambda: hf.MambaForCausalLM(
        hf.MambaConfig(vocab_size=96, hidden_size=32, num_hidden_layers=1, state_size=4)
    ),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=5
        )
    ),
}


def batch_for(model):
    if model.main_input_name == "pixel_values":
        return dict(pixel_values=torch.randn(3, 3, 16, 16), labels=torch.randint(5, (3,)))
    tokens, is_real = (
        torch.randint(3, 96, (3, 10)),
        torch.arange(10) < torch.tensor([[10], [7], [9]]),
    )
    return dict(
        input_ids=tokens, attention_mask=is_real.long(), labels=tokens.masked_fill(~is_real, -100)
    )


def digest(*tensors):
    found = hashlib.sha256()
    for each in tensors:
        found.update(
            each.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        )
    return found.hexdigest()[:16]


def train(run, steps=2, place="cpu"):
    name, _, precision = run.partition(":")
    torch.manual_seed(0)
    model = MODELS[name]().train().to(dict(bf16=torch.bfloat16).get(precision, torch.float32))
    if precision == "mxfp8":
        te.convert(model, recipe=MXFP8BlockScaling())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    device = te.place(model, place).device
    scaler, losses = torch.amp.GradScaler(device.type, 1024, enabled=precision == "f16"), []
    for _ in range(steps):
        with torch.autocast(device.type, torch.float16, enabled=precision == "f16"):
            batch = {name: each.to(device) for name, each in batch_for(model).items()}
            losses.append(model(**batch).loss)
        scaler.scale(losses[-1]).backward()
        scaler.unscale_(optimizer)
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).isfinite()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    if model.can_generate():
        losses.append(
            model.eval().generate(
                torch.tensor([[5, 6, 7]], device=device),
                max_new_tokens=3,
                do_sample=True,
                top_p=0.9,
            )
        )
    return digest(*losses, *model.parameters(), *model.buffers())


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    with contextlib.nullcontext() if sys.argv[1] == "pytorch" else te.exact(sys.argv[1]):
        print(json.dumps({run: train(run) for run in sys.argv[2:]}))
