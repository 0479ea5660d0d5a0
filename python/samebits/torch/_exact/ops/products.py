"""The products that are made of `mm` and `bmm`."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ...._errors import BadValue
from ... import _scaled_mm as fp8
from .. import keys
from ..compose import HALVES, Missing, composes

aten = torch.ops.aten


def wide_bmm(a: Tensor, b: Tensor) -> Tensor:
    """Not rounded to 16 bits."""
    return aten.bmm.dtype(a, b, torch.float32) if a.dtype in HALVES else a.bmm(b)


def _check_vectors(op: str, *vectors: Tensor) -> None:
    for each in vectors:
        if each.ndim != 1:
            raise BadValue(f"{op}: an operand is {list(each.shape)}; expected a vector")


@composes(widens=False)
def mv(self: Tensor, vec: Tensor) -> Tensor:
    _check_vectors("mv", vec)
    return self.mm(vec[:, None])[:, 0]


@composes(widens=False)
def dot(self: Tensor, tensor: Tensor) -> Tensor:
    _check_vectors("dot", self)
    return mv(self[None], tensor)[0]


@composes(widens=False)
def vdot(self: Tensor, other: Tensor) -> Tensor:
    return dot(self, other)


@composes(widens=False)
def addmv(self: Tensor, mat: Tensor, vec: Tensor, beta: float, alpha: float) -> Tensor:
    _check_vectors("addmv", vec)
    return self[..., None].addmm(mat, vec[:, None], beta=beta, alpha=alpha)[:, 0]


@composes(widens=False)
def addr(self: Tensor, vec1: Tensor, vec2: Tensor, beta: float, alpha: float) -> Tensor:
    _check_vectors("addr", vec1, vec2)
    return self.addmm(vec1[:, None], vec2[None], beta=beta, alpha=alpha)


@composes(widens=False)
def addbmm(self: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float) -> Tensor:
    if batch1.ndim != 3 or batch2.ndim != 3 or len(batch1) != len(batch2):
        raise BadValue(
            f"addbmm: {list(batch1.shape)} and {list(batch2.shape)} cannot be multiplied"
        )
    return self.addmm(
        batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta=beta, alpha=alpha
    )


@composes(above=True, widens=False)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    pairs = (input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2)
    return torch.nn.functional.linear(pairs, weight.flatten(1), bias)


@composes()
def linalg_cross(self: Tensor, other: Tensor, dim: int) -> Tensor:
    if self.size(dim) != 3 or other.size(dim) != 3:
        raise BadValue(f"cross: dimension {dim} must have length 3")
    return self.roll(-1, dim) * other.roll(1, dim) - self.roll(1, dim) * other.roll(-1, dim)


@composes()
def linalg_solve_triangular(
    self: Tensor, B: Tensor, upper: bool, left: bool, unitriangular: bool
) -> Tensor:
    """By substitution, a row at a time. Models with linear attention use it."""
    if not left:
        return linalg_solve_triangular(self.mT, B.mT, not upper, True, unitriangular).mT
    if min(self.ndim, B.ndim) < 2 or not self.shape[-1] == self.shape[-2] == B.shape[-2]:
        raise BadValue(f"solve_triangular: {list(self.shape)} and {list(B.shape)} are no system")
    size, x = (
        B.shape[-2],
        B.expand(*torch.broadcast_shapes(self.shape[:-2], B.shape[:-2]), -1, -1).clone(),
    )
    for at in reversed(range(size)) if upper else range(size):
        row, known = slice(at, at + 1), slice(at + 1, size) if upper else slice(at)
        rest = x[..., row, :] - self[..., row, known] @ x[..., known, :]
        x[..., row, :] = rest if unitriangular else rest / self[..., row, row]
    return x


@composes()
def linalg_qr(A: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """By Householder's reflections, with LAPACK's signs. `nn.init.orthogonal_` uses it."""
    if A.ndim != 2 or mode != "reduced":
        raise Missing("for batches, or in other modes than reduced")
    r, count, mirrors = A.clone(), min(A.shape), []
    for at in range(count):
        column = r[at:, at]
        mirror = torch.cat([column[:1] + column.norm().copysign(column[:1]), column[1:]])
        mirrors.append(mirror / mirror.norm() if column[1:].any() else torch.zeros_like(mirror))
        r[at:, at:].addr_(mirrors[at], mirrors[at] @ r[at:, at:], alpha=-2)
    q = torch.eye(len(A), count, dtype=A.dtype, device=A.device)
    for at in reversed(range(count)):
        q[at:, at:].addr_(mirrors[at], mirrors[at] @ q[at:, at:], alpha=-2)
    return q, r[:count].triu()


@composes(above=True, integers=True, widens=False)
def einsum(equation: str, tensors: list[Tensor], path: Any) -> Any:
    """From left to right. `path` depends on whether opt_einsum is installed."""
    return keys.decomposed(aten.einsum.default, equation, tensors)


@composes(integers=True, widens=False)
def _int_mm(self: Tensor, mat2: Tensor) -> Tensor:
    """PyTorch's own saturates on some processors."""
    return self.cpu().int().mm(mat2.cpu().int()).to(self.device)


@composes(widens=False)
def _grouped_mm(
    self: Tensor, mat2: Tensor, offs: Tensor | None, bias: Any, out_dtype: Any
) -> Tensor:
    """`offs` has the end of each group, along the dimension of a matrix that they share out."""
    if bias is not None or (offs is None) != (self.ndim == mat2.ndim == 3):
        raise BadValue(
            "grouped_mm takes no bias, and needs offs unless both factors have 3 dimensions"
        )
    if offs is None:
        return self.bmm(mat2).to(out_dtype or self.dtype)
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    if self.ndim == mat2.ndim:
        return torch.stack([self[:, it] @ mat2[it] for it in groups]).to(out_dtype or self.dtype)
    if self.ndim == 3:
        return _grouped_mm(mat2.mT, self.mT, offs, None, out_dtype).mT
    result = self.new_zeros(len(self), mat2.shape[-1], dtype=out_dtype)
    for rows, weight in zip(groups, mat2, strict=True):
        result[rows] = self[rows] @ weight
    return result


@composes(widens=False)
def _scaled_mm(
    self: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Any,
    scale_result: Any,
    out_dtype: Any,
    use_fast_accum: bool,
) -> Tensor:
    given = self, mat2, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum
    return fp8.scaled_mm(*given, accumulate=keys.scope().accumulate)
