//! Inputs on which quantizers go wrong.

use samebits_core::loss_math::power_of_two;
use samebits_core::{DType, Encoding, Overflow, Random, Tiling};
use samebits_engine::Scheme;
use samebits_engine::file::HostTensor;

use super::from_bits;

#[derive(Clone, Copy, PartialEq)]
enum Amax {
    /// The format's largest value times a power of two, so that every rule scales exactly.
    Largest,
    /// At or beside a fraction where some rule changes its answer.
    Edge,
    Any,
    Zero,
    Tiny,
    Huge,
    WithNan,
    Infinite,
}

use Amax::*;

/// Their number is a prime, so no column of a grid keeps to a few.
const KINDS: [Amax; 17] = [
    Largest, Edge, Any, Largest, Edge, Tiny, Largest, Edge, Zero, Any, Edge, WithNan, Largest,
    Edge, Huge, Tiny, Infinite,
];

/// A matrix whose blocks take turns at each kind of amax, from kind number `first` on. Scaled, most of their
/// values lie on a tie of the format, or one bit beside it.
pub fn hard_blocks(
    random: &mut Random,
    dtype: DType,
    scheme: Scheme,
    tiling: &Tiling,
    first: usize,
) -> HostTensor {
    let (input, format) = (Encoding::of(dtype), Encoding::of_format(scheme.format));
    let nudged = |random: &mut Random, value: f64| {
        let bits = input.encode(value, 0, Overflow::Saturate);
        bits.saturating_add_signed(random.pick(&[0, 0, 1, -1])).min(input.max_finite)
    };
    let mut members = vec![Vec::new(); tiling.blocks()];
    (0..tiling.elements())
        .for_each(|at| members[tiling.block_at(at / tiling.cols, at % tiling.cols)].push(at));

    let mut bits = vec![0; tiling.elements()];
    for (places, kind) in
        members.iter().zip(KINDS.iter().copied().cycle().skip(first % KINDS.len()))
    {
        let reach = input.max_exponent().min(30);
        let power =
            f64::from(power_of_two(random.below(reach as usize * 3 / 2) as i32 - reach / 2));
        let largest =
            f64::from(scheme.format.max_value()) / f64::from(power_of_two(format.max_exponent()));
        let amax = match kind {
            Largest => input.encode(largest * power, 0, Overflow::Saturate),
            Edge => {
                let fraction = random.pick(&[1.0, 1.5, 1.75, 1.875, 1.9375, largest]);
                nudged(random, fraction * power)
            }
            Zero => 0,
            Tiny => {
                let binades = random.pick(&[1, 12, 24]);
                1 + random.below(binades << input.fraction_bits) as u32
            }
            Huge => input.max_finite - random.below(2 << input.fraction_bits) as u32,
            _ => input.encode(
                f64::from(random.in_binades(0, 0).abs()) * power,
                0,
                Overflow::Saturate,
            ),
        };
        let multiplier =
            f64::from(scheme.scale_rule.derive(scheme.format, input.decode(amax) as f32).0);
        // If the amax stands alone, a kernel that overlooks it gets another scale.
        let most = amax.saturating_sub(random.pick(&[0, 2]) << input.fraction_bits);
        for &place in places {
            let codes =
                random.pick(&[2 << format.fraction_bits, format.max_finite, format.max_finite]);
            let code = random.below(codes as usize) as u32;
            let share = random.pick(&[0.5, 0.5, 0.5, 0.0, 0.3, 0.8]);
            let scaled = format.decode(code) * (1.0 - share) + format.decode(code + 1) * share;
            let size = if random.below(24) == 0 {
                0
            } else {
                nudged(random, scaled / multiplier).min(most)
            };
            bits[place] = size | random.pick(&[0, input.sign_bit()]);
        }
        let any = |random: &mut Random| places[random.below(places.len())];
        let (anywhere, sign) = (any(random), random.pick(&[0, input.sign_bit()]));
        bits[random.pick(&[places[0], places[places.len() - 1], anywhere, anywhere])] = amax | sign;
        match kind {
            WithNan => bits[any(random)] = input.nan,
            Infinite => bits[any(random)] = (input.max_finite + 1) | sign,
            _ => {}
        }
    }
    from_bits(dtype, &[tiling.rows, tiling.cols], bits.into_iter().map(u64::from))
}
