//! Random expressions on random layouts. The oracle stores every op's result, so a fused kernel that lost
//! a rounding would differ from it.

use samebits::DType::{Bf16, Bool, F16, F32, I8, I16, I32, I64, U8};
use samebits::{DType, Device, Expr, Tensor};
use samebits_core::Random;
use samebits_engine::device::Internals;

use super::oracle::Number::{self, Float, Integer};
use super::oracle::{Host, function};
use crate::common::{every_backend, full};

const TYPES: [DType; 12] = [F32, F32, F32, Bf16, F16, Bool, U8, I8, I16, I32, I64, I64];
const COMPARISONS: [&str; 6] = ["==", "!=", "<", "<=", ">", ">="];

fn functions(dtype: DType) -> &'static [&'static str] {
    match dtype {
        Bool => &["&", "|", "^", "!", "maximum", "minimum"],
        F32 | Bf16 | F16 => {
            &["+", "-", "*", "/", "neg", "abs", "sqrt", "mul_add", "maximum", "minimum"]
        }
        _ => &["+", "-", "*", "&", "|", "^", "!", "neg", "abs", "maximum", "minimum"],
    }
}

fn arity(name: &str) -> usize {
    match name {
        "neg" | "abs" | "sqrt" | "!" => 1,
        "mul_add" | "select" => 3,
        _ => 2,
    }
}

/// An expression, and what it should give.
type Both = (Expr, Host);

fn applied(name: &str, dtype: DType, shape: &[usize], operands: &[Both]) -> Both {
    let [a, b, c] = [0, 1, 2].map(|at| &operands[at % operands.len()].0);
    let expr = match name {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        "/" => a / b,
        "&" => a & b,
        "|" => a | b,
        "^" => a ^ b,
        "!" => !a,
        "neg" => -a,
        "abs" => a.abs(),
        "sqrt" => a.sqrt(),
        "mul_add" => a.mul_add(b, c),
        "maximum" => a.maximum(b),
        "minimum" => a.minimum(b),
        "==" => a.equal(b),
        "!=" => a.not_equal(b),
        "<" => a.less(b),
        "<=" => a.less_equal(b),
        ">" => a.greater(b),
        ">=" => a.greater_equal(b),
        _ => a.select(b, c),
    };
    let host = Host::from_fn(dtype, shape, |position| {
        function(name, dtype, &Vec::from_iter(operands.iter().map(|(_, host)| host.at(position))))
    });
    (expr, host)
}

fn converted((expr, host): &Both, dtype: DType) -> Both {
    (expr.to(dtype), Host::from_fn(dtype, &host.shape, |position| host.at(position)))
}

struct Maker {
    random: Random,
    device: Device,
    earlier: Vec<Both>,
}

impl Maker {
    fn new(device: &Device, seed: u64) -> Self {
        Self { random: Random::new(seed), device: device.guarded(24), earlier: Vec::new() }
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.random.below(count) == 0
    }

    fn number(&mut self, dtype: DType) -> Number {
        let random = &mut self.random;
        let (any, shift) = (random.bits(), random.below(64));
        match (dtype.is_integer(), random.below(8)) {
            _ if dtype == Bool => Integer(any as i64 & 1),
            (true, 0) => Integer(i64::MIN >> shift),
            (true, 1) => Integer(i64::MAX >> shift),
            // Next to a tie of f32.
            (true, 2) => Integer(((any as i64 >> 39) << (shift % 39)) + random.below(2) as i64),
            (true, _) => Integer(any as i64 >> shift),
            (false, 0) => Float(f32::from_bits(any as u32)),
            (false, 1) => {
                let edges =
                    [0.0, 1.0, 1e-45, 6e-8, 3e-8, 65520.0, 255.5, 2f32.powi(31), 2f32.powi(63)];
                let edge =
                    random.pick(&[&edges[..], &[f32::MAX, f32::INFINITY, f32::NAN]].concat());
                Float(edge * random.pick(&[1.0, -1.0]))
            }
            (false, 2) => Float(random.in_binades(-70, 70)),
            (false, _) => Float(random.in_binades(-3, 3)),
        }
    }

