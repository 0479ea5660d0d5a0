//! The forward pass. A task takes a few queries of one head past all their keys.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use samebits_core::attention_math::TILE;
use samebits_core::op::Attend;
use samebits_core::{Result, host};

use super::product::{Left, Target};
use super::tile::{Tile, exp2, load, put, rounded};
use super::{Keys, LANES, Matrix, Problem};
use crate::cpu::SimdLevel;

/// Their scores fit the L1 cache.
const QUERIES: usize = 64;

/// The rows of a task's state, which has a column for each query.
const TOP: usize = 0;
const TOTAL: usize = 1;
/// What the sums so far, and those of the tile, are multiplied by.
const OLD: usize = 2;
const NEW: usize = 3;

pub(in crate::cpu) fn attend(simd: SimdLevel, op: Attend<'_>) -> Result<()> {
    let (problem, scores) = (Problem::new(simd, op.scores)?, &op.scores);
    let mut sums = problem.deal(host::slice_mut(op.sums)?, 0, scores.sizes[1]);
    let mut totals = problem.deal(host::slice_mut(op.totals)?, 0, 2);
    let members = scores.members();
    let groups = sums.chunks_mut(members).zip(totals.chunks_mut(members)).enumerate();
    let groups = groups.map(|(index, (sums, totals))| {
        (index * members..).zip(sums.iter_mut().zip(totals)).flat_map(|(head, (sums, totals))| {
            let tasks = sums.chunks_mut(QUERIES).zip(totals.chunks_mut(QUERIES)).enumerate();
            tasks.map(move |task| ([head / scores.heads, head % scores.heads], task))
        })
    });
    problem.each_task(groups, |keys, (place, (task, (sums, totals)))| {
        problem.attend(place, task * QUERIES, keys, sums, totals)
    })
}

impl Problem<'_> {
    fn attend(
        &self,
        place: [usize; 2],
        first: usize,
        keys: &Keys,
        out: &mut [&mut [f32]],
        totals: &mut [&mut [f32]],
    ) -> Result<()> {
        let (op, count, multiplier) = (&self.op, out.len(), self.multiplier);
        let (sequence, [size, value_size]) = (&op.sequences[place[0]], op.sizes);
        let mut tile = Tile::new(self, place, count)?;
        tile.queries = first..first + count;
        let (mut rows, mut q) = (Matrix::zeros(count, size)?, Matrix::padded(size, count)?);
        let queries = (sequence, 0, tile.queries.clone());
        self.read(&self.q, queries, [place[1], op.heads, size], &mut rows);
        q.turn(self.level, &rows, [count, size]);

        let [weights, sums, added, state, total] =
            [TILE.min(sequence.lens[1]), value_size, value_size, 4, 1]
                .map(|rows| Matrix::padded(rows, count));
        let (mut weights, mut sums, mut added) = (weights?, sums?, added?);
        let (mut state, mut total, mut ones) = (state?, total?, Matrix::zeros(1, TILE)?);
        ones.values.fill(1.0);
        state.at_mut(TOP, 0)[..count].fill(f32::MIN);
        for visible in tile.visible(0..sequence.lens[1]) {
            let (start, len) = (visible.start, visible.len());
            tile.move_to(visible);
            let scores = Target::Replace(&mut weights);
            multiplier.multiply(Left::Rows(&keys.k, start), &q, [len, size, count], scores)?;
            dispatch!(self.level, simd => self.weigh(simd, &tile, &mut weights, &mut state, &mut total));
            if op.tensor_core().is_some() {
                let total = Target::Replace(&mut total);
                multiplier.multiply(Left::Rows(&ones, 0), &weights, [1, len, count], total)?;
            }
            if op.dropping.threshold > 0 {
                dispatch!(self.level, simd => for key in 0..len {
                    for query in (0..count).step_by(LANES) {
                        let kept = tile.kept(load(simd, &weights, key, query), key, query);
                        put(kept, &mut weights, key, query);
                    }
                });
            }
            let (values, target) = (Left::Turned(&keys.v, start), Target::Replace(&mut added));
            multiplier.multiply(values, &weights, [value_size, len, count], target)?;
            dispatch!(self.level, simd => for query in (0..count).step_by(LANES) {
                let factors = [load(simd, &state, OLD, query), load(simd, &state, NEW, query)];
                fold(load(simd, &total, 0, query), factors, &mut state, TOTAL, query);
                for row in 0..value_size {
                    fold(load(simd, &added, row, query), factors, &mut sums, row, query);
                }
            });
        }
        for (query, (out, totals)) in out.iter_mut().zip(totals).enumerate() {
            if state.at(TOTAL, query)[0] != 0.0 {
                sums.column_into(query, out);
                state.column_into(query, totals);
            }
        }
        Ok(())
    }

    /// Turns a tile's products into weights, and adds those up as the `f32` profile does.
    #[inline(always)]
    fn weigh<S: Simd>(
        &self,
        simd: S,
        tile: &Tile<'_>,
        weights: &mut Matrix,
        state: &mut Matrix,
        total: &mut Matrix,
    ) {
        let dtype = self.op.q.dtype;
        for query in (0..tile.queries.len()).step_by(LANES) {
            let mut tile_top = f32x16::splat(simd, f32::MIN);
            for key in 0..tile.keys.len() {
                let score = tile.score(load(simd, weights, key, query), key, query);
                tile_top = score.simd_gt(tile_top).select(score, tile_top);
                put(score, weights, key, query);
            }
            let (tile_top, mut sum) = (tile_top.ceil(), f32x16::splat(simd, 0.0));
            for key in 0..tile.keys.len() {
                let weight =
                    rounded(exp2(load(simd, weights, key, query) - tile_top, dtype), dtype);
                sum += weight;
                put(weight, weights, key, query);
            }
            let old_top = load(simd, state, TOP, query);
            let top = old_top.max(tile_top);
            put(sum, total, 0, query);
            put(top, state, TOP, query);
            put(exp2(old_top - top, dtype), state, OLD, query);
            put(exp2(tile_top - top, dtype), state, NEW, query);
        }
    }
}

#[inline(always)]
fn fold<S: Simd>(
    added: f32x16<S>,
    [old, new]: [f32x16<S>; 2],
    sums: &mut Matrix,
    row: usize,
    query: usize,
) {
    put(added.mul_add_precise(new, load(added.simd, sums, row, query) * old), sums, row, query);
}
