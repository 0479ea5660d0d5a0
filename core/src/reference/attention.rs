//! Attention, one pair of a query and a key at a time.

use std::ops::Range;

use super::elements::Reader;
use crate::attention_math::exp2;
use crate::fma::fma;
use crate::op::{Attend, AttendBack, Scores, Sequence, tiles, unpadded};
use crate::{Encoding, Factor, Input, Overflow, Result, host, random_bits};

const HIDDEN: f32 = f32::NEG_INFINITY;

type Rows = Vec<Vec<f32>>;

/// One head of one sequence.
struct Head<'a> {
    op: Scores<'a>,
    sequence: Sequence,
    index: usize,
    head: usize,
    q: Rows,
    k: Rows,
    v: Rows,
    bias: Option<(Reader<'a>, [usize; 4])>,
    /// For each side, that of its tokens, or nothing.
    padding: [&'a [u8]; 2],
}

fn for_each_head(mut op: Scores<'_>, mut run: impl FnMut(&Head<'_>) -> Result<()>) -> Result<()> {
    if let Some(key) = op.key {
        op.dropping.key.copy_from_slice(host::slice(key)?);
    }
    let (mut sequences, mut padding) =
        (op.sequences.to_vec(), vec![[&[][..]; 2]; op.sequences.len()]);
    for (side, given) in op.padding.into_iter().enumerate() {
        let Some(given) = given.map(host::slice::<u8>).transpose()? else { continue };
        for (index, sequence) in sequences.iter_mut().enumerate() {
            let bytes = &given[index * sequence.lens[side]..][..sequence.lens[side]];
            let real = unpadded(bytes);
            sequence.rows[side] += real.start * op.steps[side];
            sequence.corner[side] += real.start;
            (sequence.lens[side], padding[index][side]) = (real.len(), &bytes[real]);
        }
    }
    let op = Scores { sequences: &sequences, ..op };
    for (index, (&sequence, padding)) in sequences.iter().zip(padding).enumerate() {
        for head in 0..op.heads {
            let bias = op.bias.map(|it| Reader::new(it.values).map(|values| (values, it.strides)));
            let ([q, k, v], bias) = (Default::default(), bias.transpose()?);
            let mut head = Head { op, sequence, index, head, q, k, v, bias, padding };
            let group = [head.head / op.members(), op.groups];
            head.q = head.read(op.q, 0, [head.head, op.heads], op.sizes[0])?;
            head.k = head.read(op.k, 1, group, op.sizes[0])?;
            head.v = head.read(op.v, 1, group, op.sizes[1])?;
            run(&head)?;
        }
    }
    Ok(())
}

impl Head<'_> {
    fn row(&self, side: usize, token: usize) -> usize {
        self.sequence.rows[side] + token * self.op.steps[side]
    }

    fn read(&self, x: Input<'_>, side: usize, of: [usize; 2], size: usize) -> Result<Rows> {
        let (values, [head, heads]) = (Reader::new(x)?, of);
        let row = |token| {
            let first = (self.row(side, token) * heads + head) * size;
            (first..first + size).map(|index| values.get(index)).collect()
        };
        Ok((0..self.sequence.lens[side]).map(row).collect())
    }

    /// A token's elements in an output.
    fn of<'o>(&self, out: &'o mut [f32], side: usize, token: usize, size: usize) -> &'o mut [f32] {
        &mut out[(self.row(side, token) * self.op.heads + self.head) * size..][..size]
    }

    /// One chain from +0, by the profile.
    fn dot(&self, a: &[f32], b: &[f32]) -> f32 {
        let Some(rule) = self.op.tensor_core() else {
            return a.iter().zip(b).fold(0.0, |sum, (&a, &b)| fma(a, b, sum));
        };
        let factor = |&value: &f32| Factor::new(value, self.op.q.dtype, 1.0);
        a.chunks(rule.block).zip(b.chunks(rule.block)).fold(0.0, |c, (a, b)| {
            rule.add_block(c, a.iter().map(factor).zip(b.iter().map(factor)))
        })
    }

    fn rounded(&self, x: f32) -> f32 {
        let encoding = Encoding::of(self.op.q.dtype);
        encoding.decode(encoding.encode(x.into(), 0, Overflow::Nonsaturating)) as f32
    }

    fn score(&self, query: usize, key: usize) -> f32 {
        let op = &self.op;
        let distance = query as i32 + op.diagonal(&self.sequence) - key as i32;
        let bias = self.bias.as_ref().map_or(0.0, |(values, strides)| {
            let at =
                op.corner(self.index, self.head, *strides) + query * strides[2] + key * strides[3];
            match op.bias.is_some_and(|bias| bias.values.dtype.is_integer()) {
                true if values.bits(at) != 0 => HIDDEN,
                true => 0.0,
                false => values.get(at),
            }
        });
        let is_padding =
            |side: usize, token| self.padding[side].get(token).is_some_and(|it: &u8| *it != 0);
        let is_outside = distance > op.window[0] as i32 || -distance > op.window[1] as i32;
        if is_outside || bias == HIDDEN || is_padding(0, query) || is_padding(1, key) {
            return HIDDEN;
        }
        if self.v[key].iter().any(|value| !value.is_finite()) {
            return f32::NAN;
        }
        let product = self.dot(&self.q[query], &self.k[key]) * op.scale;
        let sloped = fma(distance.abs() as f32, -op.slope(self.index, self.head), product);
        fma(bias, op.bias_scale, sloped)
    }

    fn weight(&self, score: f32, top: f32) -> f32 {
        self.rounded(exp2(score - top, self.op.q.dtype))
    }

    fn is_dropped(&self, query: usize, key: usize) -> bool {
        let dropping = self.op.dropping;
        let bits = || random_bits(dropping.key_of(self.index, self.head), query as u32, key as u32);
        dropping.threshold > 0 && u32::from(bits()) < dropping.threshold
    }
}

