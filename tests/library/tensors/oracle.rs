//! Tensors on the host, one op and one element at a time, in Rust's own arithmetic.

use samebits::{DType, bf16, f16};

#[derive(Debug, Clone, Copy)]
pub enum Number {
    Float(f32),
    Integer(i64),
}

use Number::{Float, Integer};

impl Number {
    /// As `dtype` holds it.
    pub fn to(self, dtype: DType) -> Self {
        match (self, dtype) {
            (Float(x), DType::Bf16) => Float(bf16::from_f32(x).to_f32()),
            (Float(x), DType::F16) => Float(f16::from_f32(x).to_f32()),
            (Float(_), DType::F32) | (Integer(_), DType::I64) => self,
            (Float(x), DType::Bool) => Integer((x != 0.0).into()),
            (Float(x), DType::U8) => Integer((x as u8).into()),
            (Float(x), DType::I8) => Integer((x as i8).into()),
            (Float(x), DType::I16) => Integer((x as i16).into()),
            (Float(x), DType::I32) => Integer((x as i32).into()),
            (Float(x), _) => Integer(x as i64),
            (Integer(n), DType::Bool) => Integer((n != 0).into()),
            (Integer(n), DType::U8) => Integer((n as u8).into()),
            (Integer(n), DType::I8) => Integer((n as i8).into()),
            (Integer(n), DType::I16) => Integer((n as i16).into()),
            (Integer(n), DType::I32) => Integer((n as i32).into()),
            (Integer(n), _) => Float(n as f32).to(dtype),
        }
    }

    pub fn bytes(self, dtype: DType) -> Vec<u8> {
        let bits = match (self, dtype) {
            (Integer(n), _) => n as u64,
            (Float(x), _) if x.is_nan() => (1 << (8 * dtype.size() - 1)) - 1,
            (Float(x), DType::Bf16) => bf16::from_f32(x).to_bits().into(),
            (Float(x), DType::F16) => f16::from_f32(x).to_bits().into(),
            (Float(x), _) => x.to_bits().into(),
        };
        bits.to_le_bytes()[..dtype.size()].into()
    }

    pub fn integer(self) -> i64 {
        let Integer(n) = self else { panic!("{self:?} is no integer") };
        n
    }
}

/// The function of this name, before its result is fitted to a type.
pub fn function(name: &str, dtype: DType, operands: &[Number]) -> Number {
    let flag = |holds: bool| Integer(holds.into());
    let order = match *operands {
        [Float(a), Float(b)] => a.partial_cmp(&b),
        [Integer(a), Integer(b)] => Some(a.cmp(&b)),
        _ => None,
    };
    match (name, operands) {
        ("==", _) => flag(order.is_some_and(|it| it.is_eq())),
        ("!=", _) => flag(order.is_none_or(|it| it.is_ne())),
        ("<", _) => flag(order.is_some_and(|it| it.is_lt())),
        ("<=", _) => flag(order.is_some_and(|it| it.is_le())),
        (">", _) => flag(order.is_some_and(|it| it.is_gt())),
        (">=", _) => flag(order.is_some_and(|it| it.is_ge())),
        ("select", &[Integer(condition), a, b]) => [b, a][condition as usize],
        ("+", &[Float(a), Float(b)]) => Float(a + b),
        ("-", &[Float(a), Float(b)]) => Float(a - b),
        ("*", &[Float(a), Float(b)]) => Float(a * b),
        ("/", &[Float(a), Float(b)]) => Float(a / b),
        ("neg", &[Float(a)]) => Float(-a),
        ("abs", &[Float(a)]) => Float(a.abs()),
        ("sqrt", &[Float(a)]) => Float(a.sqrt()),
        ("mul_add", &[Float(a), Float(b), Float(c)]) => Float(a.mul_add(b, c)),
        ("maximum" | "minimum", [Float(_), _]) if order.is_none() => Float(f32::NAN),
        ("maximum", &[Float(a), Float(b)]) => Float(std::cmp::max_by(a, b, f32::total_cmp)),
        ("minimum", &[Float(a), Float(b)]) => Float(std::cmp::min_by(a, b, f32::total_cmp)),
        ("+", &[Integer(a), Integer(b)]) => Integer(a.wrapping_add(b)),
        ("-", &[Integer(a), Integer(b)]) => Integer(a.wrapping_sub(b)),
        ("*", &[Integer(a), Integer(b)]) => Integer(a.wrapping_mul(b)),
        ("&", &[Integer(a), Integer(b)]) => Integer(a & b),
        ("|", &[Integer(a), Integer(b)]) => Integer(a | b),
        ("^", &[Integer(a), Integer(b)]) => Integer(a ^ b),
        ("!", &[Integer(a)]) if dtype == DType::Bool => flag(a == 0),
        ("!", &[Integer(a)]) => Integer(!a),
        ("neg", &[Integer(a)]) => Integer(a.wrapping_neg()),
        ("abs", &[Integer(a)]) => Integer(a.wrapping_abs()),
        ("maximum", &[Integer(a), Integer(b)]) => Integer(a.max(b)),
        ("minimum", &[Integer(a), Integer(b)]) => Integer(a.min(b)),
        _ => panic!("no {name} of {operands:?}"),
    }
}

