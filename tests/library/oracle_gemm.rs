//! The reference's GEMM against the real product in f64, and against the contract's steps redone on
//! the case file's own tensors.

use samebits::{
    Accumulate, Block, DType, Format, GemmOptions, ScaleRule, Scheme, gemm, quantize, quantize_both,
};
use samebits_conformance::case::Case;
use samebits_core::Random;
use samebits_engine::file::HostTensor;

use crate::common::{
    self, assert_same, block_of, cases_of, doubles, fp8_value, option, out_dtype, reference, run,
    stored,
};

struct Side {
    values: Vec<f64>,
    scales: Vec<f64>,
    shape: Vec<usize>,
    grid: Vec<usize>,
    block: Block,
    transposed: bool,
    least_exponent: i32,
    /// Whether it has E8M0 scales for every 32 values of k.
    is_mx: bool,
    /// Each row's values with their scales, by item. Every output reads two rows, so they are found once.
    rows: Vec<Vec<Vec<(f64, f64)>>>,
}

impl Side {
    fn new(case: &Case, name: &str, items: usize, rows: usize) -> Self {
        let (tensor, scale) = (&case.tensors[name], case.tensors.get(&format!("scale_{name}")));
        let format = option(case, &format!("format_{name}"), Format::E4m3);
        let codes = || tensor.bytes.iter().map(|&code| fp8_value(format, code)).collect();
        let block = option(case, &format!("block_{name}"), Block::Tensor);
        let transposed = option(case, &format!("transpose_{name}"), false);
        let has_mx_block =
            block == if transposed { Block::Tile(32, 1) } else { Block::Tile(1, 32) };
        let side = Self {
            values: if tensor.dtype == DType::U8 { codes() } else { doubles(tensor) },
            scales: scale.map_or(Vec::new(), doubles),
            shape: tensor.shape.clone(),
            grid: scale.map_or(Vec::new(), |scale| scale.shape.clone()),
            block,
            transposed,
            least_exponent: match (tensor.dtype, format) {
                (DType::U8, Format::E4m3) => -6,
                (DType::U8 | DType::F16, _) => -14,
                _ => -126,
            },
            is_mx: has_mx_block && scale.is_some_and(|scale| scale.dtype == DType::U8),
            rows: Vec::new(),
        };
        let row = |item, i| {
            (0..side.k()).map(|k| (side.value(item, i, k), side.scale(item, i, k))).collect()
        };
        let rows = (0..items).map(|item| (0..rows).map(|i| row(item, i)).collect()).collect();
        Self { rows, ..side }
    }

    fn k(&self) -> usize {
        self.shape[self.shape.len() - 1 - usize::from(self.transposed)]
    }

    fn block_depth(&self) -> Option<usize> {
        let Block::Tile(rows, cols) = self.block else { return None };
        Some(if self.transposed { rows } else { cols })
    }

    fn pick(values: &[f64], shape: &[usize], item: usize, [row, col]: [usize; 2]) -> f64 {
        let (leading, [rows, cols]) = shape.split_last_chunk().unwrap();
        values[(if leading.is_empty() { 0 } else { item } * rows + row) * cols + col]
    }

    fn stored(&self, row: usize, k: usize) -> [usize; 2] {
        if self.transposed { [k, row] } else { [row, k] }
    }

    fn value(&self, item: usize, row: usize, k: usize) -> f64 {
        Self::pick(&self.values, &self.shape, item, self.stored(row, k))
    }

    fn scale(&self, item: usize, row: usize, k: usize) -> f64 {
        let [row, col] = self.stored(row, k);
        if self.grid.is_empty() {
            1.0
        } else {
            Self::pick(&self.scales, &self.grid, item, block_of(self.block, row, col))
        }
    }
}

/// Calls `check` with each case, its operands, its result, and each output's item, row,
/// column and bias.
fn each_case(
    check: impl Fn(&str, &Case, [&Side; 2], &HostTensor, &mut dyn Iterator<Item = ([usize; 3], f64)>),
) {
    for (name, case) in cases_of(&["gemm"]) {
        let d = &run(&case, &reference())["d"];
        let (leading, &[m, n]) = d.shape.split_last_chunk().unwrap();
        let bias = case.tensors.get("bias").map_or(vec![0.0; n], doubles);
        let mut outputs = (0..d.shape.iter().product())
            .map(|i: usize| ([i / n / m, i / n % m, i % n], bias[i % n]));
        let side = |name, rows| Side::new(&case, name, leading.iter().product(), rows);
        check(&name, &case, [&side("a", m), &side("b", n)], d, &mut outputs);
    }
}

