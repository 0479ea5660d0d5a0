"""Measures samebits on `cpu` beside its peers, on one thread and then on all."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import models

Row = dict[str, Any]

WARM_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""Makes glibc keep what is freed. Otherwise only the peers would pay for page faults."""
THREAD_COUNTS = ("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def measure(options: argparse.Namespace, threads: int) -> Iterator[Row]:
    # Left to themselves, both sides take all cores.
    counts = dict.fromkeys(THREAD_COUNTS, str(threads)) if options.threads or threads == 1 else {}
    works = [work for work in models.WORKS if options.only.lower() in work.lower()]
    settings = json.dumps({**vars(options), "threads": threads, "has_models": bool(works)})
    command = [sys.executable, str(Path(__file__).with_name("measure.py")), settings]
    environment = {**os.environ, **WARM_MEMORY, **counts}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        yield from map(json.loads, process.stdout or ())
    if process.returncode != 0:
        sys.exit(process.returncode)
    for work in [] if options.growth or options.no_model else works:
        yield from models.measure(work, options, threads, counts)


def _against(ratio: float, target: float | None, text: str = "{:.3g}") -> str:
    return f"   target {text.format(target)}" + ", MISSED" * (ratio < target) if target else ""


def describe(row: Row, on_one_thread: Row | None) -> Iterator[str]:
    seconds = row["seconds"]
    if "tenfold_seconds" in row:
        note = f"ten times the rows take {row['tenfold_seconds'] / seconds:.1f} times as long"
    elif "of_memory" in row:
        note = f"{row['of_memory']:.2f} of its peer's memory"
    elif row["threads"] == 1:
        share = row["one_core_limit"] / seconds
        note = f"{share:.0%} of the hardware's limit" + _against(share, row["target"], "{:.0%}")
    elif on_one_thread:
        note = f"{on_one_thread['seconds'] / seconds:.2f} times as fast as on one thread"
    else:
        note = ""
    yield f"{row['work']:<22}{seconds * 1e3:9.2f} ms   {note}"
    for peer in row.get("peers", ()):
        ratio = peer["seconds"] / seconds
        line = f"  {peer['peer']:<20}{peer['seconds'] * 1e3:9.2f} ms   {ratio:6.2f} times ours"
        has_target = row["threads"] == 1 or "of_memory" in row
        yield line + _against(ratio, peer["target"] if has_target else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="part of the name of the work to measure")
    parser.add_argument("--threads", type=int, action="append", help="may be given several times")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each side takes")
    parser.add_argument("--size", type=float, default=1.0, help="multiplies the number of rows")
    parser.add_argument("--growth", action="store_true", help="time ten times the rows, not peers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--no-model", action="store_true", help="leave out the whole model's rows")
    parser.add_argument("--tokens", type=int, default=512, help="in a step of the model")
    parser.add_argument("--layers", type=int, help="keep only so many of the model's")
    parser.add_argument("--json", action="store_true", help="print one object a line")
    options = parser.parse_args()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    counts = options.threads or sorted({1, cores or 1})
    if min(*counts, options.rounds) < 1 or not options.size >= 0.125:
        parser.error("--threads and --rounds must be at least 1, and --size at least 0.125")
    if options.tokens < 9:
        parser.error("--tokens must be at least 9")

    on_one_thread: dict[str, Row] = {}
    for threads in counts:
        if not options.json:
            print(f"\n{threads} thread{'s' * (threads > 1)}", flush=True)
        for row in measure(options, threads):
            lines = describe(row, on_one_thread.get(row["work"]))
            print(json.dumps(row) if options.json else "\n".join(lines), flush=True)
            if threads == 1:
                on_one_thread[row["work"]] = row


if __name__ == "__main__":
    main()
