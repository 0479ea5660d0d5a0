//! Strided copies.

use bytemuck::Pod;
use samebits_core::op::StridedCopy;
use samebits_core::{Result, host};

use super::TASK;
use crate::threads;

/// The side of the tiles in which a transposition keeps both of its sides in cache.
const TILE: usize = 64;

#[derive(Clone, Copy)]
struct Layout {
    shape: [usize; 4],
    from: [usize; 4],
    to: [usize; 4],
}

pub(super) fn copy(op: StridedCopy<'_>) -> Result<()> {
    let layout = Layout { shape: op.shape, from: op.source_strides, to: op.out_strides };
    match op.source.dtype.size() {
        _ if op.shape.contains(&0) => {}
        1 => run::<u8>(layout, host::slice(op.source)?, host::slice_mut(op.out)?),
        2 => run::<u16>(layout, host::slice(op.source)?, host::slice_mut(op.out)?),
        _ => run::<u32>(layout, host::slice(op.source)?, host::slice_mut(op.out)?),
    }
    Ok(())
}

type Task<'a, T> = (Layout, &'a [T], &'a mut [T]);

fn run<T: Pod + Send + Sync>(layout: Layout, source: &[T], out: &mut [T]) {
    let mut tasks = Vec::new();
    split((layout, source, out), &mut tasks);
    threads::each(tasks, |(layout @ Layout { shape, from, to }, source, out)| {
        for (i, j) in (0..shape[0]).flat_map(|i| (0..shape[1]).map(move |j| (i, j))) {
            let source = &source[i * from[0] + j * from[1]..];
            copy_plane(layout, source, &mut out[i * to[0] + j * to[1]..]);
        }
    });
}

/// Halves the outermost axis, which halves the output too, until the box is one task.
fn split<'a, T>((layout, source, out): Task<'a, T>, tasks: &mut Vec<Task<'a, T>>) {
    let Layout { shape, from, to } = layout;
    let axis = shape.iter().position(|&len| len > 1).unwrap_or(3);
    let is_one_band = axis == 2 && from[3] > 1 && shape[2] <= TILE;
    if shape.iter().product::<usize>() <= TASK || is_one_band {
        return tasks.push((layout, source, out));
    }
    let (mut first, mut second, half) = (layout, layout, shape[axis] / 2);
    (first.shape[axis], second.shape[axis]) = (half, shape[axis] - half);
    let (first_out, second_out) = out.split_at_mut(half * to[axis]);
    split((first, source, first_out), tasks);
    split((second, &source[half * from[axis]..], second_out), tasks);
}

fn copy_plane<T: Pod>(Layout { shape, from, to }: Layout, source: &[T], out: &mut [T]) {
    let [_, _, rows, cols] = shape;
    if from[2] == 1 && from[3] > 1 && rows.min(cols) >= 8 {
        return transpose([rows, cols], source, from[3], out, to[2]);
    }
    for row in 0..rows {
        let (source, out) = (&source[row * from[2]..], &mut out[row * to[2]..][..cols]);
        match from[3] {
            0 => out.fill(source[0]),
            1 => out.copy_from_slice(&source[..cols]),
            step => out.iter_mut().enumerate().for_each(|(col, out)| *out = source[col * step]),
        }
    }
}

/// Goes through a local tile, because power-of-two strides map a column to one cache set.
fn transpose<T: Pod>(
    [rows, cols]: [usize; 2],
    source: &[T],
    source_stride: usize,
    out: &mut [T],
    out_stride: usize,
) {
    let mut tile = [[T::zeroed(); TILE]; TILE];
    for top in (0..rows).step_by(TILE) {
        for left in (0..cols).step_by(TILE) {
            let (height, width) = (TILE.min(rows - top), TILE.min(cols - left));
            for (col, line) in tile[..width].iter_mut().enumerate() {
                line[..height]
                    .copy_from_slice(&source[(left + col) * source_stride + top..][..height]);
            }
            for row in 0..height {
                let out = &mut out[(top + row) * out_stride + left..][..width];
                out.iter_mut().zip(&tile).for_each(|(out, line)| *out = line[row]);
            }
        }
    }
}