    fn side(&mut self) -> usize {
        if self.one_in(60) { 0 } else { self.random.pick(&[1, 2, 2, 3, 3, 4, 5, 7]) }
    }

    /// `host`, as a view of a larger tensor whose axes are in another order.
    fn laid(&mut self, host: &Host) -> Tensor {
        let (rank, mut order) = (host.shape.len(), Vec::new());
        for axis in 0..rank {
            order.insert(if self.one_in(2) { axis } else { self.random.below(axis + 1) }, axis);
        }
        let starts = Vec::from_iter((0..rank).map(|_| self.random.pick(&[0, 0, 0, 1, 3])));
        let whole = Vec::from_iter(
            order.iter().map(|&axis| starts[axis] + host.shape[axis] + self.random.below(2)),
        );
        let back =
            Vec::from_iter((0..rank).map(|axis| order.iter().position(|&it| it == axis).unwrap()));
        let stored = Host::from_fn(host.dtype, &whole, |position| {
            let own = Vec::from_iter(
                (0..rank).map(|axis| position[back[axis]].wrapping_sub(starts[axis])),
            );
            let is_inside = own.iter().zip(&host.shape).all(|(at, len)| at < len);
            if is_inside { host.at(&own) } else { Integer(77) }
        });
        let tensor = self.device.tensor_from_bytes(&stored.bytes(), host.dtype, &whole).unwrap();
        (0..rank).fold(tensor.permute(&back).unwrap(), |view, axis| {
            view.narrow(axis, starts[axis], host.shape[axis]).unwrap()
        })
    }

    fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Both {
        let host = Host::from_fn(dtype, shape, |_| self.number(dtype));
        (self.laid(&host).into(), host)
    }

    /// A shape that is broadcast to this one.
    fn smaller(&mut self, shape: &[usize]) -> Vec<usize> {
        let dropped = if self.one_in(4) { self.random.below(shape.len() + 1) } else { 0 };
        shape[dropped..].iter().map(|&len| if self.one_in(5) { 1 } else { len }).collect()
    }

    fn operand(&mut self, dtype: DType, shape: &[usize], depth: usize) -> Both {
        if !self.one_in(4) {
            let shape = self.smaller(shape);
            return self.expression(dtype, &shape, depth);
        }
        let host = Host::from_fn(dtype, &[], |_| self.number(dtype));
        match host.values[0] {
            Float(number) => (number.into(), host),
            Integer(number) => (number.into(), host),
        }
    }

    /// Indices below `len` that name elements of this shape.
    fn indices(&mut self, axis: usize, len: usize, named: &[usize]) -> Both {
        let side = |(other, &len)| if other != axis && self.one_in(3) { 1 } else { len };
        let each = Vec::from_iter(named.iter().enumerate().map(side));
        let (shape, dtype) = (
            if self.one_in(2) { each } else { vec![named[axis]] },
            self.random.pick(&[I64, I64, I32]),
        );
        let host = Host::from_fn(dtype, &shape, |_| Integer(self.random.below(len) as i64));
        (self.laid(&host).into(), host)
    }

    fn reduction(&mut self, dtype: DType, shape: &[usize], depth: usize) -> Both {
        let name = match dtype {
            F32 | Bf16 | F16 => self.random.pick(&["sum", "sum", "mean", "max", "min"]),
            I64 => self.random.pick(&["sum", "sum", "max", "min"]),
            _ => self.random.pick(&["max", "min"]),
        };
        let (mut sides, is_sum) =
            (Vec::from_iter(shape.iter().map(|&len| (len, false))), name == "sum");
        for _ in 0..self.random.below(3) {
            let len = if self.one_in(6) && sides.len() < 3 {
                70
            } else {
                self.side().max((!is_sum).into())
            };
            sides.insert(self.random.below(sides.len() + 1), (len, true));
        }
        let axes = Vec::from_iter((0..sides.len()).rev().filter(|&axis| sides[axis].1));
        let from = if is_sum && dtype == I64 { self.random.pick(&TYPES[5..]) } else { dtype };
        let (x, host) =
            self.expression(from, &Vec::from_iter(sides.iter().map(|side| side.0)), depth);
        let expr = match name {
            "sum" => x.sum(&axes),
            "mean" => x.mean(&axes),
            "max" => x.max(&axes),
            _ => x.min(&axes),
        };
        (expr, host.reduced(name, &axes))
    }

