//! Matrix multiplication.

use super::{Checker, FLOATS, Op, SCALES, product};
use crate::{
    Accumulate, Block, DType, Input, MAX_DIMENSION, Output, Result, TensorCore, Tiling, ensure,
};

/// The longest span, and the unit in which `split_k` deals out K.
const FULL_SPAN: usize = 128;

/// A or B: a matrix of [rows, K] for each item of the batch.
#[derive(Debug, Clone, Copy)]
pub struct GemmOperand<'a> {
    /// FP8, bf16, f16 or f32.
    pub values: Input<'a>,
    /// Whether values and scales are stored as [K, rows].
    pub transposed: bool,
    /// Whether each item has its own values.
    pub batched: bool,
    /// The scale block, as seen on [rows, K].
    pub block: Block,
    /// The scale grids; all ones if missing.
    pub scale: Option<Input<'a>>,
    /// Whether each item has its own grid.
    pub scale_batched: bool,
}

impl GemmOperand<'_> {
    /// The blocks of one item, as seen on [rows, K].
    pub fn tiling(&self, rows: usize, k: usize) -> Result<Tiling> {
        Tiling::new(self.block, rows, k)
    }

    /// The strides of the values over item, row and k.
    pub fn value_strides(&self, tiling: &Tiling) -> [usize; 3] {
        self.strides(self.batched, tiling.rows, tiling.cols)
    }

    /// The strides of the scales over item, block row and block along K.
    pub fn scale_strides(&self, tiling: &Tiling) -> [usize; 3] {
        self.strides(self.scale_batched, tiling.grid_rows, tiling.grid_cols)
    }

    fn strides(&self, batched: bool, rows: usize, cols: usize) -> [usize; 3] {
        let item = if batched { rows * cols } else { 0 };
        if self.transposed { [item, 1, rows] } else { [item, cols, 1] }
    }

    fn block_depth(&self) -> Option<usize> {
        match self.block {
            Block::Tile(_, depth) => Some(depth),
            _ => None,
        }
    }

    fn validate(&self, check: &Checker, name: &str, [batch, rows, k]: [usize; 3]) -> Result<()> {
        let dtype = self.values.dtype;
        let is_fp8 = matches!(dtype, DType::Fp8(_));
        ensure!(
            is_fp8 || FLOATS.contains(&dtype),
            Type,
            "gemm: {name} is {dtype}; expected FP8, bf16, f16 or f32"
        );
        ensure!(
            is_fp8 || (self.scale.is_none() && self.block == Block::Tensor),
            Type,
            "gemm: {name} is {dtype}, and only an FP8 operand has scales or a block"
        );
        ensure!(
            matches!(self.block, Block::Tensor | Block::Row | Block::Tile(_, 32 | 64 | 128)),
            Option,
            "gemm: the block of {name} is {} with K as its second side; expected tensor, row, or \
             RxC with C = 32, 64 or 128",
            self.block
        );
        let tiling = self.tiling(rows, k)?;
        let items = |batched| if batched { batch } else { 1 };
        check.view(name, self.values, product(&[items(self.batched), rows, k]))?;
        let scales = product(&[items(self.scale_batched), tiling.blocks()]);
        let scale_name = if name == "a" { "the scale of a" } else { "the scale of b" };
        self.scale.iter().try_for_each(|&scale| check.input(scale_name, scale, SCALES, scales))
    }
}

/// `D[M,N] = A[M,K] · B[N,K]ᵀ + bias`, for each item of a batch.
#[derive(Debug)]
pub struct Gemm<'a> {
    /// The number of items.
    pub batch: usize,
    /// Rows of A and D.
    pub m: usize,
    /// Rows of B, and columns of D.
    pub n: usize,
    /// The summed dimension.
    pub k: usize,
    /// A.
    pub a: GemmOperand<'a>,
    /// B.
    pub b: GemmOperand<'a>,
    /// N values.
    pub bias: Option<Input<'a>>,
    /// How a span is summed.
    pub accumulate: Accumulate,
    /// Whether a tensor core sums each part of K as one span.
    pub fast: bool,
    /// What a tensor core's first span starts from: [M, N], for each item or for all.
    pub c: Option<Input<'a>>,
    /// Into how many parts K is dealt.
    pub split_k: usize,
    /// D.
    pub out: Output<'a>,
}

