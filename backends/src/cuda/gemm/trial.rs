//! The adversarial products that a tensor-core kernel must get right.
//!
//! They fill whole tiles, but their rows repeat with prime periods. So the reference has few outputs to
//! compute, and a row or a column that lands in the wrong place still shows.

use std::collections::HashSet;
use std::fmt;

use samebits_core::op::{self, Gemm, GemmOperand, Op};
use samebits_core::{
    Accumulate, Backend, Block, Buffer, DType, Encoding, Random, Reference, Result, host,
};
use samebits_cuda::gemm::{Mma, Spans, TENSOR_TILE, TensorKernel, Wgmma};

use super::Method;
use super::classes::{Class, Classes};
use crate::cuda::{Cuda, address};
use crate::retrial::Refusal;

/// Of the rows of A, and of B.
const PERIODS: [usize; 2] = [13, 11];
/// A ragged second instruction, over several tiles; and K for more than one lap of every ring of stages.
const DEPTHS: [usize; 2] = [45, 7 * 128 - 20];
/// Once a kernel has been wrong, what is left to it must pass so many sets of products.
const ROUNDS_IN_DOUBT: u64 = 3;

/// `c` is tried apart, so that a chip which treats it unexpectedly stays fast for all other products.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Trial {
    pub kernel: TensorKernel,
    pub with_c: bool,
}

/// What a tensor-core kernel may be given, and why not more.
#[derive(Debug, Clone)]
pub(super) struct Scope {
    pub admitted: Classes,
    pub refusals: Vec<Refusal>,
}

/// The options of one product.
#[derive(Clone, Copy)]
struct Mode {
    fast: bool,
    /// The type of the scales, and their block along K.
    scales: Option<(DType, usize)>,
    /// Whether 128 rows of B share a scale.
    in_squares: bool,
}

impl Trial {
    pub fn all_of(kernel: TensorKernel) -> impl Iterator<Item = Self> {
        let takes_c = match kernel {
            TensorKernel::Mma(mma) => !mma.block_scaled,
            TensorKernel::Wgmma(wgmma) => !wgmma.wide && !wgmma.spans.are_scaled(),
        };
        [false]
            .into_iter()
            .chain(takes_c.then_some(true))
            .map(move |with_c| Self { kernel, with_c })
    }

    fn modes(self) -> Vec<Mode> {
        let plain = Mode { fast: false, scales: None, in_squares: false };
        let scaled = |dtype, span| Mode { scales: Some((dtype, span)), ..plain };
        match self.kernel {
            TensorKernel::Mma(Mma { block_scaled: true, .. }) => vec![scaled(DType::U8, 32)],
            TensorKernel::Mma(Mma { types: [a, _], .. }) if a.size() == 1 && !self.with_c => {
                vec![Mode { fast: true, ..plain }, scaled(DType::F32, 32)]
            }
            TensorKernel::Mma(_) => vec![plain],
            TensorKernel::Wgmma(Wgmma { spans, .. }) => vec![match spans {
                Spans::Chain => Mode { fast: true, ..plain },
                Spans::Plain => plain,
                Spans::Scaled(span) => scaled(DType::F32, span),
                Spans::ScaledInSquares => Mode { in_squares: true, ..scaled(DType::F32, 128) },
            }],
        }
    }

