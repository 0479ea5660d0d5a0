//! Reverse-mode differentiation of f64 scalars. No gradient in these tests is derived by hand.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Sub};

thread_local! {
    /// Each value's two parents, with its derivative by each.
    static TAPE: RefCell<Vec<[(usize, f64); 2]>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
pub struct Real {
    pub value: f64,
    index: usize,
}

fn record(value: f64, parents: [(usize, f64); 2]) -> Real {
    TAPE.with_borrow_mut(|tape| {
        tape.push(parents);
        Real { value, index: tape.len() - 1 }
    })
}

pub fn real(value: f64) -> Real {
    record(value, [(0, 0.0); 2])
}

pub fn sum(terms: impl IntoIterator<Item = Real>) -> Real {
    terms.into_iter().fold(real(0.0), Add::add)
}

impl Real {
    fn then(self, value: f64, slope: f64) -> Self {
        record(value, [(self.index, slope), (0, 0.0)])
    }

    pub fn exp(self) -> Self {
        self.then(self.value.exp(), self.value.exp())
    }

    pub fn sqrt(self) -> Self {
        self.then(self.value.sqrt(), 0.5 / self.value.sqrt())
    }

    pub fn tanh(self) -> Self {
        self.then(self.value.tanh(), self.value.cosh().powi(-2))
    }

    /// Ends the tape, and gives a way to ask for this value's derivative by any earlier ones.
    pub fn derivatives(self) -> impl Fn(&[Real]) -> Vec<f64> {
        let tape = TAPE.take();
        let mut adjoints = vec![0.0; tape.len()];
        adjoints[self.index] = 1.0;
        for (index, parents) in tape.iter().enumerate().rev() {
            for &(parent, slope) in parents.iter().filter(|(_, slope)| *slope != 0.0) {
                adjoints[parent] += slope * adjoints[index];
            }
        }
        move |reals| reals.iter().map(|real| adjoints[real.index]).collect()
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident: |$a:ident, $b:ident| $slopes:expr;)+) => {$(
        impl $trait for Real {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                let ($a, $b) = (self.value, other.value);
                let [left, right] = $slopes;
                record($a.$method($b), [(self.index, left), (other.index, right)])
            }
        }
    )+};
}
operators! {
    Add add: |a, b| [1.0, 1.0];
    Sub sub: |a, b| [1.0, -1.0];
    Mul mul: |a, b| [b, a];
    Div div: |a, b| [1.0 / b, -a / (b * b)];
}
