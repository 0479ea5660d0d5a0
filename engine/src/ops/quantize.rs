//! Block scaling.

use samebits_core::op::{self, SCALES, ScaleSource, Scaling, ensure_dtype};
use samebits_core::{Block, DType, Format, Result, ScaleRule, Tiling, ensure};

use crate::Tensor;
use crate::device::Internals;
use crate::setters::setters;

/// How to quantize. By default: E4M3, one f32 scale for the whole tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Scheme {
    /// The format of the codes.
    pub format: Format,
    /// The elements that share a scale.
    pub block: Block,
    /// How a block's amax becomes its scale.
    pub scale_rule: ScaleRule,
}

setters!(Scheme { format: Format, block: Block, scale_rule: ScaleRule });

impl Scheme {
    /// MXFP8 as TransformerEngine has it: E4M3, blocks of 1x32, E8M0 scales rounded up.
    pub const MXFP8: Self = Self::new(Format::E4m3, Block::Tile(1, 32), ScaleRule::E8m0Ceil);

    /// Any scheme.
    pub const fn new(format: Format, block: Block, scale_rule: ScaleRule) -> Self {
        Self { format, block, scale_rule }
    }
}

/// FP8 codes, and the scales that dequantize them.
#[derive(Debug, Clone)]
pub struct Quantized {
    codes: Tensor,
    scale: Tensor,
    block: Block,
}

impl Quantized {
    /// Joins FP8 `codes` to their compact grid of `F32` or E8M0 (`U8`) scales.
    pub fn new(codes: Tensor, scale: Tensor, block: Block) -> Result<Self> {
        let dtype = codes.dtype();
        ensure!(matches!(dtype, DType::Fp8(_)), Type, "the codes are {dtype}; expected FP8");
        let scale = as_grid("the scale", &scale, &codes, block)?;
        Ok(Self { codes, scale, block })
    }

    /// The codes, in the shape of the tensor that was quantized.
    pub fn codes(&self) -> &Tensor {
        &self.codes
    }

    /// The scales, as a row-major grid with one for each block.
    pub fn scale(&self) -> &Tensor {
        &self.scale
    }

    /// The elements that share a scale.
    pub fn block(&self) -> Block {
        self.block
    }

    /// A copy with codes and scales transposed, after leading dimensions have flattened into rows.
    /// GEMM needs no such copy: see [`Quantized::t`].
    pub fn transpose(&self) -> Result<Self> {
        Ok(Self {
            codes: self.codes.reshape(&self.codes.as_matrix())?.transpose()?.contiguous()?,
            scale: self.scale.transpose()?.contiguous()?,
            block: self.block.transposed(),
        })
    }
}

fn tiling(x: &Tensor, block: Block) -> Result<Tiling> {
    let [rows, cols] = x.as_matrix();
    Tiling::new(block, rows, cols)
}

/// Whether `scale` is `grid`. Checkpoints also write a whole tensor's scale as [] or [1].
pub(crate) fn is_grid(scale: &Tensor, block: Block, grid: [usize; 2]) -> bool {
    scale.shape() == grid || (block == Block::Tensor && matches!(scale.shape(), [] | [1]))
}

fn as_grid(name: &str, scale: &Tensor, x: &Tensor, block: Block) -> Result<Tensor> {
    let grid = tiling(x, block)?.grid();
    ensure_dtype("block scaling", name, scale.dtype(), SCALES)?;
    ensure!(
        is_grid(scale, block, grid),
        Shape,
        "{name} is {:?}, but block {block} over {:?} needs {grid:?}",
        scale.shape(),
        x.shape()
    );
    scale.reshape(&grid)
}

/// The largest magnitude in each block, as an f32 grid. NaN is skipped, and Inf counts.
pub fn amax(x: &Tensor, block: Block) -> Result<Tensor> {
    shard_amax(x, 0, tiling(x, block)?)
}