    /// A kernel that is wrong somewhere starts again from ordinary values, and each other class joins
    /// those that have passed. So the classes that it is left with have been tried together.
    pub fn judge(self, cuda: &Cuda) -> Result<Scope> {
        let refused = |refusal| Scope { admitted: Classes::NONE, refusals: vec![refusal] };
        let mut wrong_bits = None;
        let verdict = cuda.verdict(self.to_string(), &self.kernel.variant(), &[], |twin| {
            wrong_bits = self.run(twin, Classes::ALL, 0)?;
            Ok(wrong_bits.as_ref().map_or(Ok(()), |refusal| Err(refusal.reason.clone())))
        })?;
        let anywhere = match (verdict, wrong_bits) {
            (Ok(()), _) => return Ok(Scope { admitted: Classes::ALL, refusals: Vec::new() }),
            (Err(reason), None) => return Ok(refused(Refusal::new(&self, reason))),
            (Err(_), Some(refusal)) => refusal,
        };
        let twin = cuda.twin()?;
        let doubt = |classes| {
            (0..ROUNDS_IN_DOUBT).find_map(|round| self.run(&twin, classes, round).transpose())
        };
        let (mut admitted, mut refusals) = (Classes::NONE.with(Class::Ordinary), Vec::new());
        if let Some(refusal) = doubt(admitted).transpose()? {
            return Ok(refused(refusal));
        }
        for &class in Class::ALL.iter().filter(|&&class| class != Class::Ordinary) {
            match doubt(admitted.with(class)).transpose()? {
                None => admitted = admitted.with(class),
                Some(refusal) => {
                    refusals.push(Refusal { kernel: format!("{self} on {class}"), ..refusal })
                }
            }
        }
        // Then the very products that it got wrong have come out right, and the cause is not the input.
        Ok(if refusals.is_empty() { refused(anywhere) } else { Scope { admitted, refusals } })
    }

    /// Describes the first result that differs from the reference's.
    fn run(self, cuda: &Cuda, classes: Classes, round: u64) -> Result<Option<Refusal>> {
        let (types, mut random) = (self.kernel.types(), Random::new(0x7E57 + round));
        let Some((accumulate, _)) = cuda.card.target.tensor_cores(types[0].size()) else {
            return Ok(Some(Refusal::new(&self, "this card has no such unit".into())));
        };
        for (mode, k) in self.modes().into_iter().flat_map(|mode| DEPTHS.map(|k| (mode, k))) {
            let is_short = k == DEPTHS[0];
            let lens = self.kernel.tile().map(|tile| if is_short { tile + 19 } else { tile });
            // Each 128 rows have patterns of their own.
            let pattern =
                |side: usize, row: usize| row % PERIODS[side] + row / TENSOR_TILE * PERIODS[side];
            let patterns = [0, 1].map(|side| lens[side].div_ceil(TENSOR_TILE) * PERIODS[side]);
            let mut product = Product::new(&mut random, self, accumulate, mode, patterns, k);
            product.confine(&mut random, classes);

            let reference = Reference::default();
            let each_once = patterns.map(|count| (0..count).collect());
            let expected = product
                .run(&reference, &each_once, 1, |op| reference.gemm(op.checked(reference.id())?))?;
            let expected = host::slice::<u32>(expected.input(DType::F32))?;

            let rows = [0, 1].map(|side| (0..lens[side]).map(|row| pattern(side, row)).collect());
            let per_scale = if mode.in_squares { TENSOR_TILE } else { 1 };
            let out = product.run(cuda, &rows, per_scale, |op| {
                cuda.multiply(&op.checked(cuda.id)?.into_inner(), Method::Native(self.kernel))
            })?;
            let mut found = vec![0u32; lens[0] * lens[1]];
            cuda.context
                .download(address(out.input(DType::F32))?, bytemuck::cast_slice_mut(&mut found))?;

            let patterns_of =
                |index: usize| [pattern(0, index / lens[1]), pattern(1, index % lens[1])];
            let right =
                |index| expected[patterns_of(index)[0] * patterns[1] + patterns_of(index)[1]];
            let wrong: Vec<_> =
                (0..found.len()).filter(|&index| found[index] != right(index)).collect();
            if let Some(&first) = wrong.first() {
                // Few pairs mean a corner of the rule, and most of them a wrong layout.
                let pairs: HashSet<_> = wrong.iter().map(|&index| patterns_of(index)).collect();
                let reason = format!(
                    "it gave {:#010X} where the reference has {:#010X}, at [{}, {}] of a trial with K = {k}; \
                     {} of {} distinct pairs of rows differ",
                    found[first],
                    right(first),
                    first / lens[1],
                    first % lens[1],
                    pairs.len(),
                    expected.len()
                );
                return Ok(Some(Refusal {
                    inputs: product.inputs_of(patterns_of(first)),
                    ..Refusal::new(&self, reason)
                }));
            }
        }
        Ok(None)
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b] = self.kernel.types();
        match self.kernel {
            TensorKernel::Mma(Mma { block_scaled, .. }) => {
                write!(f, "mma.sync ({a} x {b}{}", if block_scaled { ", block-scaled" } else { "" })
            }
            TensorKernel::Wgmma(wgmma) => {
                write!(f, "wgmma ({a} x {b}, {}, {} columns", wgmma.spans, wgmma.tile_cols())
            }
        }?;
        f.write_str(if self.with_c { ", with c)" } else { ")" })
    }
}