/// A tensor core's sum of `products` from `c`, on integer significands. Each product is its two
/// factors as (value, least exponent, exponent of its scale).
fn chain(
    [block, aligned, kept, least]: [i32; 4],
    rounding: &str,
    c: f32,
    products: &[[(f64, i32, i32); 2]],
) -> f32 {
    // (significand with 30 fraction bits, exponent)
    let split = |(value, least, scale): (f64, i32, i32)| {
        let exponent = ((value.to_bits() >> 52 & 0x7FF) as i32 - 1023).max(least);
        ((value * 2f64.powi(30 - exponent)) as i128, exponent + scale)
    };
    let toward_zero =
        |integer: i128, bits: i32| integer.signum() * (integer.abs() >> bits.clamp(0, 100));
    products.chunks(block as usize).fold(c, |c, products| {
        let specials =
            products.iter().map(|[a, b]| a.0 * b.0).chain([c.into()]).filter(|x| !x.is_finite());
        if let Some(special) = specials.reduce(|sum, x| sum + x) {
            return special as f32;
        }
        let pairs = products
            .iter()
            .copied()
            .chain([[(c.into(), -126, 0), (1.0, 0, 0)]])
            .map(|pair| pair.map(split));
        let terms: Vec<_> =
            pairs.map(|[a, b]| (a.0 * b.0, a.1 + b.1)).filter(|term| term.0 != 0).collect();
        let largest = terms.iter().fold(least, |largest, term| largest.max(term.1));
        let sum: i128 = terms
            .iter()
            .map(|&(integer, exponent)| toward_zero(integer, 60 - aligned + largest - exponent))
            .sum();
        let (unit, top) =
            (largest - aligned, sum.unsigned_abs().checked_ilog2().unwrap_or(0) as i32);
        let dropped = ((unit + top).max(-126) - kept - unit).max(0);
        let step = 1i128 << dropped;
        let (below, rest) = (sum.div_euclid(step), sum.rem_euclid(step));
        let goes_up = match rounding {
            "nearest" => 2 * rest > step || (2 * rest == step && below % 2 != 0),
            "up" => rest > 0,
            "down" => false,
            _ => rest > 0 && sum < 0,
        };
        ((below + i128::from(goes_up)) as f64 * 2f64.powi(unit + dropped)) as f32
    })
}

#[test]
fn every_result_is_the_contracts() {
    each_case(|name, case, [a, b], d, outputs| {
        let profile = option(case, "accumulate", "f32".to_string());
        let field = |key| profile.split(',').find_map(|pair| pair.strip_prefix(key));
        let number = |key| field(key).unwrap().parse().unwrap();
        let rule = match (&*profile, case.tensors["a"].dtype.size()) {
            ("f32", _) => None,
            ("ada", 1) => Some([16, 13, 13, -132]),
            ("hopper", 1) => Some([32, 13, 13, -133]),
            ("blackwell", 1) => Some([32, 25, 23, -133]),
            ("ada", _) | ("block=8,align=24,result=23,round=truncate", 2) => {
                Some([8, 24, 23, -132])
            }
            ("hopper" | "blackwell", _) => Some([16, 25, 23, -133]),
            _ => Some([number("block="), number("align="), number("result="), -133]),
        };
        let is_mx = option(case, "accumulate", Accumulate::F32) == Accumulate::Blackwell
            && a.is_mx
            && b.is_mx;
        let depths = [a.block_depth(), b.block_depth()];
        let has_blocks = depths != [None; 2];
        let part = a.k().div_ceil(128).div_ceil(option(case, "split_k", 1)).max(1) * 128;
        let shortest = depths.iter().flatten().fold(128, |x, &y| x.min(y));
        let span = if is_mx || option(case, "fast", false) { part } else { shortest };
        let c = case.tensors.get("c").map_or(vec![0.0], doubles);

        let expected = outputs.enumerate().map(|(index, ([item, i, j], bias))| {
            let (x, y) = (&a.rows[item][i], &b.rows[item][j]);
            let scale = |k: usize| if is_mx { 1.0 } else { (x[k].1 * y[k].1) as f32 };
            let factor = |side: &Side, (value, scale): (f64, f64)| match is_mx {
                true if scale.is_nan() => (scale, 0, 0),
                true => (value, side.least_exponent, scale.log2() as i32),
                false => (value, side.least_exponent, 0),
            };
            let (mut total, mut parts) = (0.0f32, 0.0f32);
            for start in (0..a.k()).step_by(span) {
                let end = a.k().min(start + span);
                let pairs = x[start..end].iter().zip(&y[start..end]);
                let t = match rule {
                    Some(rule) => chain(
                        rule,
                        field("round=").unwrap_or("truncate"),
                        if start == 0 { c[index % c.len()] as f32 } else { 0.0 },
                        &Vec::from_iter(pairs.map(|(&x, &y)| [factor(a, x), factor(b, y)])),
                    ),
                    None => pairs.fold(0.0, |t, (x, y)| (x.0 as f32).mul_add(y.0 as f32, t)),
                };
                total = if has_blocks { t.mul_add(scale(start), total) } else { total + t };
                if end % part == 0 || end == a.k() {
                    (parts, total) = (parts + total, 0.0);
                }
            }
            if has_blocks {
                parts + bias as f32
            } else {
                parts.mul_add((a.scale(item, i, 0) * b.scale(item, j, 0)) as f32, bias as f32)
            }
        });
        assert_same(name, &stored(&expected.collect::<Vec<_>>(), out_dtype(case), &d.shape), d);
    });
}

