"""Each rank says where it waits, so that others can tell a slow rank from one that cannot come."""

import atexit
import contextlib
import contextvars
import json
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from . import _private

PERIOD = 0.5
"""Seconds between a rank's looks at itself."""
_PROBE_TAG = 0x5A3EB175


@dataclass
class Pulse:
    """A rank waits for those members of a group whose place in it is behind its own."""

    places: dict[str, float] = field(default_factory=dict)
    """By group, how many calls it has begun, or infinity if it is surely in the last of them."""
    waits: dict[str, list[int]] = field(default_factory=dict)
    """The groups in which it may be waiting, with their members."""
    beat: float | None = None
    """Keeps changing, in a pulse that is true only while it is fresh."""
    has_exited: bool = False


_meetings: dict[str, list[int]] = {}
_probes: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_starting = threading.Lock()
_exiting = threading.Event()
_thread: threading.Thread | None = None


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def backends(group: Any) -> dict[str, str]:
    """The group's backend for each type of device."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device: backend for device, _, backend in pairs}


def watch() -> None:
    """Publishes this rank's pulse from now on, while it has peers."""
    global _thread
    if has_peers() and not (_thread and _thread.is_alive()) and _starting.acquire(blocking=False):
        try:
            _thread = threading.Thread(target=_keep_publishing, name="samebits pulse", daemon=True)
            # It would otherwise inherit the scope that it starts in, and keep that alive.
            contextvars.Context().run(_thread.start)
            atexit.unregister(_stop)
            atexit.register(_stop, _thread, os.getpid())
        finally:
            _starting.release()


@contextlib.contextmanager
def in_meeting(group: Any) -> Iterator[None]:
    name = f"meeting of {group.group_name}"
    try:
        _meetings[name] = dist.get_process_group_ranks(group)
        yield
    finally:
        _meetings.pop(name, None)


def read(rank: int) -> Pulse | None:
    store, key = _private.group_store(dist.group.WORLD), f"samebits/pulse/{rank}"
    return Pulse(**json.loads(store.get(key))) if store.check([key]) else None


def is_disconnected(group: Any, rank: int) -> bool:
    """Whether gloo has lost the rank, which it tells whoever sends. Nobody receives this."""
    # A probe would block if gloo connects late, and PyTorch's strictest checks count it.
    is_strict = dist.get_debug_level().name == "DETAIL"  # type: ignore[attr-defined]
    is_lazy = bool(os.environ.get("TORCH_GLOO_LAZY_INIT"))
    if backends(group).get("cpu") == "gloo" and not (is_strict or is_lazy):
        before = _private.calls_begun(group)
        try:
            group.send([torch.zeros(1, device="cpu")], dist.get_group_rank(group, rank), _PROBE_TAG)
        except RuntimeError:
            return True
        finally:
            _probes[group] = _probes.get(group, 0) + _private.calls_begun(group) - before
    return False


def _publish(pulse: Pulse) -> None:
    key = f"samebits/pulse/{dist.get_rank()}"
    _private.group_store(dist.group.WORLD).set(key, json.dumps(asdict(pulse)))


def _places() -> dict[str, float]:
    return {
        group.group_name: _private.calls_begun(group) - _probes.get(group, 0)
        for group in _private.process_groups()
    } | dict.fromkeys(list(_meetings), math.inf)


def _at_rest(places: dict[str, float]) -> Pulse:
    pulse, unfinished = Pulse(dict(places), dict(_meetings)), _private.unfinished_gloo_calls()
    for group in _private.process_groups():
        name = group.group_name
        # A send stays on record after it has arrived, and so proves nothing.
        calls = {call for its, call in unfinished or [] if its == name and call != "send"}
        if calls - {"recv"}:
            pulse.places[name] = math.inf
        # Gloo counts sends and receives too, so a lead alone is the last resort there.
        if calls or unfinished is None or set(backends(group).values()) != {"gloo"}:
            pulse.waits[name] = dist.get_process_group_ranks(group)
        if calls or _meetings:
            pulse.beat = time.monotonic()
    return pulse


def _keep_publishing() -> None:
    """Writes only what is new, so a rank that keeps moving costs the store nothing."""
    world: weakref.ref[Any] | None = None
    places, published = None, None
    while has_peers():
        # Groups may be destroyed at any moment, and the store's host may have exited.
        with contextlib.suppress(Exception):
            if world is None or world() is not dist.group.WORLD:
                world, places, published = weakref.ref(dist.group.WORLD), None, None
            earlier, places = places, _places()
            if places != earlier:
                pulse = Pulse()
            elif published and published.places == places and published.beat is None:
                pulse = published
            else:
                pulse = _at_rest(places)
            previous, published = published, pulse
            if pulse != previous and (previous is None or previous.waits or pulse.waits):
                _publish(pulse)
        if _exiting.wait(PERIOD):
            return


def _stop(thread: threading.Thread, process: int) -> None:
    """A thread that returns from PyTorch while Python shuts down would abort the process."""
    if process == os.getpid():
        _exiting.set()
        thread.join(10 * PERIOD)
        if has_peers() and not thread.is_alive():
            with contextlib.suppress(Exception):
                _publish(Pulse(has_exited=True))