/// Neighbours in pairs, level by level.
fn pairwise(terms: &[Number], join: &impl Fn(Number, Number) -> Number) -> Number {
    if let [only] = terms {
        return *only;
    }
    let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
    join(pairwise(left, join), pairwise(right, join))
}

/// Every position of a shape, in row-major order.
pub fn positions(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![Vec::new()], |starts, &len| {
        starts
            .iter()
            .flat_map(|start| (0..len).map(move |at| [start, &[at][..]].concat()))
            .collect()
    })
}

#[derive(Debug, Clone)]
pub struct Host {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<Number>,
}

impl Host {
    pub fn from_fn(dtype: DType, shape: &[usize], mut at: impl FnMut(&[usize]) -> Number) -> Self {
        let values = positions(shape).iter().map(|position| at(position).to(dtype)).collect();
        Self { dtype, shape: shape.into(), values }
    }

    fn index(&self, position: &[usize]) -> usize {
        let own = self.shape.iter().zip(&position[position.len() - self.shape.len()..]);
        own.fold(0, |index, (&len, &at)| index * len + if len == 1 { 0 } else { at })
    }

    /// With broadcasting.
    pub fn at(&self, position: &[usize]) -> Number {
        self.values[self.index(position)]
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.values.iter().flat_map(|value| value.bytes(self.dtype)).collect()
    }

    /// `name` is sum, mean, max or min.
    pub fn reduced(&self, name: &str, axes: &[usize]) -> Self {
        let kept = Vec::from_iter((0..self.shape.len()).filter(|axis| !axes.contains(axis)));
        let shape = Vec::from_iter(kept.iter().map(|&axis| self.shape[axis]));
        let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
        for (position, &value) in positions(&self.shape).iter().zip(&self.values) {
            let key = Vec::from_iter(kept.iter().map(|&axis| position[axis]));
            groups.entry(key).or_default().push(value);
        }
        let is_integer_sum = name == "sum" && self.dtype.is_integer();
        let join = match name {
            "max" => "maximum",
            "min" => "minimum",
            _ => "+",
        };
        Self::from_fn(if is_integer_sum { DType::I64 } else { self.dtype }, &shape, |position| {
            let terms = groups.get(position).map_or(&[][..], |terms| terms);
            let total = match terms {
                [] => Integer(0).to(self.dtype),
                _ => pairwise(terms, &|a, b| function(join, self.dtype, &[a, b])),
            };
            match total {
                Float(x) if name == "mean" => Float((0.0 + x) / terms.len() as f32),
                Float(x) => Float(0.0 + x),
                integer => integer,
            }
        })
    }

    /// The position that the index for `position` names.
    fn named(axis: usize, indices: &Self, position: &[usize]) -> Vec<usize> {
        let own = if indices.shape.len() == 1 { &position[axis..=axis] } else { position };
        let mut named = position.to_vec();
        named[axis] = indices.at(own).integer() as usize;
        named
    }

    pub fn gathered(&self, axis: usize, indices: &Self, shape: &[usize]) -> Self {
        Self::from_fn(self.dtype, shape, |at| self.at(&Self::named(axis, indices, at)))
    }

    pub fn scattered(&self, axis: usize, indices: &Self, source: &Self, adds: bool) -> Self {
        let mut wide = self.clone();
        for position in positions(&source.shape) {
            let index = self.index(&Self::named(axis, indices, &position));
            let (old, new) = (wide.values[index], source.at(&position));
            wide.values[index] = if adds { function("+", self.dtype, &[old, new]) } else { new };
        }
        Self::from_fn(self.dtype, &self.shape, |position| wide.at(position))
    }
}
