//! The scale layouts of NVIDIA's libraries, as conversions of the compact grid.

use samebits_core::op::{SCALES, ensure_dtype};
use samebits_core::{Block, Error, Result, ensure, named_enum};

use super::copy::Strided;
use crate::Tensor;

named_enum! {
    /// An arrangement of a scale grid. Padding is zero bits.
    pub enum ScaleLayout as "layout" {
        /// As TransformerEngine stores it, for blocks 1x32, 32x1, 1x128, 128x1 and 128x128.
        Padded = "padded",
        /// As cuBLASLt reads it, for blocks 1x32 and 32x1. It has the padded layout's shape.
        Swizzled = "swizzled",
    }
}

/// The swizzle works on tiles of 128 unblocked positions by 4 blocks.
const TILE: [usize; 2] = [128, 4];

/// A grid, perhaps transposed, in the corner of a larger matrix.
struct Placement {
    transposed: bool,
    matrix: [usize; 2],
    /// The shape that the layout is known by.
    shape: [usize; 2],
}

fn flipped([rows, cols]: [usize; 2], flip: bool) -> [usize; 2] {
    if flip { [cols, rows] } else { [rows, cols] }
}

impl ScaleLayout {
    fn placement(self, block: Block, grid: [usize; 2]) -> Result<Placement> {
        let (transposed, multiples) = match (self, block) {
            (_, Block::Tile(1, 32)) => (false, TILE),
            (Self::Swizzled, Block::Tile(32, 1)) => (true, TILE),
            (Self::Padded, Block::Tile(32, 1)) => (false, flipped(TILE, true)),
            (Self::Padded, Block::Tile(1, 128)) => (true, [1, 4]),
            (Self::Padded, Block::Tile(128, 1 | 128)) => (false, [1, 4]),
            _ => {
                let more = if self == Self::Padded { ", 1x128, 128x1 and 128x128" } else { "" };
                return Err(Error::Option(format!(
                    "block {block} has no {self} layout; those that do are 1x32, 32x1{more}"
                )));
            }
        };
        let [rows, cols] = flipped(grid, transposed);
        let pad = |len: usize, multiple| len.checked_next_multiple_of(multiple).unwrap_or(len);
        let matrix = [pad(rows, multiples[0]), pad(cols, multiples[1])];
        let shape = flipped(matrix, transposed && self == Self::Swizzled);
        Ok(Placement { transposed, matrix, shape })
    }

    /// The shape of a compact `grid` of `block` scales in this layout.
    pub fn shape(self, block: Block, grid: [usize; 2]) -> Result<[usize; 2]> {
        Ok(self.placement(block, grid)?.shape)
    }

    /// A compact grid of `block` scales, in this layout.
    pub fn arrange(self, scale: &Tensor, block: Block) -> Result<Tensor> {
        ensure_dtype("scale layout", "the scale", scale.dtype(), SCALES)?;
        let grid = scale.shape().try_into().map_err(|_| {
            Error::Shape(format!(
                "the scale is {:?}; expected a grid of two dimensions",
                scale.shape()
            ))
        })?;
        let Placement { transposed, matrix, shape } = self.placement(block, grid)?;
        let mut padded = scale.device().zeros(scale.dtype(), &matrix)?;
        let ([rows, cols], [down, across]) =
            (flipped(grid, transposed), flipped([grid[1], 1], transposed));
        let from = Strided { offset: 0, strides: [0, 0, down, across] };
        padded.copy_box([1, 1, rows, cols], Strided::rows(0, matrix[1]), scale, from)?;
        if self == Self::Swizzled {
            swizzle(&padded, matrix, false)?.reshape(&shape)
        } else {
            Ok(padded)
        }
    }

    /// The inverse of [`ScaleLayout::arrange`]: the compact `grid` that `arranged` holds.
    pub fn compact(self, arranged: &Tensor, block: Block, grid: [usize; 2]) -> Result<Tensor> {
        ensure_dtype("scale layout", "the scale", arranged.dtype(), SCALES)?;
        let Placement { transposed, matrix, shape, .. } = self.placement(block, grid)?;
        ensure!(
            arranged.shape() == shape,
            Shape,
            "the scale is {:?}, but the {self} layout of a {block} grid {grid:?} is {shape:?}",
            arranged.shape()
        );
        let padded = if self == Self::Swizzled {
            swizzle(arranged, matrix, true)?
        } else {
            arranged.clone()
        };
        corner(&padded, grid, flipped([matrix[1], 1], transposed))
    }
}

/// A compact copy of the `grid` that starts `padded` and has the given strides there.
pub(crate) fn corner(
    padded: &Tensor,
    grid: [usize; 2],
    [down, across]: [usize; 2],
) -> Result<Tensor> {
    let mut compact = padded.device().empty(padded.dtype(), &grid)?;
    let from = Strided { offset: 0, strides: [0, 0, down, across] };
    compact.copy_box([1, 1, grid[0], grid[1]], Strided::rows(0, grid[1]), padded, from)?;
    Ok(compact)
}

/// Element (i, j) of a matrix J wide goes to ((i/128)·(J/4) + j/4)·512 + (i%32)·16 + (i%128/32)·4 + j%4.
fn swizzle(source: &Tensor, [rows, cols]: [usize; 2], undo: bool) -> Result<Tensor> {
    let mut out = source.device().empty(source.dtype(), &[rows, cols])?;
    // The axes are i/128, j/4, i%32 and j%4. The fifth, i%128/32, is this loop.
    for quarter in 0..4 {
        let mut shape = [rows / 128, cols / 4, 32, 4];
        let mut plain = Strided { offset: quarter * 32 * cols, strides: [128 * cols, 4, cols, 1] };
        let mut swizzled = Strided { offset: quarter * 4, strides: [128 * cols, 512, 16, 1] };
        if undo {
            // A copy walks its output in order.
            for axes in [&mut shape, &mut plain.strides, &mut swizzled.strides] {
                axes.swap(1, 2);
            }
            out.copy_box(shape, plain, source, swizzled)?;
        } else {
            out.copy_box(shape, swizzled, source, plain)?;
        }
    }
    Ok(out)
}
