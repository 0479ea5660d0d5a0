"""Times races in this process. `peers.py` starts it, since threads are fixed as libraries load."""

import json
import sys
import time
from typing import Any

import torch
from models import SECONDS_TO_SETTLE, WORKS
from races import RACES, Job, Peer, Race

import samebits

SECONDS_A_TURN = 0.03


def _check(name: str, race: Race, peer: Peer) -> None:
    """A ratio means nothing unless both sides do the same job."""
    theirs = peer.job()
    if peer.tolerance is not None:
        theirs = race.as_numbers(theirs)
        ours = race.as_numbers(race.ours())[: len(theirs)]
        distance = float((ours - theirs).double().norm() / theirs.double().norm())
        if not distance <= peer.tolerance:
            sys.exit(f"error: {name}: {peer.name} gives another result, {distance:.1e} from ours")


def _turn(job: Job) -> float:
    """The best time of a few calls in a row, so that each side finds its own data in the cache."""
    times: list[float] = []
    time.sleep(SECONDS_TO_SETTLE if torch.get_num_threads() > 1 else 0)
    while sum(times) < SECONDS_A_TURN:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def _best_times(jobs: list[Job], rounds: int) -> list[float]:
    turns = [[_turn(job) for job in jobs] for _ in range(rounds + 1)]
    return [min(times[1:]) for times in zip(*turns, strict=True)]


def beside_peers(name: str, size: float, rounds: int) -> dict[str, Any]:
    race = RACES[name](size)
    for peer in race.peers:
        _check(name, race, peer)
    ours, limit, *times = _best_times([race.ours, race.limit, *(p.job for p in race.peers)], rounds)
    peers = [
        {"peer": peer.name, "seconds": seconds / peer.share, "target": peer.target}
        for peer, seconds in zip(race.peers, times, strict=True)
    ]
    limits = {"one_core_limit": limit, "target": race.target}
    return {"work": name, "seconds": ours, **limits, "peers": peers}


def growth(name: str, size: float, rounds: int) -> dict[str, Any]:
    jobs = [RACES[name](each).ours for each in (size, 10 * size)]
    seconds, tenfold = _best_times(jobs, rounds)
    return {"work": name, "seconds": seconds, "tenfold_seconds": tenfold}


def main() -> None:
    settings = json.loads(sys.argv[1])
    samebits.set_backend("cpu")
    names = [name for name in RACES if settings["only"].lower() in name.lower()]
    if not (names or settings["has_models"]):
        sys.exit(f"error: --only matches none of: {'; '.join([*RACES, *WORKS])}")
    for name in names:
        torch.manual_seed(0)
        measure = growth if settings["growth"] else beside_peers
        row = measure(name, settings["size"], settings["rounds"])
        print(json.dumps({"threads": settings["threads"], **row}), flush=True)


if __name__ == "__main__":
    main()
