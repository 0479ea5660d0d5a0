"""Which module of another rank is this one, for the reduction of amaxes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from . import _ranks
from ._fp8_weight import is_stored
from ._scaling import Scaling

_Serial: TypeAlias = tuple[int, ...]
_Fingerprint: TypeAlias = tuple[tuple[tuple[int, ...], bytes], ...]
_SAMPLES = 16


@dataclass(frozen=True)
class _Report:
    checksum: int
    fingerprints: dict[_Serial, _Fingerprint | None]
    """Of every module of the rank."""
    amaxes: dict[_Serial, list[list[float]]]
    """Of those that ran."""


def _is_whole(weight: torch.Tensor) -> bool:
    """Sharding leaves a subclass, a flat piece, or a matrix without storage."""
    return (
        type(weight) in (torch.Tensor, torch.nn.Parameter)
        and weight.ndim >= 2
        and not weight.is_meta
        and weight.untyped_storage().nbytes() > 0
    )


def _sample(weight: torch.Tensor) -> bytes:
    flat = weight.detach().reshape(-1)
    # An odd stride wanders over the columns, where an even one may stay in the first.
    return flat[:: len(flat) // _SAMPLES | 1].float().cpu().numpy().tobytes()


def _fingerprint(scaling: Scaling) -> _Fingerprint | None:
    weights = [each.codes.codes if is_stored(each) else each for each in scaling.weights()]
    if not weights or not all(map(_is_whole, weights)):
        return None
    return tuple((tuple(weight.shape), _sample(weight)) for weight in weights)


def _by_serial(here: _Report, there: _Report) -> dict[_Serial, _Serial]:
    if here.checksum != there.checksum:
        return {}
    agrees = {
        serial: own == its if own and (its := there.fingerprints[serial]) else None
        for serial, own in here.fingerprints.items()
        if serial in there.fingerprints
    }
    # Where some weights are replicas, those that differ are other modules, such as experts.
    has_replicas = any(agrees.get(serial) for serial in (*here.amaxes, *there.amaxes))
    return {
        serial: serial for serial, same in agrees.items() if same is not False or not has_replicas
    }


def _alike(report: _Report, taken: dict[_Serial, _Serial]) -> dict[_Fingerprint, list[_Serial]]:
    alike = defaultdict(list)
    for serial, fingerprint in sorted(report.fingerprints.items()):
        if fingerprint and serial not in taken:
            alike[fingerprint].append(serial)
    return alike


def _matches(here: _Report, there: _Report) -> dict[_Serial, _Serial]:
    """The other rank's serial for each of this one's that it has too."""
    matches = _by_serial(here, there)
    theirs = _alike(there, matches)
    for fingerprint, own in _alike(here, matches).items():
        its = theirs.get(fingerprint, [])
        if len(own) != len(its):
            # One rank has spare copies, and only running tells them from the originals.
            own = [serial for serial in own if serial in here.amaxes]
            its = [serial for serial in its if serial in there.amaxes]
        if len(own) == len(its):
            matches.update(zip(own, its, strict=True))
    return matches


def reduced(
    group: _ranks.Group,
    step: str,
    own: dict[Scaling, list[torch.Tensor]],
    others: Iterable[Scaling],
) -> dict[Scaling, list[torch.Tensor]]:
    """The maxima over ranks, for the modules in `own` and those of `others` that ran elsewhere."""
    scalings = {scaling.serial: scaling for scaling in (*others, *own)}
    reports = _ranks.gather(
        group,
        step,
        lambda: _Report(
            Scaling.checksum,
            {serial: _fingerprint(scaling) for serial, scaling in scalings.items()},
            {scaling.serial: [each.tolist() for each in own[scaling]] for scaling in own},
        ),
    )
    here = reports.pop(_ranks.rank(group))
    found = defaultdict(list, {serial: [amaxes] for serial, amaxes in here.amaxes.items()})
    for there in reports:
        for serial, its in _matches(here, there).items():
            if its in there.amaxes:
                found[serial].append(there.amaxes[its])
    return {scalings[serial]: _maxima(ranks) for serial, ranks in found.items()}


def _maxima(ranks: list[list[list[float]]]) -> list[torch.Tensor]:
    """For each product, over the ranks whose amaxes are laid out as the first one's."""
    alike = [rank for rank in ranks if list(map(len, rank)) == list(map(len, ranks[0]))]
    return [
        torch.tensor(product, dtype=torch.float32, device="cpu").amax(0)
        for product in zip(*alike, strict=True)
    ]
