"""Times a language model under `exact()` on `cpu`, beside plain PyTorch in f32.

Each side has a process of its own, so that its memory can be told. They take turns.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

SIDES = "PyTorch", "exact, f32", "exact, MXFP8"
NEW_TOKENS = 16
_jobs: dict[str, Callable[[], float]] = {}
_scopes = contextlib.ExitStack()


def prepare(side: str, options: argparse.Namespace, threads: int) -> None:
    os.environ["RAYON_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(threads)
    import torch
    import transformers

    import samebits.torch as te
    from samebits.recipe import MXFP8BlockScaling

    transformers.logging.disable_progress_bar()
    if side != "PyTorch":
        _scopes.enter_context(te.exact("cpu"))
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32
    )
    model.model.layers = model.model.layers[: options.layers]
    if side.endswith("MXFP8"):
        te.convert(model, skip="lm_head", recipe=MXFP8BlockScaling())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = (torch.arange(options.tokens) * 37 % 4000)[None]

    def step() -> float:
        loss = model.train()(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    def decode() -> float:
        lengths = dict(min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
        return len(model.eval().generate(tokens[:, 1:9], do_sample=False, **lengths)[0])

    _jobs.update(step=step, decode=decode)


def turn(work: str) -> tuple[float, float, int]:
    """Its seconds and its result, and the most bytes that the process has held."""
    start = time.perf_counter()
    result = _jobs[work]()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return time.perf_counter() - start, result, peak


def measure(options: argparse.Namespace, threads: int) -> list[dict[str, Any]]:
    context, rows = multiprocessing.get_context("spawn"), []
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in SIDES]
        for pool, side in zip(pools, SIDES, strict=True):
            pool.submit(prepare, side, options, threads).result()
        for work in "step", "decode":
            turns = [
                [pool.submit(turn, work).result() for pool in pools]
                for _ in range(options.rounds + 1)
            ]
            (_, theirs, _), (_, ours, _), _ = turns[0]
            if abs(ours / theirs - 1) > 1e-4:
                sys.exit(f"error: PyTorch gives {theirs}, and exact() gives {ours}")
            for side, own in zip(SIDES, zip(*turns[1:], strict=True), strict=True):
                rows.append(
                    dict(
                        threads=threads, work=work, side=side, seconds=min(own)[0], bytes=own[-1][2]
                    )
                )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=512, help="in a training step")
    parser.add_argument("--layers", type=int, help="keep only so many")
    parser.add_argument("--threads", type=int, action="append", help="may be given several times")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--json", action="store_true", help="print one object a line")
    options = parser.parse_args()
    counts = options.threads or sorted({1, os.cpu_count() or 1})
    if min(*counts, options.rounds) < 1 or options.tokens < 9:
        parser.error("--threads and --rounds must be at least 1, and --tokens at least 9")
    for threads in counts:
        rows = measure(options, threads)
        for row in rows:
            plain = next(each for each in rows if each["work"] == row["work"])
            ratios = [f"{row[it] / plain[it]:.2f}" for it in ("seconds", "bytes")]
            line = (
                f"{threads} thread(s)  {row['work']:<7}{row['side']:<14}{row['seconds']:7.2f} s   "
            )
            line += f"{ratios[0]} of PyTorch's time, {ratios[1]} of its memory"
            print(json.dumps(row) if options.json else line, flush=True)


if __name__ == "__main__":
    main()
