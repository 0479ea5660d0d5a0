//! Arithmetic on tensors. A GPU compiles a kernel for each expression, so these are few.

use samebits_core::op::product;
use samebits_core::{DType, Random};
use samebits_engine::file::HostTensor;

use super::Suite;
use crate::case::Case;
use crate::data::{Data, floats, from_bits};

fn values(random: &mut Random, dtype: DType, shape: &[usize]) -> HostTensor {
    if dtype.is_integer() {
        from_bits(dtype, shape, (0..product(shape)).map(|_| random.bits() >> random.below(40)))
    } else {
        floats(random, Data::Hostile, dtype, shape)
    }
}

fn indices(random: &mut Random, len: usize, shape: &[usize]) -> HostTensor {
    from_bits(DType::I64, shape, (0..product(shape)).map(|_| random.below(len) as u64))
}

/// Values of every size, with the special ones, and then as many where the functions bend.
fn arguments(random: &mut Random) -> HostTensor {
    const SPECIAL: [f32; 8] =
        [0.0, -0.0, 1.0, -1.0, 3.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let bits = |index| match index / 64 {
        0 => random.pick(&SPECIAL).to_bits().into(),
        1 => random.bits() >> 32,
        _ => random.in_binades(-3, 6).to_bits().into(),
    };
    from_bits(DType::F32, &[256], (0..256).map(bits))
}

/// A software adapter takes seconds to compile a long formula, so most are for the full suite.
fn add_functions(suite: &mut Suite, full: bool) {
    const ALWAYS: [&str; 6] = ["exp", "log", "sin", "floor", "order_key", "random_uniform"];
    let chosen = |functions: &'static str| {
        functions.split(' ').filter(move |it| full || ALWAYS.contains(it))
    };
    let unary = "exp exp2 expm1 log log2 log10 log1p sinh cosh tanh asinh acosh atanh sin cos tan asin acos erf \
        erfc erfinv round floor trunc order_key";
    for (functions, operands) in
        [(unary, &["a"][..]), ("pow atan2 hypot fmod copysign", &["a", "b"])]
    {
        for function in chosen(functions) {
            suite.add(format!("elementwise-{function}-f32"), move |random| {
                let case = Case::new("elementwise").option("function", function);
                operands.iter().fold(case, |case, name| case.tensor(name, arguments(random)))
            });
        }
    }
    for function in chosen("random_bits random_uniform random_normal random_exponential") {
        suite.add(format!("elementwise-{function}-i64"), move |random| {
            Case::new("elementwise")
                .option("function", function)
                .tensor("a", values(random, DType::I64, &[]))
                .tensor("b", values(random, DType::I64, &[256]))
        });
    }
}

pub(super) fn add_cases(suite: &mut Suite, full: bool) {
    use DType::{Bf16, F16, F32, I16, I32, I64, U8};
    for (function, dtype) in [("division", F16), ("multiplication", I64), ("less", I16)] {
        suite.add(format!("elementwise-{function}-{dtype}"), move |random| {
            Case::new("elementwise")
                .option("function", function)
                .tensor("a", values(random, dtype, &[3, 1, 131]))
                .tensor("b", values(random, dtype, &[5, 1]))
        });
    }
    add_functions(suite, full);
    for axis in 0..3 {
        suite.add(format!("reduce-sum-{axis}"), move |random| {
            let x = floats(random, Data::Wide, F32, &[35, 9, 67]);
            Case::new("reduce").option("axis", axis).tensor("x", x)
        });
    }
    for (name, laid) in [("slices", &[45][..]), ("elements", &[2, 45, 11])] {
        let indexing = move |random: &mut Random, op, dtype| {
            Case::new(op)
                .option("axis", 1)
                .tensor("x", values(random, dtype, &[2, 19, 11]))
                .tensor("indices", indices(random, 19, laid))
        };
        for dtype in [U8, Bf16, F32, I64] {
            suite.add(format!("gather-{name}-{dtype}"), move |random| {
                indexing(random, "gather", dtype)
            });
        }
        for (dtype, adds) in [(F32, true), (I32, false), (I64, true)] {
            suite.add(format!("scatter-{name}-{dtype}"), move |random| {
                let source = values(random, dtype, &[2, 45, 11]);
                indexing(random, "scatter", dtype).option("add", adds).tensor("source", source)
            });
        }
    }
}
