//! Rotary position embeddings.

use samebits_core::{DType, Function, Result, ensure, host};

use crate::ops::copy::Strided;
use crate::ops::terms::{Terms, dense};
use crate::{Device, Tensor, math};

/// The turns of rotary positions. Element i of a head pairs with element i + size/2, and at position p
/// the pair turns by p · base^(-2i/size).
#[derive(Debug, Clone)]
pub struct Rotary {
    /// Both are [positions, size/2].
    cos: Tensor,
    sin: Tensor,
}

/// Heads in a tensor, over a box whose last axis is the elements of a head.
pub(crate) struct Heads<'a> {
    pub shape: [usize; 4],
    /// The axis that counts positions.
    pub position_axis: usize,
    pub tensor: &'a Tensor,
    pub at: Strided,
}

/// `x`, of [positions, batch, heads, size], turned forward (`sign` 1) or back (-1), as `dtype`.
pub fn turned(
    table: &Rotary,
    x: &Tensor,
    shape: [usize; 4],
    sign: f32,
    dtype: DType,
) -> Result<Tensor> {
    let (mut out, at) = (x.device().empty(dtype, &shape)?, dense(shape));
    table.turn(&Heads { shape, position_axis: 0, tensor: x, at }, sign, &mut out, at).map(|()| out)
}

impl Rotary {
    /// For sequences of up to `positions`. The usual `base` is 10,000.
    pub fn new(device: &Device, head_size: usize, positions: usize, base: f64) -> Result<Self> {
        ensure!(
            head_size.is_multiple_of(2),
            Option,
            "rotary positions need an even head size, not {head_size}"
        );
        ensure!(
            base >= 1.0 && base.is_finite(),
            Option,
            "the rotary base is {base}; expected 1 or more"
        );
        let half = head_size / 2;
        Self::tabulate(device, [positions, half], |pair| {
            let frequency = math::exp(-math::ln(base) * pair as f64 / half as f64);
            move |position| position as f64 * frequency
        })
    }

    /// From angles of [positions, size], in which each row's second half repeats its first.
    pub fn from_angles(
        device: &Device,
        angles: &[f32],
        [positions, size]: [usize; 2],
    ) -> Result<Self> {
        let is_paired = |row: &[f32]| row[..size / 2] == row[size / 2..];
        ensure!(
            size > 0
                && angles.len() == positions.saturating_mul(size)
                && angles.chunks(size).all(is_paired),
            Option,
            "rotary angles must pair element i of a head with element i + size/2"
        );
        ensure!(
            angles.iter().all(|angle| (0.0..2e9).contains(angle)),
            Option,
            "rotary angles must lie from 0 to 2e9"
        );
        Self::tabulate(device, [positions, size / 2], |pair| {
            move |position| angles[position * size + pair].into()
        })
    }

    /// `angles` gives, for a pair, its angle at each position.
    fn tabulate<A: Fn(usize) -> f64>(
        device: &Device,
        shape @ [positions, half]: [usize; 2],
        angles: impl Fn(usize) -> A,
    ) -> Result<Self> {
        let len = positions.saturating_mul(half);
        let (mut cos, mut sin) = (host::zeroed::<f32>(len)?, host::zeroed::<f32>(len)?);
        for pair in 0..half.min(len) {
            let angle = angles(pair);
            for position in 0..positions {
                let (sine, cosine) = math::sin_cos(angle(position));
                (sin[position * half + pair], cos[position * half + pair]) =
                    (sine as f32, cosine as f32);
            }
        }
        Ok(Self { cos: device.tensor(&cos, &shape)?, sin: device.tensor(&sin, &shape)? })
    }

    pub(crate) fn ensure_covers(&self, positions: usize, head_size: usize) -> Result<()> {
        let [rows, half] = self.cos.as_matrix();
        ensure!(
            positions <= rows && head_size == 2 * half,
            Shape,
            "the rotary table has {rows} positions for heads of {}, and the input has {positions} for heads of {head_size}",
            2 * half
        );
        Ok(())
    }

    /// Writes the heads, turned forward (`sign` 1) or back (-1). Turning back is the gradient.
    pub(crate) fn turn(
        &self,
        heads: &Heads<'_>,
        sign: f32,
        out: &mut Tensor,
        to: Strided,
    ) -> Result<()> {
        let (mut shape, half) = (heads.shape, heads.shape[3] / 2);
        let mut table = Strided::rows(0, 0);
        (shape[3], table.strides[heads.position_axis]) = (half, half);
        let from = |at: Strided, skipped: usize| Strided { offset: at.offset + skipped, ..at };
        for (own, other, sign) in [(0, half, -sign), (half, 0, sign)] {
            Terms::over(heads.tensor.device(), Function::Rotate, shape)
                .laid(heads.tensor, from(heads.at, own))
                .laid(&self.cos, table)
                .laid(heads.tensor, from(heads.at, other))
                .laid(&self.sin, table)
                .constants([sign])
                .store_in(out, from(to, own))?;
        }
        Ok(())
    }
}