/// The distinct rows of a product, as bits.
struct Product {
    types: [DType; 2],
    accumulate: Accumulate,
    mode: Mode,
    values: [Vec<Vec<u32>>; 2],
    scales: [Vec<Vec<u32>>; 2],
    c: Option<Vec<Vec<u32>>>,
}

/// Rows take turns at subnormals, near-equal values that cancel, the whole range, one sign and zeros.
/// Only the last of each period has an infinity or a NaN, which would hide all else.
fn values(random: &mut Random, dtype: DType, turn: usize, is_last: bool, k: usize) -> Vec<u32> {
    let encoding = Encoding::of(dtype);
    let (max, binade) = (encoding.max_finite as usize, 1 << encoding.fraction_bits);
    let one = encoding.bias as usize * binade;
    let codes = [
        0..2 * binade,
        one..one + binade,
        0..max + 1,
        one - 5 * binade..one + 5 * binade,
        max - binade..max + 1,
    ];
    let codes = &codes[turn % codes.len()];
    let signs = [0, if turn % 4 == 3 { 0 } else { encoding.sign_bit() }];
    let zeros_in_8 = [0, 1, 7][turn % 3];
    let mut row: Vec<u32> = (0..k)
        .map(|_| {
            let magnitude = if random.below(8) < zeros_in_8 {
                0
            } else {
                codes.start + random.below(codes.len())
            };
            magnitude as u32 | random.pick(&signs)
        })
        .collect();
    if is_last {
        row[random.below(k)] =
            random.pick(&[encoding.max_finite + 1, encoding.nan]) | random.pick(&signs);
    }
    row
}

fn scale(random: &mut Random, dtype: DType, turn: usize) -> u32 {
    match (dtype, turn) {
        (DType::U8, 0) => random.pick(&[0, 1, 2, 30]),
        (DType::U8, 1) => random.pick(&[200, 254]),
        (DType::U8, 2) => random.pick(&[127, 255]),
        (DType::U8, _) => 120 + random.below(16) as u32,
        _ => random.in_binades(-4, 4).to_bits(),
    }
}

fn start(random: &mut Random) -> u32 {
    match random.below(4) {
        0 => random.pick(&[0, 0x8000_0000, 1, 0x807F_FFFF, 0x7F7F_FFFF, 0xFF80_0000, 0x7FC0_0000]),
        _ => random.in_binades(-20, 20).to_bits(),
    }
}

pub(super) fn upload(
    backend: &dyn Backend,
    dtype: DType,
    elements: impl Iterator<Item = u32>,
) -> Result<Buffer> {
    let bytes: Vec<u8> =
        elements.flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size())).collect();
    crate::upload(backend, &bytes)
}

impl Product {
    fn new(
        random: &mut Random,
        trial: Trial,
        accumulate: Accumulate,
        mode: Mode,
        patterns: [usize; 2],
        k: usize,
    ) -> Self {
        let types = trial.kernel.types();
        let values = [0, 1].map(|side| {
            let is_last = |row: usize| (row + 1).is_multiple_of(PERIODS[side]);
            (0..patterns[side])
                .map(|row| values(random, types[side], row, is_last(row), k))
                .collect()
        });
        let scales = [0, 1].map(|side| {
            let Some((dtype, span)) = mode.scales else { return Vec::new() };
            let mut rows: Vec<Vec<u32>> = Vec::new();
            for row in 0..patterns[side] {
                let own = (0..k.div_ceil(span)).map(|_| scale(random, dtype, row)).collect();
                let shares = mode.in_squares && side == 1 && row % PERIODS[side] > 0;
                rows.push(if shares { rows[row - 1].clone() } else { own });
            }
            rows
        });
        let c = trial.with_c.then(|| {
            (0..patterns[0]).map(|_| (0..patterns[1]).map(|_| start(random)).collect()).collect()
        });
        Self { types, accumulate, mode, values, scales, c }
    }

