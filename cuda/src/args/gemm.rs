//! What the GEMM kernels are launched with.

use super::{Divisor, Encoding, TensorCore};
use crate::fields::shared_structs;
use crate::{Address, TensorMap};

shared_structs! {
    /// f32 scales for the rows or the columns of D. `line_stride` is 0 or 1.
    struct LineScales { values: Address, item_stride: u64, line_stride: u32, }

    /// How totals become D. The bias is f32.
    struct Epilogue {
        out: Address,
        bias: Address,
        scale_a: LineScales,
        scale_b: LineScales,
        kind: u32,
    }

    /// What every GEMM kernel knows. `c` is f32.
    struct Product {
        epilogue: Epilogue,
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

    /// An operand, or a grid of scales in which an element serves several rows and lines.
    struct Strided {
        values: Address,
        /// Over items, rows and K.
        strides: [u64; 3],
        rows_per_element: Divisor,
        lines_per_element: Divisor,
    }

    /// Of `gemm_pack`.
    struct PackArgs {
        source: Strided,
        scales_in_factors: Strided,
        out: Panel,
        rows: u32,
        form: u32,
        from: Encoding,
    }

    /// Of `gemm_f32` and `gemm_emulate`.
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

    /// An operand whose rows run along K, and start on multiples of 16 bytes.
    struct Rows { values: Address, item_bytes: u64, row_bytes: u64, }

    /// Of `gemm_mma`. Scales and spans are as in [`PanelGemmArgs`].
    struct MmaArgs {
        product: Product,
        operands: [Rows; 2],
        scales: [Panel; 2],
        log2_span: u32,
        span_mask: u32,
    }

    /// Of `gemm_wgmma`.
    struct WgmmaArgs {
        /// A, B, and the panels of their scales.
        maps: [TensorMap; 4],
        product: Product,
        tiles: u32,
        is_batched: [bool; 4],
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