    fn expression(&mut self, dtype: DType, shape: &[usize], depth: usize) -> Both {
        let same =
            self.earlier.iter().rfind(|(_, host)| host.dtype == dtype && host.shape == shape);
        if let (Some(shared), true) = (same.cloned(), self.one_in(4)) {
            return shared;
        }
        let Some(depth) = depth.checked_sub(1) else { return self.tensor(dtype, shape) };
        let (axis, other) = (self.random.below(shape.len().max(1)), self.random.pick(&TYPES));
        let along = |len: usize| [&shape[..axis], &[len], &shape[axis + 1..]].concat();
        let made = match self.random.below(16) {
            0 | 1 => converted(&self.expression(other, shape, depth), dtype),
            2 | 3 if shape.iter().product::<usize>() < 200 => self.reduction(dtype, shape, depth),
            4 if !shape.is_empty() => {
                let len = self.side().max(1);
                let ((x, host), indices) =
                    (self.expression(dtype, &along(len), depth), self.indices(axis, len, shape));
                (x.gather(axis, indices.0), host.gathered(axis, &indices.1, shape))
            }
            5 if shape.get(axis).is_some_and(|&len| len > 0) => {
                let (named, adds) = (along(self.random.pick(&[0, 1, 3, 6, 20])), self.one_in(2));
                let ((x, host), indices) =
                    (self.expression(dtype, shape, depth), self.indices(axis, shape[axis], &named));
                let (source, values) = self.operand(dtype, &named, depth.min(1));
                let values = Host::from_fn(dtype, &named, |position| values.at(position));
                let expr = if adds {
                    x.scatter_add(axis, indices.0, source)
                } else {
                    x.scatter(axis, indices.0, source)
                };
                (expr, host.scattered(axis, &indices.1, &values, adds))
            }
            choice => {
                let (name, from) = match choice {
                    6 | 7 => ("select", dtype),
                    8..14 if dtype == Bool => (self.random.pick(&COMPARISONS), other),
                    _ => (self.random.pick(functions(dtype)), dtype),
                };
                let mut operands = vec![self.expression(from, shape, depth)];
                (1..arity(name).min(3 - usize::from(name == "select")))
                    .for_each(|_| operands.push(self.operand(from, shape, depth)));
                operands.rotate_right(self.random.below(2));
                if name == "select" {
                    let shape = self.smaller(shape);
                    operands.insert(0, self.expression(Bool, &shape, depth));
                }
                applied(name, dtype, shape, &operands)
            }
        };
        self.earlier.push(made.clone());
        made
    }
}

fn assert_right((expr, host): &Both, device: &Device, what: &str) {
    let found = expr.eval().unwrap_or_else(|error| panic!("{what} on {device:?}: {error}"));
    assert_eq!((found.dtype(), found.shape()), (host.dtype, &host.shape[..]), "{what}");
    let (found, expected, size) = (found.to_bytes().unwrap(), host.bytes(), host.dtype.size());
    for (index, (found, expected)) in found.chunks(size).zip(expected.chunks(size)).enumerate() {
        assert_eq!(found, expected, "{what} on {device:?}, element {index} of {expr:?}");
    }
}

/// A GPU compiles and tries each new kernel, so it gets fewer.
fn is_gpu(device: &Device) -> bool {
    !matches!(&*device.info().name, "reference" | "cpu")
}