    /// f32 scales are left, since they never enter the tensor cores.
    fn confine(&mut self, random: &mut Random, classes: Classes) {
        let values = self.values.iter_mut().zip(self.types);
        let has_e8m0 = matches!(self.mode.scales, Some((DType::U8, _)));
        let scales = self.scales.iter_mut().filter(|_| has_e8m0).map(|rows| (rows, DType::U8));
        for (rows, dtype) in values.chain(scales).chain(self.c.iter_mut().map(|c| (c, DType::F32)))
        {
            for bits in rows.iter_mut().flatten() {
                *bits = classes.confine(random, dtype, *bits);
            }
        }
    }

    fn inputs_of(&self, [row, col]: [usize; 2]) -> Vec<(&'static str, Vec<u32>)> {
        let inputs = [
            ("a", self.values[0].get(row).cloned()),
            ("b", self.values[1].get(col).cloned()),
            ("scale_a", self.scales[0].get(row).cloned()),
            ("scale_b", self.scales[1].get(col).cloned()),
            ("c", self.c.as_ref().map(|c| vec![c[row][col]])),
        ];
        inputs.into_iter().filter_map(|(name, bits)| Some((name, bits?))).collect()
    }

    /// The f32 product of these `rows` of A and of B, in which `per_scale` rows of B share a scale.
    fn run(
        &self,
        backend: &dyn Backend,
        rows: &[Vec<usize>; 2],
        per_scale: usize,
        multiply: impl FnOnce(Gemm<'_>) -> Result<()>,
    ) -> Result<Buffer> {
        let gather = |dtype, patterns: &[Vec<u32>], side: usize, step: usize| {
            upload(
                backend,
                dtype,
                rows[side].iter().step_by(step).flat_map(|&row| patterns[row].iter().copied()),
            )
        };
        let block_rows = [1, per_scale];
        let load = |side: usize| {
            let scales = self
                .mode
                .scales
                .map(|(dtype, _)| gather(dtype, &self.scales[side], side, block_rows[side]));
            Result::<_>::Ok((
                gather(self.types[side], &self.values[side], side, 1)?,
                scales.transpose()?,
            ))
        };
        let buffers = [load(0)?, load(1)?];
        let [a, b] = [0, 1].map(|side| GemmOperand {
            values: buffers[side].0.input(self.types[side]),
            transposed: false,
            batched: false,
            block: self
                .mode
                .scales
                .map_or(Block::Tensor, |(_, span)| Block::Tile(block_rows[side], span)),
            scale: self
                .mode
                .scales
                .zip(buffers[side].1.as_ref())
                .map(|((dtype, _), scale)| scale.input(dtype)),
            scale_batched: false,
        });
        let c = self.c.as_ref().map(|c| {
            upload(
                backend,
                DType::F32,
                rows[0].iter().flat_map(|&row| rows[1].iter().map(move |&col| c[row][col])),
            )
        });
        let (c, m, n) = (c.transpose()?, rows[0].len(), rows[1].len());
        // Not left as it is: it may be the very memory that an earlier trial filled with these results.
        let mut out = upload(backend, DType::F32, std::iter::repeat_n(0xA5A5_A5A5, m * n))?;
        multiply(op::Gemm {
            batch: 1,
            m,
            n,
            k: self.values[0][0].len(),
            a,
            b,
            bias: None,
            accumulate: self.accumulate,
            fast: self.mode.fast,
            c: c.as_ref().map(|c| c.input(DType::F32)),
            split_k: 1,
            out: out.output(DType::F32),
        })?;
        Ok(out)
    }
}