impl Gemm<'_> {
    /// Whether an operand has `RxC` blocks. If not, the scales are applied once, at the end.
    pub fn has_blocks(&self) -> bool {
        self.a.block_depth().or(self.b.block_depth()).is_some()
    }

    /// The types of A and B.
    pub fn types(&self) -> [DType; 2] {
        [self.a.values.dtype, self.b.values.dtype]
    }

    /// The unit that sums the spans, unless the profile is `f32`. Its block ends with a span at the latest.
    pub fn tensor_core(&self) -> Option<TensorCore> {
        let mut accumulate = self.accumulate;
        if let Accumulate::Rule(rule) = &mut accumulate {
            rule.block = rule.block.min(self.span());
        }
        TensorCore::of(accumulate, self.types())
    }

    /// Whether the scales enter the products' exponents, as Blackwell takes MXFP8, and no fold.
    pub fn scales_in_products(&self) -> bool {
        let is_mx = |side: &GemmOperand<'_>| {
            side.block == Block::Tile(1, 32)
                && side.scale.is_some_and(|scale| scale.dtype == DType::U8)
        };
        self.accumulate == Accumulate::Blackwell && is_mx(&self.a) && is_mx(&self.b)
    }

    /// Whether each span is multiplied by its scales as it is folded.
    pub fn folds_scales(&self) -> bool {
        self.has_blocks() && !self.scales_in_products()
    }

    /// Whether a whole part of K is one span, whatever [`Gemm::span`] says.
    pub fn is_one_span(&self) -> bool {
        self.fast || self.scales_in_products()
    }

    /// Elements of `c` from one item to the next.
    pub fn c_stride(&self) -> usize {
        self.c.filter(|c| c.len == self.out.len).map_or(0, |_| self.m * self.n)
    }

    /// How many products share their scales, and are summed before a fold.
    pub fn span(&self) -> usize {
        [self.a, self.b].iter().filter_map(GemmOperand::block_depth).fold(FULL_SPAN, usize::min)
    }

    /// The length of a part of K.
    pub fn part(&self) -> usize {
        self.k.div_ceil(FULL_SPAN).div_ceil(self.split_k).max(1) * FULL_SPAN
    }

    /// The parts of K that are not empty.
    pub fn parts(&self) -> usize {
        self.k.div_ceil(self.part())
    }
}

impl Op for Gemm<'_> {
    const NAME: &'static str = "gemm";

    fn validate(&self, check: &Checker) -> Result<()> {
        let Self { batch, m, n, k, .. } = *self;
        ensure!(self.split_k > 0, Option, "gemm: split_k is 0; expected 1 or more");
        ensure!(
            batch <= MAX_DIMENSION,
            TooLarge,
            "gemm: a batch of {batch}; the limit is {MAX_DIMENSION}"
        );
        self.a.validate(check, "a", [batch, m, k])?;
        self.b.validate(check, "b", [batch, n, k])?;
        self.bias.iter().try_for_each(|&bias| check.input("bias", bias, FLOATS, n))?;
        check.output("the result", &self.out, FLOATS, product(&[batch, m, n]))?;
        self.validate_profile(check)
    }
}

impl Gemm<'_> {
    fn validate_profile(&self, check: &Checker) -> Result<()> {
        let (chip, [a, b]) = (self.accumulate, self.types());
        chip.validate()?;
        if chip == Accumulate::F32 {
            let option = if self.fast { "fast" } else { "c" };
            ensure!(
                !self.fast && self.c.is_none(),
                Option,
                "gemm: {option} needs accumulate = hopper, ada, blackwell or a rule, not f32"
            );
            return Ok(());
        }
        ensure!(
            self.tensor_core().is_some(),
            Type,
            "gemm: {chip} has no unit for {a} times {b}; it takes e4m3 and e5m2 in any mix, two \
             bf16 or two f16. accumulate = f32 takes any pair"
        );
        ensure!(
            !(self.fast && self.has_blocks()),
            Option,
            "gemm: fast makes K one span, so it needs tensor or row scales, not the blocks {} and {}",
            self.a.block,
            self.b.block
        );
        let Some(c) = self.c else { return Ok(()) };
        let has_scales = self.has_blocks() || self.a.scale.or(self.b.scale).is_some();
        ensure!(self.k > 0, Shape, "gemm: c begins the first span, and K = 0 has none");
        ensure!(self.split_k == 1, Option, "gemm: c needs split_k = 1, not {}", self.split_k);
        ensure!(!has_scales, Option, "gemm: c needs operands without scales or blocks");
        let len = if c.len == self.out.len { c.len } else { product(&[self.m, self.n]) };
        check.input("c", c, FLOATS, len)
    }
}
