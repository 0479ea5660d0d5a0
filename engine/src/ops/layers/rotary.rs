//! Rotary position embeddings.

use samebits_core::op::{FLOATS, ensure_dtype};
use samebits_core::{Error, Function, Result, ensure, host};

use crate::ops::copy::Strided;
use crate::ops::terms::{Terms, dense};
use crate::{Device, Tensor, math};

/// The turns of rotary positions. Element i of a head pairs with element i + size/2, and at position p
/// the pair turns by p · base^(-2i/size). Of a head that is longer than that size, the rest stays as it is.
#[derive(Debug, Clone)]
pub struct Rotary {
    /// Both are [positions, size/2].
    cos: Tensor,
    sin: Tensor,
}

/// The turns of some tokens: a table with a row for each.
#[derive(Debug, Clone)]
pub struct Turns(Rotary);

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
}

impl Turns {
    /// Those of tokens at these `positions`.
    pub fn new(table: &Rotary, positions: &[i64]) -> Result<Self> {
        let [rows, half] = table.cos.as_matrix();
        if let Some(position) = positions.iter().find(|&&position| position as u64 >= rows as u64) {
            return Err(Error::Shape(format!(
                "the rotary table has {rows} positions for heads of {}, and a token is at position {position}",
                2 * half
            )));
        }
        let indices = table.cos.device().tensor(positions, &[positions.len()])?;
        let [cos, sin] = [&table.cos, &table.sin].map(|table| table.gather(0, &indices).eval());
        Ok(Self(Rotary { cos: cos?, sin: sin? }))
    }

    /// `x`, of [tokens..., heads, size], turned forward (`sign` 1) or back (-1). Turning back is the gradient.
    pub fn turn(&self, x: &Tensor, sign: f32) -> Result<Tensor> {
        let (Rotary { cos, sin }, [lines, size]) = (&self.0, x.as_matrix());
        let [tokens, half] = cos.as_matrix();
        ensure_dtype("rotary", "the input", x.dtype(), FLOATS)?;
        if x.is_empty() {
            return Ok(x.clone());
        }
        ensure!(
            2 * half <= size && lines.is_multiple_of(tokens),
            Shape,
            "the rotary table is for {tokens} tokens with heads of {}, and the input is {:?}",
            2 * half,
            x.shape()
        );
        let (mut out, heads) = (x.device().empty(x.dtype(), x.shape())?, lines / tokens);
        let from = |offset| Strided { offset, ..dense([1, tokens, heads, size]) };
        let table = Strided { offset: 0, strides: [0, half, 0, 1] };
        for (own, other, sign) in [(0, half, -sign), (half, 0, sign)] {
            Terms::over(x.device(), Function::Rotate, [1, tokens, heads, half])
                .laid(x, from(own))
                .laid(cos, table)
                .laid(x, from(other))
                .laid(sin, table)
                .constants([sign])
                .store_in(&mut out, from(own))?;
        }
        if 2 * half < size {
            out.copy_box([1, tokens, heads, size - 2 * half], from(2 * half), x, from(2 * half))?;
        }
        Ok(out)
    }
}