#[test]
fn on_every_backend_each_step_of_the_f32_profile_rounds_once() {
    let two = |exponent| 2f64.powi(exponent);
    let (above, below) = (1.0 + two(-23), 1.0 - two(-23));
    let odd_subnormal = two(-127) + two(-149);
    // c + u · v. In the comments is what a rounded product would give.
    let sums = [
        // 0, since the product 1 - 2^-46 rounds to 1.
        (DType::F32, [-1.0, above, below], -two(-46)),
        // The next value up: the sum is 2^-46 of half a last place short of a tie.
        (DType::F32, [above, above * two(-12), below * two(-12)], above),
        (DType::F32, [odd_subnormal, above * two(-75), below * two(-75)], odd_subnormal),
        // Infinity.
        (DType::Bf16, [-two(127), two(64), two(64)], two(127)),
    ];
    for device in common::every_backend() {
        for (dtype, [c, u, v], expected) in sums {
            let row = |values: [f64; 2]| stored(&values.map(|x| x as f32), dtype, &[1, 2]);
            let case = Case::new("gemm").tensor("a", row([c, u])).tensor("b", row([1.0, v]));
            assert_eq!(
                doubles(&run(&case, &device)["d"]),
                [expected],
                "{device:?}: {c} + {u} · {v}"
            );
        }
    }
}

#[test]
fn the_f32_profile_is_within_f32_rounding_of_the_real_product() {
    each_case(|name, case, [a, b], d, outputs| {
        // The bound assumes that nothing underflows or overflows on the way.
        let is_wild =
            ["extreme", "hostile", "random", "tiny", "huge"].iter().any(|kind| name.contains(kind));
        if is_wild || option(case, "accumulate", Accumulate::F32) != Accumulate::F32 {
            return;
        }
        for (found, ([item, i, j], bias)) in doubles(d).into_iter().zip(outputs) {
            let pairs = a.rows[item][i].iter().zip(&b.rows[item][j]);
            let terms = pairs.map(|(x, y)| x.0 * x.1 * y.0 * y.1);
            let (exact, size) =
                terms.fold((bias, bias.abs()), |(sum, size), term| (sum + term, size + term.abs()));
            let last_rounding = match d.dtype {
                DType::F16 if exact.abs() > 65_000.0 => continue,
                DType::F16 => exact.abs() / 2048.0 + 3e-8,
                DType::Bf16 => exact.abs() / 256.0,
                _ => 0.0,
            };
            let bound = size * (132 + a.k() / 32) as f64 * 2f64.powi(-24) + last_rounding;
            assert!(
                (found - exact).abs() <= bound,
                "{name} at {item}, {i}, {j}: {found}, not {exact}"
            );
        }
    });
}

#[test]
fn quantized_batches_and_transposes_need_no_care_from_the_caller() {
    let mut random = Random::new(7);
    let [x, w] =
        [3 * 50 * 200, 3 * 40 * 200].map(|len| (0..len).map(|_| random.bell()).collect::<Vec<_>>());
    let options = GemmOptions::default();
    for device in common::every_backend() {
        let tensor = |values: &[f32], shape: &[usize]| {
            device.tensor(&values[..shape.iter().product()], shape).unwrap()
        };
        let bytes =
            |result: samebits::Result<samebits::Tensor>| result.unwrap().to_bytes().unwrap();

        // Blocks of 128 rows run across items of 50.
        let squares = Scheme::new(Format::E4m3, Block::Tile(128, 128), ScaleRule::F32);
        let in_squares = |values, shape| quantize(&tensor(values, shape), squares).unwrap();
        let (batch, tall, weight) = (
            in_squares(&x, &[3, 50, 200]),
            in_squares(&x, &[150, 200]),
            in_squares(&w, &[40, 200]),
        );
        assert_eq!(gemm(&batch, &weight, &options).unwrap().shape(), [3, 50, 40]);
        assert!(bytes(gemm(&batch, &weight, &options)) == bytes(gemm(&tall, &weight, &options)));

        let mx = |values, shape| quantize(&tensor(values, shape), Scheme::MXFP8).unwrap();
        let items = (0..3).map(|item| {
            bytes(gemm(
                &mx(&x[item * 10_000..], &[50, 200]),
                &mx(&w[item * 8000..], &[40, 200]),
                &options,
            ))
        });
        assert!(
            bytes(gemm(&mx(&x, &[3, 50, 200]), &mx(&w, &[3, 40, 200]), &options))
                == items.collect::<Vec<_>>().concat()
        );

        let (_, columnwise) = quantize_both(&tensor(&x, &[150, 200]), Scheme::MXFP8).unwrap();
        let copied = columnwise.transpose().unwrap();
        assert!(
            bytes(gemm(columnwise.t(), columnwise.t(), &options))
                == bytes(gemm(&copied, &copied, &options))
        );
    }
}
