//! D = alpha · scales · Aᵀ · B + beta · C, under cuBLASLt's rules for FP8.
//!
//! On sm_90 the sum is the one that the real library has been measured to take. On other chips it is a
//! plain one in f64.

use super::objects::{Layout, Object, find};
use super::{Outcome, Status, hopper};
use crate::driver::{Context, Handle, Span, current, driver, span};
use crate::footprint::{Footprint, Touch};
use crate::numbers::{BF16, E4M3, E5M2, F16, F32, Format, Rounding};

const COMPUTE_32F: u32 = 68;
const NO_TRANSPOSE: u32 = 0;
const TRANSPOSE: u32 = 1;
const ALIGNMENT: u64 = 16;

/// From `cudaDataType_t`.
fn format_of(data_type: u32) -> Outcome<Format> {
    match data_type {
        0 => Ok(F32),
        2 => Ok(F16),
        14 => Ok(BF16),
        28 => Ok(E4M3),
        29 => Ok(E5M2),
        _ => Err(Status::NotSupported.because(format!("data type {data_type} is not emulated"))),
    }
}

/// Column-major.
#[derive(Clone, Copy, PartialEq)]
struct Matrix {
    format: Format,
    rows: usize,
    columns: usize,
    column_bytes: usize,
}

impl Matrix {
    fn new(handle: Handle) -> Outcome<Self> {
        let Layout { data_type, rows, columns, leading } = find(handle, "layout", |object| {
            if let Object::Layout(layout) = object { Some(*layout) } else { None }
        })?;
        let is_sized = [rows, columns, leading].iter().all(|size| (1..1 << 31).contains(size));
        Status::InvalidValue.unless(is_sized, "a dimension must be from 1 to 2^31 - 1")?;
        Status::InvalidValue.unless(leading >= rows, "a leading dimension is below the rows")?;
        let format = format_of(data_type)?;
        let bytes = |elements: u64| elements * u64::from(format.bits() / 8);
        Status::NotSupported.unless(
            bytes(rows).is_multiple_of(ALIGNMENT) && bytes(leading).is_multiple_of(ALIGNMENT),
            "with FP8, rows and leading dimensions must be multiples of 16 bytes",
        )?;
        let (rows, columns) = (rows as usize, columns as usize);
        Ok(Self { format, rows, columns, column_bytes: bytes(leading) as usize })
    }

    fn element_bytes(self) -> usize {
        self.format.bits() as usize / 8
    }

    /// From its first byte to its last.
    fn bytes(self) -> usize {
        (self.columns - 1) * self.column_bytes + self.rows * self.element_bytes()
    }

    fn locate(self, context: &Context, address: u64) -> Outcome<Span> {
        let is_aligned = address.is_multiple_of(ALIGNMENT);
        Status::NotSupported
            .unless(is_aligned, "with FP8, a matrix must be aligned to 16 bytes")?;
        span(context, address, self.bytes()).map_err(|_| Status::ExecutionFailed)
    }

    /// The offset of each element, column by column.
    fn offsets(self) -> impl Iterator<Item = usize> {
        (0..self.columns).flat_map(move |column| {
            (0..self.rows).map(move |row| column * self.column_bytes + row * self.element_bytes())
        })
    }

    fn read(self, context: &Context, address: u64) -> Outcome<Vec<u32>> {
        let span = self.locate(context, address)?;
        let code = |offset| {
            let mut bytes = [0; 4];
            // SAFETY: the span holds every element, and none is longer than `bytes`.
            unsafe { span.start.add(offset).copy_to(bytes.as_mut_ptr(), self.element_bytes()) };
            u32::from_le_bytes(bytes)
        };
        Ok(self.offsets().map(code).collect())
    }

    fn value(self, code: u32) -> f64 {
        if self.format == F32 { f32::from_bits(code) } else { self.format.widen(code) }.into()
    }
}

fn read_scale(context: &Context, address: u64) -> Outcome<f32> {
    if address == 0 {
        return Ok(1.0);
    }
    Status::InvalidValue.unless(address.is_multiple_of(4), "a scale is misaligned")?;
    let span = span(context, address, size_of::<f32>()).map_err(|_| Status::ExecutionFailed)?;
    // SAFETY: the span holds four bytes, and any bytes are an f32.
    Ok(unsafe { span.start.cast::<f32>().read_unaligned() })
}

