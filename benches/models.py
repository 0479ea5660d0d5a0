"""Times a language model under `exact()` on `cpu`, beside plain PyTorch in f32.

Each side has a process of its own, so that its memory can be told. They take turns.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

PLAIN = "PyTorch, f32"
NEW_TOKENS = 16
SECONDS_TO_SETTLE = 0.05
"""A pool's threads spin for a while after their work, on the cores that the next side needs."""


class Side(NamedTuple):
    name: str
    targets: tuple[float, float]
    """The least that PyTorch's time over ours should be, on one thread and on all."""


WORKS = {
    "Model step": [Side("f32", (1, 1)), Side("MXFP8", (1, 1))],
    "LoRA step": [Side("MXFP8", (1, 1))],
    "Decoding": [
        Side("f32", (0.85, 0.85)),
        Side("MXFP8", (1.5, 1.2)),
        Side("all MXFP8", (1.5, 1.2)),
    ],
}
"""`MXFP8` leaves the head in f32, as the manual advises for training."""

_jobs: list[Callable[[], float]] = []
_scopes = contextlib.ExitStack()


def prepare(work: str, side: str, options: argparse.Namespace, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    if side != PLAIN:
        import samebits.torch as te

        _scopes.enter_context(te.exact("cpu"))
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32
    )
    model.model.layers = model.model.layers[: options.layers]
    if side.endswith("MXFP8"):
        from samebits.recipe import MXFP8BlockScaling

        te.convert(model, skip="lm_head" if side == "MXFP8" else None, recipe=MXFP8BlockScaling())
    if work == "LoRA step":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5)
    tokens = (torch.arange(options.tokens) * 37 % 4000)[None]

    def step() -> float:
        loss = model.train()(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    def decode() -> float:
        lengths = dict(min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
        return len(model.eval().generate(tokens[:, 1:9], do_sample=False, **lengths)[0])

    _jobs.append(decode if work == "Decoding" else step)


def turn() -> tuple[float, float, int]:
    """Its seconds and its result, and the most memory that the process has held."""
    time.sleep(SECONDS_TO_SETTLE)
    start = time.perf_counter()
    result = _jobs[0]()
    return time.perf_counter() - start, result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(
    work: str, options: argparse.Namespace, threads: int, variables: dict[str, str]
) -> Iterator[dict[str, Any]]:
    context, names = multiprocessing.get_context("spawn"), [PLAIN, *[it.name for it in WORKS[work]]]
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in names]
        sides = zip(pools, names, strict=True)
        for ready in [pool.submit(prepare, work, name, options, variables) for pool, name in sides]:
            ready.result()
        first, *rounds = [
            [pool.submit(turn).result() for pool in pools] for _ in range(options.rounds + 1)
        ]
    theirs, *ours = zip(*rounds, strict=True)
    for side, (_, result, _), own in zip(WORKS[work], first[1:], ours, strict=True):
        if abs(result / first[0][1] - 1) > (1e-4 if side.name == "f32" else 0.1):
            sys.exit(f"error: {work}: PyTorch gives {first[0][1]}, and {side.name} gives {result}")
        peer = {"peer": PLAIN, "seconds": min(theirs)[0], "target": side.targets[threads > 1]}
        yield {
            "threads": threads,
            "work": f"{work}, {side.name}",
            "seconds": min(own)[0],
            "of_memory": own[-1][2] / theirs[-1][2],
            "peers": [peer],
        }
