//! Attention. Each SIMD lane is one query, so maxima and sums over keys need no shuffles, and keys and
//! values are read as they are stored. A tile of scores is therefore [keys, queries].

mod backward;
mod forward;
mod product;
mod tile;

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use samebits_core::op::{Scores, Sequence};
use samebits_core::{DType, Result, host};

pub(super) use self::backward::attend_back;
pub(super) use self::forward::attend;
use self::product::{Multiplier, SLACK};
use super::convert::Values;
use super::lines::Lines;
use super::{RUN, SimdLevel, TASK};
use crate::threads;

/// The queries in a vector. Rows that hold vectors are padded to a multiple of it.
const LANES: usize = 16;
/// How far ahead the rows of a head are fetched.
const ROWS_AHEAD: usize = 8;

/// Everything that the tasks of one call share.
struct Problem<'a> {
    level: Level,
    op: Scores<'a>,
    multiplier: Multiplier,
    q: Values<'a>,
    k: Values<'a>,
    v: Values<'a>,
    bias: Option<Values<'a>>,
}

/// f32 rows, which start on a cache line.
struct Matrix {
    values: Vec<f32>,
    start: usize,
    pitch: usize,
}

impl Matrix {
    fn zeros(rows: usize, pitch: usize) -> Result<Self> {
        let values = host::zeroed::<f32>((rows + 1) * pitch + SLACK + LANES)?;
        let start = LANES - values.as_ptr().addr() / size_of::<f32>() % LANES;
        Ok(Self { values, start, pitch })
    }

    /// With room for vectors. An odd number of cache lines spreads the rows over all sets.
    fn padded(rows: usize, cols: usize) -> Result<Self> {
        Self::zeros(rows, (cols.div_ceil(LANES) | 1) * LANES)
    }

    #[inline(always)]
    fn at(&self, row: usize, col: usize) -> &[f32] {
        &self.values[self.start + row * self.pitch + col..]
    }

    #[inline(always)]
    fn at_mut(&mut self, row: usize, col: usize) -> &mut [f32] {
        &mut self.values[self.start + row * self.pitch + col..]
    }

    /// Makes the rows of `source` its columns, and what follows them those up to a whole vector.
    fn turn(&mut self, level: Level, source: &Self, [count, len]: [usize; 2]) {
        let (bytes, stride) =
            (bytemuck::cast_slice(source.at(0, 0)), source.pitch * size_of::<f32>());
        let (lines, pitch) = (Lines { bytes, dtype: DType::F32, stride, count, len }, self.pitch);
        lines.turn(level, self.at_mut(0, 0), pitch);
    }

    fn column_into(&self, col: usize, out: &mut [f32]) {
        let column = self.at(0, col).iter().step_by(self.pitch);
        out.iter_mut().zip(column).for_each(|(out, value)| *out = *value);
    }

    fn is_finite(&self, level: Level) -> bool {
        let values = &self.values[..];
        dispatch!(level, _simd => values.iter().fold(true, |all, x| all & x.is_finite()))
    }

    /// Inf and NaN have made NaN of every weight that sees them, and must not meet the other weights.
    fn keep_finite(&mut self) {
        self.values.iter_mut().filter(|x| !x.is_finite()).for_each(|x| *x = 0.0);
    }
}

/// The keys and values of one group of one sequence.
struct Keys {
    /// NaN where the value is not finite, so that the score is NaN too.
    k: Matrix,
    /// A finite copy, unless they are finite.
    finite_k: Option<Matrix>,
    /// Finite.
    v: Matrix,
}

/// Each token's elements in an output.
type Tokens<'a> = Vec<&'a mut [f32]>;

impl<'a> Problem<'a> {
    fn new(simd: SimdLevel, op: Scores<'a>) -> Result<Self> {
        let level = simd.level;
        let [q, k, v] = [op.q, op.k, op.v].map(|input| Values::new(level, input));
        let bias = op.bias.map(|bias| Values::new(level, bias.values)).transpose()?;
        Ok(Self { level, op, multiplier: Multiplier::new(simd, &op), q: q?, k: k?, v: v?, bias })
    }

