"""Fine-tunes a real language model in MXFP8, samples from it, and prints a digest of the run.

The digest is the same on every machine and backend. To see a second machine on this one, put
ATEN_CPU_CAPABILITY=default before the command: with --plain the digest then changes.

pip install ".[torch]" transformers
python demos/same_bits.py
"""

import argparse
import contextlib
import hashlib
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import samebits.torch as te
from samebits.recipe import MXFP8BlockScaling

TEXT = "The lighthouse keeper counted the ships each night, and each night the count was the same."


def fine_tune(name: str, steps: int) -> str:
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    te.convert(model, skip="lm_head", recipe=MXFP8BlockScaling())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    for step in range(steps):
        loss = model.train()(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.6f}", flush=True)
    sample = model.eval().generate(tokens[:, :3], max_new_tokens=12, do_sample=True)
    print(repr(tokenizer.decode(sample[0])))
    digest = hashlib.sha256(sample.numpy())
    for weight in model.parameters():
        digest.update(weight.detach().numpy())
    return digest.hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", help="cpu, wgpu or cuda")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--plain", action="store_true", help="run without exact()")
    options = parser.parse_args()
    with contextlib.nullcontext() if options.plain else te.exact(options.backend):
        print("digest", fine_tune(options.model, options.steps))


if __name__ == "__main__":
    main()