pub(crate) fn shard_amax(x: &Tensor, start: usize, tiling: Tiling) -> Result<Tensor> {
    let device = x.device();
    let mut out = device.empty(DType::F32, &tiling.grid())?;
    device.backend().amax(device.check(op::Amax {
        x: x.input()?,
        start,
        tiling,
        out: out.output()?,
    })?)?;
    Ok(out)
}

/// The stored scale for each element of `amax`.
pub fn scales(amax: &Tensor, format: Format, rule: ScaleRule) -> Result<Tensor> {
    derive(amax, ScaleSource::Amax(format, rule), rule.scale_dtype())
}

fn derive(x: &Tensor, source: ScaleSource, dtype: DType) -> Result<Tensor> {
    let device = x.device();
    let mut out = device.empty(dtype, x.shape())?;
    device.backend().scales(device.check(op::Scales {
        x: x.input()?,
        source,
        out: out.output()?,
    })?)?;
    Ok(out)
}

/// Quantizes f32, bf16 or f16 values, with a scale from each block's own amax.
pub fn quantize(x: &Tensor, scheme: Scheme) -> Result<Quantized> {
    let Scheme { format, block, scale_rule: rule } = scheme;
    let tiling = tiling(x, block)?;
    let mut scale = x.device().empty(rule.scale_dtype(), &tiling.grid())?;
    let codes =
        shard_codes(x, 0, tiling, format, Scaling::Derived { rule, scale: scale.output()? })?;
    Ok(Quantized { codes, scale, block })
}

/// The rowwise and the columnwise copy that training needs: `x` under the scheme's block and under
/// that block transposed. Both keep the layout of `x`, and share memory if the block is square.
pub fn quantize_both(x: &Tensor, scheme: Scheme) -> Result<(Quantized, Quantized)> {
    let (rowwise, block) = (quantize(x, scheme)?, scheme.block.transposed());
    let columnwise = if block == scheme.block {
        rowwise.clone()
    } else {
        quantize(x, Scheme { block, ..scheme })?
    };
    Ok((rowwise, columnwise))
}

/// Quantizes with given scales, as delayed scaling does.
///
/// `given` has one value a block: the `F32` multiplier, whose reciprocal becomes the stored scale,
/// or the E8M0 (`U8`) scale itself. `amax` is one f32, and is raised to max |x|.
pub fn quantize_with(
    x: &Tensor,
    format: Format,
    block: Block,
    given: &Tensor,
    amax: Option<&mut Tensor>,
) -> Result<Quantized> {
    let given = as_grid("the given scale", given, x, block)?;
    let scale = stored_scale(&given)?;
    let scaling =
        Scaling::Given { factors: given.input()?, amax: amax.map(Tensor::output).transpose()? };
    let codes = shard_codes(x, 0, tiling(x, block)?, format, scaling)?;
    Ok(Quantized { codes, scale, block })
}

/// The scale that undoes each f32 multiplier. An E8M0 scale is its own.
pub(crate) fn stored_scale(given: &Tensor) -> Result<Tensor> {
    match given.dtype() {
        DType::F32 => derive(given, ScaleSource::Multiplier, DType::F32),
        _ => Ok(given.clone()),
    }
}

pub(crate) fn shard_codes(
    x: &Tensor,
    start: usize,
    tiling: Tiling,
    format: Format,
    scaling: Scaling<'_>,
) -> Result<Tensor> {
    let device = x.device();
    let mut codes = device.empty(format.into(), x.shape())?;
    let op = op::Quantize { x: x.input()?, start, tiling, format, scaling, codes: codes.output()? };
    device.backend().quantize(device.check(op)?)?;
    Ok(codes)
}

/// Each code's value times its scale, as f32, bf16 or f16.
pub fn dequantize(quantized: &Quantized, out: DType) -> Result<Tensor> {
    let Quantized { codes, scale, block } = quantized;
    let (device, tiling) = (codes.device(), tiling(codes, *block)?);
    let mut values = device.empty(out, codes.shape())?;
    let op = op::Dequantize {
        codes: codes.input()?,
        tiling,
        scale: scale.input()?,
        out: values.output()?,
    };
    device.backend().dequantize(device.check(op)?)?;
    Ok(values)
}
