"""Converts a real language model, measures it under each recipe, and fine-tunes it in FP8.

pip install ".[torch]" transformers
python demos/language_model.py book.txt
"""

import argparse
import hashlib
import math
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import samebits
import samebits.torch as te
from samebits import recipe

RECIPES = {
    "none": None,
    "delayed": recipe.DelayedScaling(),
    "current": recipe.Float8CurrentScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "block": recipe.Float8BlockScaling(),
    "current, as on an H100": recipe.Float8CurrentScaling(accumulate="hopper"),
}
COMPARED_TOKENS = 8


def loss_of(
    model: torch.nn.Module, tokens: torch.Tensor, fp8: recipe.Recipe | None
) -> torch.Tensor:
    with te.autocast(enabled=fp8 is not None, recipe=fp8):
        logits = model(tokens[None, :-1]).logits
    return te.parallel_cross_entropy(logits, tokens[None, 1:], reduce_loss=True)


def print_perplexities(model: torch.nn.Module, tokens: torch.Tensor) -> None:
    print(f"perplexity on {len(tokens)} tokens")
    for name, fp8 in RECIPES.items():
        with torch.no_grad():
            print(f"  {name:24} {math.exp(loss_of(model, tokens, fp8)):.3f}", flush=True)


def fine_tune(model: torch.nn.Module, tokens: torch.Tensor, steps: int) -> None:
    optimizer = te.AdamW(model.parameters(), lr=1e-4)
    for step in range(steps):
        loss = loss_of(model, tokens, RECIPES["mxfp8"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)


@torch.no_grad()
def digest_of_logits(model: torch.nn.Module, tokens: torch.Tensor, backend: str) -> str:
    samebits.set_backend(backend)
    with te.autocast(recipe=RECIPES["mxfp8"]):
        digest = hashlib.sha256(model(tokens[None]).logits.numpy().tobytes()).hexdigest()
    print(f"logits of {len(tokens)} tokens on {backend:10} {digest[:16]}", flush=True)
    return digest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=512, help="how much of the text to use")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--compare", nargs="*", default=["cpu", "wgpu"], metavar="BACKEND")
    options = parser.parse_args()
    try:
        text = options.text.read_text(encoding="utf-8-sig", errors="replace")
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        tokens = torch.tensor(tokenizer(text, truncation=True, max_length=options.tokens).input_ids)
        if len(tokens) < 2:
            parser.error("the text has fewer than two tokens")
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        te.convert(model, skip="lm_head")
        print_perplexities(model, tokens)
        fine_tune(model, tokens, options.steps)
        digests = {
            digest_of_logits(model, tokens[:COMPARED_TOKENS], name) for name in options.compare
        }
    except (OSError, samebits.Error) as error:
        parser.error(str(error))
    return int(len(digests) > 1)


if __name__ == "__main__":
    sys.exit(main())
