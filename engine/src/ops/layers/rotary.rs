//! Rotary position embeddings.

use std::sync::{Arc, Mutex};

use samebits_core::op::{FLOATS, ensure_dtype};
use samebits_core::{Error, Function, Result, ensure, host};

use crate::ops::copy::Strided;
use crate::ops::terms::Terms;
use crate::tensor::Layout;
use crate::{Device, Tensor, math};

/// The turns of rotary positions. Element i of a head pairs with element i + size/2, and at position p
/// the pair turns by p · base^(-2i/size). Of a head that is longer than that size, the rest stays as it is.
#[derive(Debug, Clone)]
pub struct Rotary {
    /// [positions, 3, size/2]: cos, sin and -sin.
    table: Tensor,
    latest: Arc<Mutex<Option<Remembered>>>,
}

/// Some positions, and their turns.
type Remembered = (Vec<i64>, Turns);

/// The turns of some tokens, as [tokens, 4, size/2]: cos, sin, -sin and cos.
#[derive(Debug, Clone)]
pub struct Turns(Tensor);

/// Where a position's part of the table has those four.
const PLANES: [i64; 4] = [0, 1, 2, 0];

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
        [positions, half]: [usize; 2],
        angles: impl Fn(usize) -> A,
    ) -> Result<Self> {
        let mut table = host::zeroed::<f32>(positions.saturating_mul(half).saturating_mul(3))?;
        for pair in 0..half.min(table.len()) {
            let angle = angles(pair);
            for position in 0..positions {
                let (sine, cosine) = math::sin_cos(angle(position));
                for (plane, value) in [cosine, sine, -sine].into_iter().enumerate() {
                    table[(3 * position + plane) * half + pair] = value as f32;
                }
            }
        }
        Ok(Self { table: device.tensor(&table, &[positions, 3, half])?, latest: Arc::default() })
    }

    /// [`Turns::new`], remembered until other positions come: every layer of a model asks for the same.
    pub(crate) fn turns(&self, positions: Vec<i64>) -> Result<Turns> {
        // It never waits for the lock, which a fork may have left held.
        let Ok(mut latest) = self.latest.try_lock() else { return Turns::new(self, &positions) };
        let turns = match latest.take() {
            Some((same, turns)) if same == positions => turns,
            _ => Turns::new(self, &positions)?,
        };
        Ok(latest.insert((positions, turns)).1.clone())
    }
}

impl Turns {
    /// Those of tokens at these `positions`.
    pub fn new(Rotary { table, .. }: &Rotary, positions: &[i64]) -> Result<Self> {
        let (rows, half) = (table.shape()[0], table.shape()[2]);
        if let Some(position) = positions.iter().find(|&&position| position as u64 >= rows as u64) {
            return Err(Error::Shape(format!(
                "the rotary table has {rows} positions for heads of {}, and a token is at position {position}",
                2 * half
            )));
        }
        let lines = positions.iter().flat_map(|position| PLANES.map(|it| 3 * position + it));
        Self::of_lines(
            table,
            &table.device().tensor(&Vec::from_iter(lines), &[4 * positions.len()])?,
        )
    }

    /// The same, with each position less its `I64` in `skipped`, and at least 0. One that the table lacks is the
    /// error of a later call.
    pub fn after(
        Rotary { table, .. }: &Rotary,
        positions: &Tensor,
        skipped: &Tensor,
    ) -> Result<Self> {
        let (device, shape) = (table.device(), [positions.len(), 1]);
        let positions = (positions.reshape(&shape)? - skipped.reshape(&shape)?).maximum(0);
        let lines = (positions * 3 + device.tensor(&PLANES, &[4])?).eval()?;
        Self::of_lines(table, &lines.reshape(&[lines.len()])?)
    }

    fn of_lines(table: &Tensor, lines: &Tensor) -> Result<Self> {
        let (rows, half) = (table.shape()[0], table.shape()[2]);
        let turns = table.reshape(&[3 * rows, half])?.gather(0, lines).eval()?;
        turns.reshape(&[lines.len() / 4, 4, half]).map(Self)
    }

    /// `x`, of [tokens..., heads, size], turned forward (`sign` 1) or back (-1). Turning back is the gradient.
    pub fn turn(&self, x: &Tensor, sign: f32) -> Result<Tensor> {
        let ([lines, size], tokens, half) = (x.as_matrix(), self.0.shape()[0], self.0.shape()[2]);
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
        // A view is read where it lies, if the elements of a head are neighbours.
        let x = x.reshape(&[tokens, heads, size])?;
        let x = if x.strides()[2] == 1 { x } else { x.contiguous()? };
        let (memory, Layout { strides, offset, .. }) =
            (x.viewed(Layout::dense(&[x.storage().len])), x.layout());
        let from =
            |first| Strided { offset: offset + first, strides: [strides[0], strides[1], 0, 1] };
        // Both halves of the result are sums over both halves of `x`, with these planes as their factors.
        let [of_first, of_second] = if sign < 0.0 { [[0, 2], [1, 3]] } else { [[0, 1], [2, 3]] };
        let planes = |[low, high]: [usize; 2]| Strided {
            offset: low * half,
            strides: [4 * half, 0, (high - low) * half, 1],
        };
        let to = |offset| Strided { offset, strides: [heads * size, size, half, 1] };
        Terms::over(x.device(), Function::Rotate, [tokens, heads, 2, half])
            .laid(&memory, from(0))
            .laid(&self.0, planes(of_first))
            .laid(&memory, from(half))
            .laid(&self.0, planes(of_second))
            .constants([1.0])
            .store_in(&mut out, to(0))?;
        if 2 * half < size {
            out.copy_box(
                [tokens, heads, 1, size - 2 * half],
                to(2 * half),
                &memory,
                from(2 * half),
            )?;
        }
        Ok(out)
    }
}
