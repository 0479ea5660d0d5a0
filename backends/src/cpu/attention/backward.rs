//! The backward pass. A task takes a whole head, so that one visit to a tile serves all three gradients.
//! Where that would leave threads idle, the queries' gradient and the keys' have tasks of their own.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use samebits_core::attention_math::TILE;
use samebits_core::op::{AttendBack, tiles};
use samebits_core::{Result, host};

use super::product::{Left, Target};
use super::tile::{HIDDEN, Tile, exp2, load, put, rounded};
use super::{Keys, LANES, Matrix, Problem};
use crate::cpu::SimdLevel;
use crate::cpu::convert::Values;
use crate::threads;

struct Backward<'a> {
    problem: Problem<'a>,
    dy: Values<'a>,
    totals: Values<'a>,
    dscore_strides: [usize; 4],
}

/// Some tiles of one head, and the gradients that they are for. Those that are not wanted are empty.
struct Task<'t, 'o> {
    place: [usize; 2],
    tokens: [Range<usize>; 2],
    dq: &'t mut [&'o mut [f32]],
    dk: &'t mut [&'o mut [f32]],
    dv: &'t mut [&'o mut [f32]],
    dscores: &'t mut [f32],
}

pub(in crate::cpu) fn attend_back(simd: SimdLevel, op: AttendBack<'_>) -> Result<()> {
    let level = simd.level;
    let (scores, dscore_strides, members) = (op.scores, op.dscore_strides(), op.scores.members());
    let (dy, totals) = (Values::new(level, op.dy)?, Values::new(level, op.totals)?);
    let backward = Backward { problem: Problem::new(simd, scores)?, dy, totals, dscore_strides };
    let (problem, [dq, dk, dv]) = (&backward.problem, op.sums.map(host::slice_mut));
    let dq = problem.deal(dq?, 0, scores.sizes[0]);
    let (dk, dv) = (problem.deal(dk?, 1, scores.sizes[0]), problem.deal(dv?, 1, scores.sizes[1]));
    // Apart, the two kinds of task take seven products where one takes five.
    let is_split = op.dscores.is_none() && 7 * dq.len() < 5 * threads::count();
    let dscores = op.dscores.map(|(out, _)| host::slice_mut(out)).transpose()?.unwrap_or_default();
    let mut planes = dscores.chunks_mut(dscore_strides[1].max(1));
    let heads = dq.into_iter().zip(dk).zip(dv);
    let mut heads = Vec::from_iter(heads.map(|sums| (sums, planes.next().unwrap_or_default())));

    let groups = heads.chunks_mut(members).enumerate().map(|(index, heads)| {
        (index * members..).zip(heads).flat_map(|(head, (((dq, dk), dv), dscores))| {
            let place = [head / scores.heads, head % scores.heads];
            let lens = scores.sequences[place[0]].lens;
            let whole = || Task {
                place,
                tokens: lens.map(|len| 0..len),
                dq: &mut [],
                dk: &mut [],
                dv: &mut [],
                dscores: &mut [],
            };
            if !is_split {
                return vec![Task { dq, dk, dv, dscores, ..whole() }];
            }
            let of_queries = tiles(0..lens[0]).zip(dq.chunks_mut(TILE));
            let of_keys = tiles(0..lens[1]).zip(dk.chunks_mut(TILE).zip(dv.chunks_mut(TILE)));
            of_queries
                .map(|(tile, dq)| Task { tokens: [tile, 0..lens[1]], dq, ..whole() })
                .chain(of_keys.map(|(tile, (dk, dv))| Task {
                    tokens: [0..lens[0], tile],
                    dk,
                    dv,
                    ..whole()
                }))
                .collect()
        })
    });
    problem.each_task(groups, |keys, task| backward.run(keys, task))
}

