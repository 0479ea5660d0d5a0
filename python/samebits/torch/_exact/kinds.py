"""The ops that PyTorch may run in a scope. Names are those of aten, without a final underscore."""

MOVES = frozenset(
    """
    _conj _fw_primal _make_dual _neg_view _reshape_alias _unsafe_view alias as_strided detach
    diagonal expand lift lift_fresh permute select slice slice_inverse split split_with_sizes
    squeeze t transpose unbind unfold unsafe_split unsafe_split_with_sizes unsqueeze view
    view_as_complex view_as_real

    _efficientzerotensor _lazy_clone _new_zeros_with_same_feature_meta _pin_memory _resize_output
    clone empty empty_like empty_permuted empty_strided eye fill from_file full full_like new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like resize resize_as scalar_tensor set
    tril_indices triu_indices zero zeros zeros_like

    _chunk_cat _pack_padded_sequence _stack _unsafe_index as_strided_scatter block_diag cat
    channel_shuffle constant_pad_nd diag_embed diagonal_scatter embedding flip gather index
    index_fill index_select masked_fill masked_scatter masked_select narrow native_channel_shuffle
    nonzero nonzero_static pixel_shuffle pixel_unshuffle repeat repeat_interleave roll rot90
    select_scatter slice_scatter stack take tril triu where diagonal_backward
    masked_scatter_backward select_backward slice_backward

    all any bucketize count_nonzero eq equal ge gt isin isinf isnan isneginf isposinf le logical_and
    logical_not logical_or logical_xor lt ne searchsorted signbit frexp _is_all_true _is_any_true
    _unique _unique2 unique_consecutive unique_dim unique_dim_consecutive

    _assert_async _assert_scalar _assert_tensor_metadata _has_same_storage_numel _local_scalar_dense
    _print dense_dim is_pinned is_same_size is_set_to record_stream sparse_dim sym_constrain_range
    sym_constrain_range_for_size
    """.split()
)
"""They move, compare or describe bits, so each has one right result. So do their `_copy` forms."""

LOOPS = frozenset(
    """
    arange linspace logspace range normal rand rand_like randint randint_like randn randn_like
    randperm bartlett_window blackman_window hamming_window hann_window affine_grid_generator
    allclose copy index_put _unsafe_index_put _unsafe_masked_index
    _unsafe_masked_index_put_accumulate
    """.split()
)
"""Their kernels only call other ops, as do those of `_foreach` ops on the CPU."""

SELF_CONTAINED = tuple(
    """
    fbgemm quantized_ _wrapped_ _sobol _saturate _rowwise_prune choose_qparams _choose_qparams
    """.split()
)
"""The starts of ops that seem to be made of others, and compute by themselves."""

LAYOUTS = "sparse", "mkldnn", "nested"

OTHER_LIBRARIES = frozenset(
    """
    samebits profiler debug_mode_ops fsdp _dtensor _c10d_functional_autograd c10d::allgather
    c10d::_allgather_base c10d::allgather_coalesced c10d::allgather_into_tensor_coalesced
    c10d::alltoall c10d::alltoall_base c10d::barrier c10d::monitored_barrier c10d::broadcast
    c10d::gather c10d::scatter c10d::send c10d::recv c10d::recv_any_source
    _c10d_functional::all_gather_into_tensor _c10d_functional::all_gather_into_tensor_coalesced
    _c10d_functional::all_to_all_single _c10d_functional::broadcast _c10d_functional::wait_tensor
    _c10d_functional::_wrap_tensor_autograd transformers::grouped_mm_fallback
    transformers::grouped_mm_fallback_backward
    """.split()
)
"""Libraries, or single ops, that move bits or call other ops."""


def is_move(name: str) -> bool:
    is_copied_view = name != "index_copy" and name.removesuffix("_copy") in MOVES
    return name.removesuffix("_") in MOVES or is_copied_view
