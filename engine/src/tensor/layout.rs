//! Where a tensor's elements lie in its buffer.

use samebits_core::MAX_DIMENSION;
use samebits_core::op::product;

use crate::ops::copy::Strided;

/// The element at a position is number `offset` + Σ position · `strides`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
}

impl Layout {
    /// Row-major, without gaps.
    pub fn dense(shape: &[usize]) -> Self {
        let mut strides = vec![1usize; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        Self { shape: shape.into(), strides, offset: 0 }
    }

    pub fn is_dense(&self) -> bool {
        let mut expected = 1;
        let mut axes = self.shape.iter().zip(&self.strides).rev().filter(|(len, _)| **len != 1);
        self.shape.contains(&0)
            || axes.all(|(len, &stride)| {
                let follows = stride == expected;
                expected *= len;
                follows
            })
    }

    /// The same elements in row-major order under another shape, if strides can say that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut reshaped = Self { offset: self.offset, ..Self::dense(shape) };
        if self.is_dense() {
            return Some(reshaped);
        }
        let mut runs = merged(std::slice::from_ref(self), 0..self.shape.len());
        let (mut left, mut step) = (1, 1);
        for (&len, stride) in shape.iter().zip(&mut reshaped.strides).rev() {
            if left == 1 && len != 1 {
                (left, step) = runs.pop().map(|run| (run.len, run.strides[0]))?;
            }
            if !left.is_multiple_of(len) {
                return None;
            }
            (*stride, left, step) = (step, left / len, step * len);
        }
        Some(reshaped)
    }

    pub fn narrowed(&self, axis: usize, start: usize, len: usize) -> Self {
        let mut narrowed = self.clone();
        narrowed.shape[axis] = len;
        if !narrowed.shape.contains(&0) {
            narrowed.offset += start * self.strides[axis];
        }
        narrowed
    }

    pub fn permuted(&self, axes: &[usize]) -> Self {
        let ordered = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        Self { shape: ordered(&self.shape), strides: ordered(&self.strides), offset: self.offset }
    }

    /// With new leading axes, and those of length 1, repeated to fill `shape`.
    pub fn broadcast(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.shape.len())?;
        let mut strides = vec![0; added];
        for ((&own, &stride), &wanted) in self.shape.iter().zip(&self.strides).zip(&shape[added..])
        {
            strides.push(if own == wanted { stride } else { (own == 1).then_some(0)? });
        }
        Some(Self { shape: shape.into(), strides, offset: self.offset })
    }

    /// That of the 32-bit words of 64-bit elements, on a new last axis.
    pub fn of_words(&self) -> Self {
        Self {
            shape: [&self.shape[..], &[2]].concat(),
            strides: self
                .strides
                .iter()
                .map(|stride| stride.saturating_mul(2))
                .chain([1])
                .collect(),
            offset: 2 * self.offset,
        }
    }
}

/// One axis of several layouts that have the same shape.
#[derive(Debug, Clone)]
pub(crate) struct Axis {
    pub len: usize,
    /// One for each layout.
    pub strides: Vec<usize>,
}

/// As few axes as go through the same elements in the same order, in all of these layouts.
pub(crate) fn merged(layouts: &[Layout], axes: impl IntoIterator<Item = usize>) -> Vec<Axis> {
    let mut merged: Vec<Axis> = Vec::new();
    for axis in axes.into_iter().filter(|&axis| layouts[0].shape[axis] != 1) {
        let len = layouts[0].shape[axis];
        let strides = Vec::from_iter(layouts.iter().map(|layout| layout.strides[axis]));
        let outer = merged.pop_if(|outer| {
            let follows = |(&outer, inner): (&usize, &usize)| outer == inner.saturating_mul(len);
            outer.strides.iter().zip(&strides).all(follows)
                && outer.len.saturating_mul(len) <= MAX_DIMENSION
        });
        merged.push(Axis { len: outer.map_or(1, |outer| outer.len) * len, strides });
    }
    merged
}

/// At most four axes as the box that kernels take, with where each layout has it.
pub(crate) fn as_box(axes: &[Axis], layouts: &[Layout]) -> ([usize; 4], Vec<Strided>) {
    let mut shape = [1; 4];
    let corner = |layout: &Layout| Strided { offset: layout.offset, strides: [0; 4] };
    let mut places = Vec::from_iter(layouts.iter().map(corner));
    for (side, axis) in (4 - axes.len()..).zip(axes) {
        shape[side] = axis.len;
        places.iter_mut().zip(&axis.strides).for_each(|(at, &stride)| at.strides[side] = stride);
    }
    (shape, places)
}

/// Boxes that cover layouts of one shape, which is not empty. The first layout is to be written, so it
/// must be row-major, perhaps with gaps.
pub(crate) fn boxes(layouts: &[Layout]) -> impl Iterator<Item = ([usize; 4], Vec<Strided>)> {
    let mut axes = merged(layouts, 0..layouts[0].shape.len());
    if axes.last().is_none_or(|last| last.strides[0] != 1) {
        axes.push(Axis { len: 1, strides: vec![1; layouts.len()] });
    }
    // Each place on the other axes is a launch, so those are the shortest.
    let mut others = Vec::new();
    while axes.len() > 4 {
        let shortest = (0..axes.len() - 1).min_by_key(|&axis| axes[axis].len);
        others.push(axes.remove(shortest.unwrap_or(0)));
    }
    let (shape, first) = as_box(&axes, layouts);
    let count = product(&Vec::from_iter(others.iter().map(|axis| axis.len)));
    (0..count).map(move |mut rest| {
        let mut places = first.clone();
        for Axis { len, strides } in &others {
            places
                .iter_mut()
                .zip(strides)
                .for_each(|(at, stride)| at.offset += rest % len * stride);
            rest /= len;
        }
        (shape, places)
    })
}