/// Each column of these rows. Inf and NaN count as 0, since they have made NaN of every weight that sees them.
fn columns(rows: &[Vec<f32>], size: usize) -> Rows {
    let finite = |value: f32| if value.is_finite() { value } else { 0.0 };
    (0..size).map(|col| rows.iter().map(|row| finite(row[col])).collect()).collect()
}

pub(super) fn attend(op: Attend<'_>) -> Result<()> {
    let (sums, totals) = (host::slice_mut(op.sums)?, host::slice_mut(op.totals)?);
    let (dtype, size) = (op.scores.q.dtype, op.scores.sizes[1]);
    for_each_head(op.scores, |head| {
        let values = columns(&head.v, size);
        for query in 0..head.q.len() {
            let (sums, mut top, mut total) = (head.of(sums, 0, query, size), f32::MIN, 0.0);
            for keys in tiles(0..head.k.len()) {
                let scores = Vec::from_iter(keys.clone().map(|key| head.score(query, key)));
                let tile_top = scores.iter().fold(f32::MIN, |top, &x| top.max(x)).ceil();
                let [old, new] = [top, tile_top].map(|x| exp2(x - top.max(tile_top), dtype));
                top = top.max(tile_top);

                let mut weights = Vec::from_iter(scores.iter().map(|&x| head.weight(x, tile_top)));
                total = fma(head.dot(&weights, &vec![1.0; keys.len()]), new, total * old);
                for (weight, key) in weights.iter_mut().zip(keys.clone()) {
                    *weight = if head.is_dropped(query, key) { 0.0 } else { *weight };
                }
                for (sum, values) in sums.iter_mut().zip(&values) {
                    *sum = fma(head.dot(&weights, &values[keys.clone()]), new, *sum * old);
                }
            }
            head.of(totals, 0, query, 2)
                .copy_from_slice(&[if total == 0.0 { 0.0 } else { top }, total]);
        }
        Ok(())
    })
}

pub(super) fn attend_back(op: AttendBack<'_>) -> Result<()> {
    let (strides, scores @ Scores { sizes, heads, .. }) = (op.dscore_strides(), op.scores);
    let [dq, dk, dv] = op.sums.map(host::slice_mut::<f32>);
    let (dq, dk, dv) = (dq?, dk?, dv?);
    let mut dscores = op.dscores.map(|(out, _)| host::slice_mut::<f32>(out)).transpose()?;
    for_each_head(scores, |head| {
        let dy = head.read(op.dy, 0, [head.head, heads], sizes[1])?;
        let totals = head.read(op.totals, 0, [head.head, heads], 3)?;
        let [q, k, incoming] =
            [(&head.q, 0), (&head.k, 0), (&dy, 1)].map(|(rows, size)| columns(rows, sizes[size]));
        let add = |sums: &mut [f32], weights: &[f32], columns: &Rows, tile: &Range<usize>| {
            for (sum, column) in sums.iter_mut().zip(columns) {
                *sum += head.dot(weights, &column[tile.clone()]);
            }
        };
        // The probability that is kept, and the gradient of the score.
        let pair = |query: usize, key: usize| {
            let (score, totals) = (head.score(query, key), &totals[query]);
            if score == HIDDEN {
                return [0.0; 2];
            }
            let probability = head.weight(score, totals[0]) * totals[1];
            let (kept, gradient) = match head.is_dropped(query, key) {
                true => (0.0, 0.0),
                false => (probability, head.dot(&dy[query], &head.v[key])),
            };
            [kept, probability * fma(gradient, scores.dropping.factor, -totals[2])]
        };
        for queries in tiles(0..head.q.len()) {
            for keys in tiles(0..head.k.len()) {
                let row = |query| Vec::from_iter(keys.clone().map(|key| pair(query, key)));
                let pairs = Vec::from_iter(queries.clone().map(row));
                for (query, pairs) in queries.clone().zip(&pairs) {
                    let weights = Vec::from_iter(pairs.iter().map(|pair| head.rounded(pair[1])));
                    add(head.of(dq, 0, query, sizes[0]), &weights, &k, &keys);
                    if let Some(dscores) = &mut dscores {
                        let first = head.op.corner(head.index, head.head, strides) + keys.start;
                        let row = &mut dscores[first + query * strides[2]..];
                        row.iter_mut().zip(pairs).for_each(|(out, pair)| *out = pair[1]);
                    }
                }
                for (col, key) in keys.enumerate() {
                    let [kept, gradients] = [0, 1].map(|which| {
                        Vec::from_iter(pairs.iter().map(|row| head.rounded(row[col][which])))
                    });
                    add(head.of(dk, 1, key, sizes[0]), &gradients, &q, &queries);
                    add(head.of(dv, 1, key, sizes[1]), &kept, &incoming, &queries);
                }
            }
        }
        Ok(())
    })
}