pub struct Product {
    /// A, B, C and D.
    matrices: [Matrix; 4],
    scales: [u64; 2],
    is_fast: bool,
}

impl Product {
    pub fn new(library: Handle, description: Handle, [a, b, c, d]: [Handle; 4]) -> Outcome<Self> {
        find(library, "library handle", |object| matches!(object, Object::Library).then_some(()))?;
        let description = find(description, "description", |object| {
            if let Object::Description(description) = object { Some(*description) } else { None }
        })?;
        let context = current()
            .map_err(|_| Status::NotInitialized.because("no usable context is current"))?;
        let require = |holds, rule| Status::NotSupported.unless(holds, rule);
        require(context.chip.sm >= 89, "FP8 needs compute capability 8.9")?;
        require(
            description.operations == [TRANSPOSE, NO_TRANSPOSE],
            "with FP8, A must be transposed and B must not be",
        )?;
        require(
            description.compute_type == COMPUTE_32F && format_of(description.scale_type)? == F32,
            "with FP8, the compute type and the scale type must be 32F",
        )?;
        let [a, b, c, d] = [Matrix::new(a)?, Matrix::new(b)?, Matrix::new(c)?, Matrix::new(d)?];
        require(
            matches!((a.format, b.format), (E4M3, E4M3 | E5M2) | (E5M2, E4M3)),
            "A and B must be FP8, and not both E5M2",
        )?;
        require(
            c.format == d.format && d.format.bits() > 8,
            "C and D must be of one type; only f32, f16 and bf16 are emulated",
        )?;
        let fits = |out: Matrix| (out.rows, out.columns) == (a.columns, b.columns);
        Status::InvalidValue
            .unless(a.rows == b.rows && fits(c) && fits(d), "the matrices' shapes disagree")?;
        Ok(Self {
            matrices: [a, b, c, d],
            scales: description.scales,
            is_fast: description.is_fast,
        })
    }

    pub fn run(
        &self,
        context: &Context,
        alpha: f32,
        beta: f32,
        addresses: [u64; 4],
    ) -> Outcome<Footprint> {
        let read = |index: usize| self.matrices[index].read(context, addresses[index]);
        let (a, b, c) = (read(0)?, read(1)?, (beta != 0.0).then(|| read(2)).transpose()?);
        let [a_scale, b_scale] = self.scales.map(|address| read_scale(context, address));
        let (factor, [of_a, of_b, _, d]) =
            (f64::from(alpha * (a_scale? * b_scale?)), self.matrices);
        let (depth, span) = (of_a.rows, d.locate(context, addresses[3])?);
        let results: Vec<f64> = match context.chip.fp8_adder.filter(|_| context.chip.sm == 90) {
            Some(adder) => {
                let adder = driver().map_or(adder, |driver| driver.config.adder(adder));
                let operands = [(of_a.format, &a[..]), (of_b.format, &b[..])];
                let sums = hopper::sums(adder, operands, depth, self.is_fast).into_iter();
                sums.map(|sum| f64::from((factor * f64::from(sum)) as f32)).collect()
            }
            None => {
                let pairs = b.chunks(depth).flat_map(|b| a.chunks(depth).map(move |a| (a, b)));
                let product = |(&a, &b)| of_a.value(a) * of_b.value(b);
                pairs.map(|(a, b)| factor * a.iter().zip(b).map(product).sum::<f64>()).collect()
            }
        };
        for (index, (result, offset)) in results.into_iter().zip(d.offsets()).enumerate() {
            let old = c.as_ref().map_or(0.0, |c| f64::from(beta) * d.value(c[index]));
            let bytes = d.format.round_f64(result + old, Rounding::NearestEven).to_le_bytes();
            // SAFETY: the span holds every element, and none is longer than `bytes`.
            unsafe { span.start.add(offset).copy_from(bytes.as_ptr(), d.element_bytes()) };
        }
        let touches =
            [Some(Touch::Read), Some(Touch::Read), c.map(|_| Touch::Read), Some(Touch::Write)];
        let matrices = (0..4).filter_map(|index| {
            Some((touches[index]?, addresses[index], self.matrices[index].bytes()))
        });
        let scales = self.scales.into_iter().filter(|&address| address != 0);
        let parts = matrices.chain(scales.map(|address| (Touch::Read, address, size_of::<f32>())));
        Ok(parts.fold(Footprint::default(), |all, (touch, at, bytes)| {
            all.with(touch, at, bytes as u64)
        }))
    }
}