    /// Widens one head of these tokens, out of so many heads, into the rows of `out`.
    fn read(
        &self,
        x: &Values<'_>,
        (sequence, side, tokens): (&Sequence, usize, Range<usize>),
        [head, heads, size]: [usize; 3],
        out: &mut Matrix,
    ) {
        let step = self.op.steps[side];
        for (line, token) in tokens.enumerate() {
            let first = ((sequence.rows[side] + token * step) * heads + head) * size;
            // The rows lie too far apart for the processor to foresee them.
            x.lookahead(first + ROWS_AHEAD * step * heads * size)
                .fetch_bytes(size * x.element_size());
            x.widen(first, &mut out.at_mut(line, 0)[..size]);
        }
    }

    fn keys(&self, sequence: &Sequence, group: usize) -> Result<Keys> {
        let (len, sizes) = (sequence.lens[1], self.op.sizes);
        let (mut k, mut v) = (Matrix::zeros(len, sizes[0])?, Matrix::zeros(len, sizes[1])?);
        self.read(&self.k, (sequence, 1, 0..len), [group, self.op.groups, sizes[0]], &mut k);
        self.read(&self.v, (sequence, 1, 0..len), [group, self.op.groups, sizes[1]], &mut v);
        if !v.is_finite(self.level) {
            for key in
                (0..len).filter(|&key| v.at(key, 0)[..sizes[1]].iter().any(|x| !x.is_finite()))
            {
                k.at_mut(key, 0)[0] = f32::NAN;
            }
            v.keep_finite();
        }
        let finite_k = (!k.is_finite(self.level)).then(|| {
            let mut copy = Matrix { values: k.values.clone(), ..k };
            copy.keep_finite();
            copy
        });
        Ok(Keys { k, finite_k, v })
    }

    /// Does the tasks of each group of each sequence, with its keys. Only a few groups have theirs at once.
    fn each_task<T: Send, Tasks: IntoIterator<Item = T>>(
        &self,
        groups: impl Iterator<Item = Tasks>,
        work: impl Fn(&Keys, T) -> Result<()> + Sync,
    ) -> Result<()> {
        let (op, mut groups) = (&self.op, groups.enumerate().peekable());
        let longest = op.sequences.iter().map(|sequence| sequence.lens[1]).max().unwrap_or(0);
        let at_once = threads::count().max(TASK / (longest * op.sizes[0] + RUN));
        while groups.peek().is_some() {
            let (indices, tasks): (Vec<_>, Vec<_>) = groups.by_ref().take(at_once).unzip();
            let mut keys = Vec::from_iter(indices.iter().map(|_| None));
            threads::try_each(indices.into_iter().zip(&mut keys), |(index, keys)| {
                self.keys(&op.sequences[index / op.groups], index % op.groups)
                    .map(|it| *keys = Some(it))
            })?;
            let tasks = keys.iter().flatten().zip(tasks);
            let tasks =
                tasks.flat_map(|(keys, tasks)| tasks.into_iter().map(move |task| (keys, task)));
            threads::try_each(tasks, |(keys, task)| work(keys, task))?;
        }
        Ok(())
    }

    /// Deals an output of [rows, heads, `size`] out to each head of each sequence.
    fn deal<'o>(&self, out: &'o mut [f32], side: usize, size: usize) -> Vec<Tokens<'o>> {
        let (op, mut lines) = (&self.op, Tokens::from_iter(out.chunks_mut(size)));
        let mut dealt = Vec::new();
        for sequence in op.sequences {
            for head in 0..op.heads {
                let rows = (sequence.rows[side]..).step_by(op.steps[side].max(1));
                let line = |row: usize| std::mem::take(&mut lines[row * op.heads + head]);
                dealt.push(rows.take(sequence.lens[side]).map(line).collect());
            }
        }
        dealt
    }
}
