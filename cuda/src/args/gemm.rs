//! What the GEMM kernels are launched with.

use super::{Divisor, Encoding, TensorCore};
use crate::fields::shared_structs;
use crate::{Address, TensorMap};

shared_structs! {
    /// An operand, a bias, or a grid of scales in which an element serves several rows and lines. It
    /// may have no `values`.
    struct Strided {
        values: Address,
        /// Over items, rows and K. That over rows fits 32 bits.
        strides: [u64; 3],
        rows_per_element: Divisor,
        lines_per_element: Divisor,
        kind: u32,
    }

    /// How totals become D. The rows of `scale_b` and of the bias are its columns.
    struct Epilogue { out: Address, bias: Strided, scale_a: Strided, scale_b: Strided, kind: u32, }

    /// Whether a launch does anything. Without `classes` it does.
    struct Condition {
        /// The word of `gemm_classify`.
        classes: Address,
        admitted: u32,
        /// Whether it is for operands that have other classes than those, or for all others.
        is_fallback: bool,
    }

    /// What every GEMM kernel knows. `c` is f32.
    struct Product {
        epilogue: Epilogue,
        condition: Condition,
        c: Address,
        c_stride: u64,
        batch: u32,
        m: u32,
        n: u32,
        k: u32,
        part_len: u32,
        /// The first part of K that this launch sums.
        first_part: u32,
    }

    /// 32-bit words, \[items, lines, width\]. The width is a multiple of 4.
    struct Panel { words: Address, item_stride: u64, lines: u32, width: u32, }

    /// The making of one panel. Scales without `values` are ones.
    struct Packing {
        source: Strided,
        scales_in_factors: Strided,
        out: Panel,
        rows: u32,
        form: u32,
        from: Encoding,
        tiles: u32,
    }

    /// Of `gemm_pack`, whose thread blocks take the tiles of one job after another.
    struct PackArgs { jobs: [Packing; 4], condition: Condition, }

    /// Of `gemm_f32`, `gemm_emulate` and `gemm_any_rule`.
    struct PanelGemmArgs {
        product: Product,
        operands: [Panel; 2],
        /// A line for each span.
        scales: [Panel; 2],
        log2_span: u32,
        /// A span ends wherever a count of products has none of these bits.
        span_mask: u32,
        unit: TensorCore,
    }

    /// An operand whose rows start on multiples of 16 bytes. They run along K, unless it is transposed.
    struct Rows { values: Address, item_bytes: u64, row_bytes: u64, is_transposed: bool, }

    /// Of `gemm_mma`. Spans are as in [`PanelGemmArgs`].
    struct MmaArgs {
        product: Product,
        operands: [Rows; 2],
        /// A line for each span.
        scales: [Strided; 2],
        has_scales: bool,
        log2_span: u32,
        span_mask: u32,
    }

    /// What a kernel must know of an operand's tensor map.
    struct MappedOperand { box_rows: u32, is_batched: bool, is_transposed: bool, }

    /// Of `gemm_wgmma`.
    struct WgmmaArgs {
        /// A, B and, with `stores_boxes`, D.
        maps: [TensorMap; 3],
        product: Product,
        operands: [MappedOperand; 2],
        /// A line for each span.
        scales: [Strided; 2],
        /// The tiles, or the pairs of them.
        turns: u32,
        /// Whether it is launched in clusters of two thread blocks.
        is_paired: bool,
        stores_boxes: bool,
    }

    /// Of `gemm_classify`.
    struct ClassifyArgs {
        x: Address,
        out: Address,
        len: u64,
        from: Encoding,
        magnitude_mask: u32,
        /// Where each class of magnitude ends, but for the last.
        ends: [u32; 5],
    }

    /// Of `gemm_fold`. Each plane is an f32 tensor of D's shape.
    struct FoldArgs { product: Product, planes: Address, count: u32, }
}
