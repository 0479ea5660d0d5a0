//! What the kernels that do the work of several are launched with.

use bytemuck::NoUninit;
use samebits_core::op::MAX_EARLIER_PASSES;

use super::{Divisor, Encoding, Laid, Rule, Terms};
use crate::Address;
use crate::fields::shared_structs;

shared_structs! {
    /// A fold of each row, or a map.
    struct Pass {
        terms: Terms,
        out: Laid,
        divisor: f32,
        /// Whether its first input is the last pass's too.
        reads_held: bool,
    }

    /// Formulas over the same rows.
    struct RowPasses {
        passes: [Pass; MAX_EARLIER_PASSES + 1],
        /// For each pass and row, the totals of at most 32 runs.
        partials: Address,
        /// The columns that a warp takes at a time: a power of two.
        run: u32,
    }

    /// Of `passes`.
    struct PassesArgs { all: RowPasses, slab_rows: u32, }

    /// One FP8 copy, and the sides of its blocks.
    struct Coded { codes: Address, scale: Address, log2_rows: u32, log2_cols: u32, is_turned: bool, }

    /// Of `quantize_copies`.
    struct QuantizeCopiesArgs {
        all: RowPasses,
        /// The matrix, if no passes give it.
        x: Address,
        copies: [Coded; 2],
        /// The multiplier from a history.
        given: Address,
        /// The amax that an earlier launch has left.
        measured: Address,
        /// Where this one leaves it. Only a launch without copies leaves one that is not finite.
        amax: Address,
        sums: Address,
        /// A row of f32 for each band of tiles.
        partial_sums: Address,
        /// Zeros.
        counters: Address,
        rows: u32,
        cols: u32,
        kind: u32,
        sums_kind: u32,
        copies_wanted: u32,
        /// log2 of the threads side by side in a tile.
        log2_across: u32,
        /// Of a thread block: some whole tiles.
        slab_cols: u32,
        slabs_across: Divisor,
        format: Encoding,
        rule: Rule,
        epsilon: f32,
        has_one_scale: bool,
        has_history: bool,
        marks_infinities: bool,
    }

    /// A row of `rescale`'s table. Its last three words are flags.
    #[derive(NoUninit)]
    struct History {
        scale: Address,
        amaxes: Address,
        latest: Address,
        out: Address,
        slots: u32,
        rows: u32,
        length: u32,
        latest_count: u32,
        target: f32,
        steps: u32,
        replaces: u32,
        follows_latest: u32,
    }

    /// Of `rescale`.
    struct RescaleArgs { histories: Address, }

    /// A row of `adam`'s table.
    #[derive(NoUninit)]
    struct Stepped {
        weight: Address,
        master: Address,
        gradient: Address,
        moments: [Address; 2],
        schedule: Address,
        out: [Address; 3],
        rounded: Address,
        len: u64,
        maximizes: u64,
        first_block: u32,
        weight_kind: u32,
        gradient_kind: u32,
        rounded_kind: u32,
    }

    /// Of `adam`.
    struct AdamArgs { parameters: Address, count: u32, }
}
