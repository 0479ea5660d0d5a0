"""The keys and values that generation keeps from step to step."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import BadType, BadValue, Error, Unsupported, whole
from . import _upstream
from ._tokens import Tokens, checked_format


def _running_sums(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")


class InferenceParams:
    """A cache of each layer's keys and values. Call `pre_step` before each pass that is given it.

    Decoding and chunked prefill then give the bits of one whole pass, unless an FP8 scale is
    shared between tokens. Paging changes no result, so its arguments have no effect.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        **upstream: Any,
    ) -> None:
        _upstream.check("InferenceParams", upstream)
        self.max_batch_size = whole("max_batch_size", max_batch_size, 1)
        self.max_sequence_length = whole("max_sequence_length", max_sequence_length, 1)
        self.num_heads_kv, self.head_dim_k, self.dtype = num_heads_kv, head_dim_k, dtype
        self.head_dim_v, self.max_ctx_len = head_dim_v or head_dim_k, max_ctx_len
        self.input_qkv_format, self.is_paged = checked_format(qkv_format), is_paged
        self._stores: dict[Hashable, list[Tensor]] = {}
        """By layer, each [sequences · `max_sequence_length`, heads, size]."""
        self.reset()

    def reset(self) -> None:
        """Forgets every sequence."""
        self.sequences: dict[Hashable, int] = {}
        """The length of each, with the tokens of the current step."""
        self.batch_size = self._steps = 0
        self._new: list[int] = []
        self._slots: dict[Hashable, int] = {}
        self._stored_at: dict[Hashable, int] = {}
        self.cu_seqlens_q = self.cu_seqlens_kv = _running_sums([0] * self.max_batch_size)

    def allocate_memory(self, layer_number: int) -> None:
        """Does nothing: a layer's memory is taken on its device, when it first runs."""

    def pre_step(self, step_dict: Mapping[Hashable, int]) -> None:
        """Takes the number of new tokens of each sequence, by its id and in the batch's order.

        A sequence that is not named has ended, and its memory is free for a new one.
        """
        new = {key: whole("a step's length", length) for key, length in step_dict.items()}
        lengths = {key: self.sequences.get(key, 0) + length for key, length in new.items()}
        if len(new) > self.max_batch_size:
            raise BadValue(f"{len(new)} sequences; max_batch_size is {self.max_batch_size}")
        if (longest := max(lengths.values(), default=0)) > self.max_sequence_length:
            raise BadValue(
                f"a sequence of {longest} tokens; max_sequence_length is {self.max_sequence_length}"
            )
        kept = {key: slot for key, slot in self._slots.items() if key in new}
        free = iter(sorted(set(range(self.max_batch_size)) - set(kept.values())))
        self._slots = {key: kept[key] if key in kept else next(free) for key in new}
        self.sequences, self._new, self.batch_size = lengths, list(new.values()), len(new)
        self._steps += 1
        self.cu_seqlens_q = _running_sums(self._filled(self._new, self.max_batch_size))
        self.cu_seqlens_kv = _running_sums(self._filled([*lengths.values()], self.max_batch_size))

    def get_seqlens_pre_step(self) -> Tensor:
        """How many tokens each sequence had before the current step."""
        return self.cu_seqlens_kv.diff() - self.cu_seqlens_q.diff()

    @staticmethod
    def _filled(values: list[int], batch: int) -> list[int]:
        return values + [0] * (batch - len(values))

    def _new_tokens(self, tokens: Tokens) -> Tokens:
        """Those of the current step, in a tensor that may have padding too."""
        if not self._steps:
            raise Error("call inference_params.pre_step before each pass")
        is_packed = tokens.layout == "thd"
        batch = self.batch_size if is_packed else tokens.batch_first()[0]
        new, room = self._filled(self._new, batch), tokens.batch_first()[-1]
        fits = len(new) == batch <= self.max_batch_size
        if not fits or (sum(new) if is_packed else max(new, default=0)) > room:
            raise BadValue(
                f"pre_step was given {self._new} new tokens, and the {tokens.layout} input starts "
                f"with {list(tokens.shape)}"
            )
        if tokens.padding is None:
            given = new if tokens.ends is None else tokens.ends.diff()[:batch].tolist()
            if given != new:
                raise BadValue(f"pre_step was given {self._new} new tokens, and cu_seqlens {given}")
            starts = None if tokens.starts is None else tokens.starts[: batch + 1]
            return Tokens(tokens.layout, tokens.shape, None, _running_sums(new), starts)
        if (real := (tokens.padding == 0).sum(1).tolist()) != new:
            raise BadValue(f"pre_step was given {self._new} new tokens, and the mask leaves {real}")
        if (torch.nn.functional.pad((tokens.padding == 0).long(), (1, 0)).diff() == 1).sum(
            1
        ).max() > 1:
            raise Unsupported("with inference_params, there may be no padding between real tokens")
        return tokens

    def _positions(self, tokens: Tokens) -> Tensor:
        """Of new tokens in their whole sequences. Padding is at 0."""
        places, skipped = tokens.places(), tokens.leading_padding()
        places = places if skipped is None else places - skipped.cpu()
        return (places + self.get_seqlens_pre_step()[tokens.sequences()]) * tokens.are_real()

    def _store_of(self, layer: Hashable, k: Tensor, v: Tensor) -> list[Tensor]:
        rows = self.max_batch_size * self.max_sequence_length
        if layer not in self._stores:
            with torch.inference_mode(False):
                shapes = [(rows, *x.shape[-2:]) for x in (k, v)]
                self._stores[layer] = [
                    torch.empty(shape, dtype=self.dtype or k.dtype, device=k.device)
                    for shape in shapes
                ]
        stores = self._stores[layer]
        if k.dtype != stores[0].dtype:
            raise BadType(f"the keys are {k.dtype}, and inference_params holds {stores[0].dtype}")
        if any(x.shape[-2:] != it.shape[1:] for x, it in zip((k, v), stores, strict=True)):
            raise BadValue("a layer's heads differ from those that inference_params holds for it")
        return stores

    def _step(
        self, module: Any, new: Tokens, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor, Tokens]:
        """Stores the new keys and values, and gives all of them."""
        # TransformerEngine would give every layer without a number the same memory.
        layer = ("unnumbered", id(module)) if module.layer_number is None else module.layer_number
        stored_at, has_past = self._stored_at.get(layer, 0), self.get_seqlens_pre_step().any()
        if stored_at == self._steps or (has_past and stored_at != self._steps - 1):
            raise Error(
                "each layer must run once after each inference_params.pre_step, and no two may "
                "have the same layer_number"
            )
        if k.shape[:-2] != new.shape:
            raise BadValue("with inference_params, there must be as many new keys as queries")
        stores, is_real = self._store_of(layer, k, v), new.are_real()
        batch = self.batch_size if new.layout == "thd" else new.batch_first()[0]
        firsts = [slot * self.max_sequence_length for slot in self._slots.values()]
        starts = torch.tensor([*self._filled(firsts, batch), 0], device="cpu")
        rows = (starts[new.sequences()] + self._positions(new))[is_real]
        for store, x in zip(stores, (k, v), strict=True):
            store[rows] = x.detach()[is_real]
        self._stored_at[layer] = self._steps
        ends = self.cu_seqlens_kv[: batch + 1]
        return stores[0], stores[1], Tokens("thd", stores[0].shape[:1], None, ends, starts)
