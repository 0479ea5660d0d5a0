//! Products that tell one fma from a multiply and an add, and from an fma that rounds twice.

use samebits_core::loss_math::power_of_two;
use samebits_core::{DType, Random};

use super::Suite;
use super::gemm::{BLOCK128, MXFP8, Side, gemm};
use crate::case::Case;
use crate::data::{Data, from_values};

const SIDE: usize = 36;

fn product(dtype: DType, k: usize, [a, b]: [Vec<f32>; 2]) -> Case {
    let matrix = |values| from_values(dtype, &[SIDE, k], values);
    Case::new("gemm").tensor("a", matrix(a)).tensor("b", matrix(b))
}

/// Each output is c + u · v. For half of them, u · v is so near half of c's last place, 2^`unit`, that
/// even a sum in f64 lands on the tie. c is `lowest` units or a little more.
fn near_ties(random: &mut Random, lowest: u32, unit: i32) -> Case {
    // (1 + x)(1 - x) is just below 1, and (1 + y)(1 - y + y²) just above.
    let (x, y) = (power_of_two(-23), power_of_two(-11));
    let [u_size, v_size] = [unit / 2, unit - unit / 2].map(power_of_two);
    let (mut a, mut b) = (Vec::new(), Vec::new());
    for _ in 0..SIDE {
        let c = (lowest + random.below(1 << 20) as u32) as f32 * u_size * v_size;
        a.extend([c * random.pick(&[1.0, -1.0]), random.pick(&[1.0 + x, 1.0 + y]) * u_size]);
        let v = random.pick(&[1.0 - x, 1.0 - y + y * y]) * v_size;
        b.extend([1.0, v * random.pick(&[0.5, -0.5])]);
    }
    product(DType::F32, 2, [a, b])
}

pub(super) fn add_cases(suite: &mut Suite) {
    for (name, lowest, unit) in
        [("middling", 1 << 23, -23), ("tiny", 1 << 22, -149), ("huge", 1 << 23, 104)]
    {
        suite.add(format!("gemm-fused-ties-{name}"), move |random| near_ties(random, lowest, unit));
    }
    // u · v - u · v leaves the first product's rounding error.
    suite.add("gemm-fused-cancelling", |random| {
        let mut side = |sign: f32| {
            Vec::from_iter((0..SIDE).map(|_| random.in_binades(-9, 9)).flat_map(|x| [x, x * sign]))
        };
        product(DType::F32, 2, [side(1.0), side(-1.0)])
    });
    // Products of bf16 that underflow or overflow by themselves.
    for (name, lowest, highest) in [("tiny", -74, -66), ("huge", 63, 64)] {
        suite.add(format!("gemm-fused-bf16-{name}"), move |random| {
            let side =
                |()| Vec::from_iter((0..3 * SIDE).map(|_| random.in_binades(lowest, highest)));
            product(DType::Bf16, 3, [(); 2].map(side))
        });
    }
    for (name, other) in
        [("bf16", Side::plain(DType::Bf16)), ("mxfp8", MXFP8), ("block128", BLOCK128[1])]
    {
        for dtype in [DType::F32, DType::F16] {
            suite.add(format!("gemm-fused-{dtype}-and-{name}"), move |random| {
                gemm(random, Data::Wide, [Side::plain(dtype), other], &[13, 21, 150])
            });
        }
    }
}