impl Backward<'_> {
    fn run(&self, keys: &Keys, mut task: Task<'_, '_>) -> Result<()> {
        let (problem, op, multiplier) = (&self.problem, &self.problem.op, self.problem.multiplier);
        let (sequence, [size, value_size]) = (&op.sequences[task.place[0]], op.sizes);
        let [all_queries, all_keys] = task.tokens.clone();
        let (room, height) = (TILE.min(all_queries.len()), TILE.min(all_keys.len()));
        let mut tile = Tile::new(problem, task.place, room)?;
        // Each of q, dy and the totals, with a row for each query and then with a column.
        let mut inputs = Vec::new();
        for (values, size) in [(problem.q, size), (self.dy, value_size), (self.totals, 3)] {
            inputs.push((values, size, Matrix::padded(room, size)?, Matrix::padded(size, room)?));
        }
        let [kept, gradients, dq] = [height, height, size].map(|rows| Matrix::padded(rows, room));
        let (mut kept, mut gradients, mut dq) = (kept?, gradients?, dq?);
        let mut dk = Matrix::zeros(task.dk.len(), size.next_multiple_of(LANES))?;
        let mut dv = Matrix::zeros(task.dv.len(), value_size.next_multiple_of(LANES))?;

        for queries in tiles(all_queries.clone()) {
            let count = queries.len();
            tile.queries = queries.clone();
            if tile.visible(all_keys.clone()).next().is_none() {
                continue;
            }
            for (values, size, rows, columns) in &mut inputs {
                let of = [task.place[1], op.heads, *size];
                problem.read(values, (sequence, 0, queries.clone()), of, rows);
                columns.turn(problem.level, rows, [count, *size]);
                if !rows.is_finite(problem.level) {
                    rows.keep_finite();
                }
            }
            let [(q, q_turned), (dy, dy_turned), (_, totals)] =
                [0, 1, 2].map(|index| (&inputs[index].2, &inputs[index].3));
            dq.values.fill(0.0);
            for visible in tile.visible(all_keys.clone()) {
                let (start, len) = (visible.start, visible.len());
                tile.move_to(visible);
                let (k, v) = (Left::Rows(&keys.k, start), Left::Rows(&keys.v, start));
                multiplier.multiply(k, q_turned, [len, size, count], Target::Replace(&mut kept))?;
                let target = Target::Replace(&mut gradients);
                multiplier.multiply(v, dy_turned, [len, value_size, count], target)?;
                dispatch!(problem.level, simd => {
                    self.differentiate(simd, &tile, totals, &mut kept, &mut gradients, &mut task)
                });
                if !task.dq.is_empty() {
                    let (k, target) = (
                        Left::Turned(keys.finite_k.as_ref().unwrap_or(&keys.k), start),
                        Target::Add(&mut dq, 0),
                    );
                    multiplier.multiply(k, &gradients, [size, len, count], target)?;
                }
                if !task.dk.is_empty() {
                    for (weights, right, size, sums) in
                        [(&gradients, q, size, &mut dk), (&kept, dy, value_size, &mut dv)]
                    {
                        let target = Target::Add(sums, start - all_keys.start);
                        multiplier.multiply(
                            Left::Rows(weights, 0),
                            right,
                            [len, count, size],
                            target,
                        )?;
                    }
                }
            }
            let lines = task.dq.iter_mut().skip(queries.start - all_queries.start).take(count);
            lines.enumerate().for_each(|(query, out)| dq.column_into(query, out));
        }
        for (sums, lines) in [(dk, task.dk), (dv, task.dv)] {
            for (key, out) in lines.iter_mut().enumerate() {
                out.copy_from_slice(&sums.at(key, 0)[..out.len()]);
            }
        }
        Ok(())
    }

    /// Turns q · k into the probabilities that dropout keeps, and dy · v into the gradients of the scores.
    #[inline(always)]
    fn differentiate<S: Simd>(
        &self,
        simd: S,
        tile: &Tile<'_>,
        totals: &Matrix,
        kept: &mut Matrix,
        gradients: &mut Matrix,
        task: &mut Task<'_, '_>,
    ) {
        let (op, zero) = (&self.problem.op, f32x16::splat(simd, 0.0));
        let (dtype, factor) = (op.q.dtype, f32x16::splat(simd, op.dropping.factor));
        let (corner, pitch) = (op.sequences[task.place[0]].corner, self.dscore_strides[2]);
        for key in 0..tile.keys.len() {
            for query in (0..tile.queries.len()).step_by(LANES) {
                let score = tile.score(load(simd, kept, key, query), key, query);
                let weight = rounded(exp2(score - load(simd, totals, 0, query), dtype), dtype);
                let (is_hidden, dot) = (score.simd_eq(HIDDEN), load(simd, totals, 2, query));
                let probability = is_hidden.select(zero, weight * load(simd, totals, 1, query));
                let incoming = tile.kept(load(simd, gradients, key, query), key, query);
                let gradient =
                    is_hidden.select(zero, probability * incoming.mul_add_precise(factor, -dot));
                put(rounded(tile.kept(probability, key, query), dtype), kept, key, query);
                put(rounded(gradient, dtype), gradients, key, query);
                if !task.dscores.is_empty() {
                    for (row, &value) in
                        (tile.queries.start + query..tile.queries.end).zip(&*gradient)
                    {
                        task.dscores
                            [(corner[0] + row) * pitch + corner[1] + tile.keys.start + key] = value;
                    }
                }
            }
        }
    }
}