#[test]
fn random_expressions_on_random_layouts_are_right_on_every_backend() {
    for device in every_backend() {
        let count = if is_gpu(&device) { 12 } else { 1500 } * if full() { 30 } else { 1 };
        for seed in 0..count {
            let mut maker = Maker::new(&device, seed);
            let rank = maker.random.pick(&[0, 1, 2, 2, 3, 3, 4, 6]);
            let shape = Vec::from_iter((0..rank).map(|_| maker.side().min(24 / rank / rank + 2)));
            let (dtype, depth) = (maker.random.pick(&TYPES), 2 + maker.random.below(4));
            assert_right(&maker.expression(dtype, &shape, depth), &device, &format!("seed {seed}"));
        }
    }
}

/// Random expressions hide some results behind a comparison or a NaN, so each function is also seen bare.
#[test]
fn each_function_and_conversion_is_right_for_each_type() {
    for device in every_backend().iter().filter(|device| full() || !is_gpu(device)) {
        let (mut maker, shape) = (Maker::new(device, 1), [3, 1100]);
        for &dtype in &TYPES[2..11] {
            let operands = [(); 3].map(|()| maker.tensor(dtype, &shape));
            let gives = functions(dtype).iter().map(|name| (name, dtype));
            for (name, result) in gives.chain(COMPARISONS.iter().map(|name| (name, Bool))) {
                let both = applied(name, result, &shape, &operands[..arity(name)]);
                assert_right(&both, device, &format!("{name} of {dtype}"));
            }
            for &to in &TYPES[2..11] {
                let there = converted(&operands[0], to);
                assert_right(&there, device, &format!("{dtype} to {to}"));
                assert_right(&converted(&there, F32), device, &format!("{dtype} by way of {to}"));
            }
        }
    }
}

#[test]
fn long_axes_are_reduced_and_indexed_on_every_backend_and_in_small_bindings() {
    #[allow(unused_mut, reason = "only wgpu adds one")]
    let mut devices = every_backend();
    #[cfg(feature = "wgpu")]
    if std::env::var_os("SAMEBITS_TEST_GPU").is_none() {
        use samebits_backends::webgpu::{Options, WebGpu, adapters};
        let mut options = Options::default();
        options.binding_bytes = Some(64 << 10);
        let adapter = pollster::block_on(adapters()).remove(0);
        devices.push(Device::from_backend(
            pollster::block_on(WebGpu::open(&adapter, options)).unwrap(),
        ));
    }
    for device in devices {
        let mut maker = Maker::new(&device, 2);
        let mut tame = |dtype, shape: &[usize]| {
            let host = Host::from_fn(dtype, shape, |_| Float(maker.random.in_binades(-3, 9)));
            (Expr::from(device.tensor_from_bytes(&host.bytes(), dtype, shape).unwrap()), host)
        };
        let (x, host) = tame(F32, &[40, 3, 700]);
        for axes in [&[0][..], &[1], &[2], &[0, 2], &[0, 1, 2]] {
            assert_right(&(x.sum(axes), host.reduced("sum", axes)), &device, &format!("{axes:?}"));
        }
        let cases = [(F32, [300, 130], 0, 90), (U8, [900, 77], 0, 50), (I64, [2, 9000], 1, 5000)];
        let cases = cases.map(|(dtype, shape, axis, count)| {
            let mut named = shape;
            named[axis] = count;
            (tame(dtype, &shape), axis, tame(dtype, &named))
        });
        for ((x, host), axis, (source, values)) in cases {
            let (indices, places) = maker.indices(axis, host.shape[axis], &values.shape);
            let gathered = (x.gather(axis, &indices), host.gathered(axis, &places, &values.shape));
            assert_right(&gathered, &device, "gather");
            let sums = (
                x.scatter_add(axis, indices, source),
                host.scattered(axis, &places, &values, true),
            );
            assert_right(&sums, &device, "scatter_add");
        }
    }
}
