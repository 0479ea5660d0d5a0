//! The arguments of one call, by name.

use samebits_core::ensure;
use samebits_core::op::FLOATS;
use samebits_engine::{Accumulate, DType, Device, Error, Expr, Result, Tensor, convert, sharing};

#[derive(Debug, Clone)]
pub enum Argument {
    None,
    /// A bool too.
    Integer(i64),
    Float(f64),
    Integers(Vec<i64>),
    Text(String),
    Type(DType),
    /// Where PyTorch has it.
    Tensor(Tensor),
}

pub struct Call<'a> {
    pub op: &'a str,
    pub names: &'a [String],
    pub values: Vec<Argument>,
    pub device: Device,
    pub accumulate: Accumulate,
    /// What integers become beside a Python float.
    pub default_type: DType,
}

impl Call<'_> {
    pub fn get(&self, name: &str) -> &Argument {
        self.names.iter().position(|own| own == name).map_or(&Argument::None, |at| &self.values[at])
    }

    pub fn has(&self, name: &str) -> bool {
        !matches!(self.get(name), Argument::None)
    }

    pub fn has_floats(&self, name: &str) -> bool {
        matches!(self.get(name), Argument::Tensor(tensor) if FLOATS.contains(&tensor.dtype()))
    }

    fn unfit(&self, name: &str, expected: &str) -> Error {
        Error::Type(format!("{}: {name} is {:?}; expected {expected}", self.op, self.get(name)))
    }

    /// For its type and layout, without moving it.
    pub fn lent(&self, name: &str) -> Result<&Tensor> {
        match self.get(name) {
            Argument::Tensor(tensor) => Ok(tensor),
            _ => Err(self.unfit(name, "a tensor")),
        }
    }

    /// On the device that computes.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        sharing::moved(self.lent(name)?, &self.device)
    }

    pub fn optional(&self, name: &str) -> Result<Option<Tensor>> {
        self.has(name).then(|| self.tensor(name)).transpose()
    }

    pub fn number(&self, name: &str) -> Option<f64> {
        match *self.get(name) {
            Argument::Integer(number) => Some(number as f64),
            Argument::Float(number) => Some(number),
            _ => None,
        }
    }

    pub fn float(&self, name: &str) -> Result<f64> {
        self.number(name).ok_or_else(|| self.unfit(name, "a number"))
    }

    pub fn flag(&self, name: &str) -> bool {
        self.number(name).is_some_and(|number| number != 0.0)
    }

    pub fn integers(&self, name: &str) -> &[i64] {
        match self.get(name) {
            Argument::Integer(number) => std::slice::from_ref(number),
            Argument::Integers(numbers) => numbers,
            _ => &[],
        }
    }

    pub fn text(&self, name: &str) -> &str {
        if let Argument::Text(text) = self.get(name) { text } else { "" }
    }

    pub fn dtype(&self, name: &str) -> Option<DType> {
        if let Argument::Type(dtype) = self.get(name) { Some(*dtype) } else { None }
    }

    /// The axes that an argument names, counted from the front, or all if it names none. A scalar
    /// takes 0 and -1, and has no axis.
    pub fn axes(&self, name: &str, rank: usize) -> Result<Vec<usize>> {
        let (given, count) = (self.integers(name), rank.max(1) as i64);
        for axis in given {
            let op = self.op;
            ensure!(
                (-count..count).contains(axis),
                Shape,
                "{op}: {rank} dimensions have no dimension {axis}"
            );
        }
        Ok(match given {
            [_, ..] if rank > 0 => {
                given.iter().map(|axis| axis.rem_euclid(count) as usize).collect()
            }
            _ => (0..rank).collect(),
        })
    }

    /// The type of these operands' result. Tensors with dimensions outrank scalar ones, and those outrank
    /// numbers. `None` means that all are integers.
    pub fn promoted(&self, operands: &[&str]) -> Option<DType> {
        let rank = |name: &&str| match self.get(name) {
            Argument::Tensor(tensor) if !tensor.dtype().is_integer() => {
                Some((1 + u8::from(!tensor.shape().is_empty()), tensor.dtype()))
            }
            Argument::Float(_) => Some((0, self.default_type)),
            _ => None,
        };
        let joined = |a: (u8, DType), b: (u8, DType)| match (a.1.size(), b.1.size()) {
            _ if a.0 != b.0 => [b, a][usize::from(a.0 > b.0)],
            (2, 2) if a.1 != b.1 => (a.0, DType::F32),
            (first, second) => [b, a][usize::from(first > second)],
        };
        operands.iter().filter_map(rank).reduce(joined).map(|(_, dtype)| dtype)
    }
}

/// Its values as f32.
pub fn widened(tensor: &Tensor) -> Result<Expr> {
    Ok(match tensor.dtype() {
        DType::F64 => convert(tensor, DType::F32)?.into(),
        _ => tensor.to(DType::F32),
    })
}

/// The one result of an op, rounded to its type.
pub fn rounded(values: &Expr, dtype: DType) -> Result<Vec<Tensor>> {
    Ok(vec![values.to(dtype).eval()?])
}
