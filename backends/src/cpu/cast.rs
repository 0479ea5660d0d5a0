//! Casts. Where scaling in f32 cannot round twice, they run on vectors.

use fearless_simd::{Level, dispatch};
use samebits_core::host::{self, HostMemory};
use samebits_core::loss_math::power_of_two;
use samebits_core::op::{Cast, LOG2_SCALE_RANGE, Log2Scale};
use samebits_core::{DType, Encoding, Error, Result};

use super::convert::{Run, Values, store};
use super::encode::Encoder;
use super::{RUN, TASK};
use crate::threads;

/// Scaled by up to this many binades, every FP8 value is still a normal f32.
const SAFE_BINADES: u32 = 100;

pub(super) fn cast(level: Level, op: Cast<'_>, memory: &HostMemory) -> Result<()> {
    let log2_scale = match op.log2_scale {
        Log2Scale::Host(k) => k,
        Log2Scale::Device(k) => host::slice(k)?[0],
    };
    if op.check_range && !LOG2_SCALE_RANGE.contains(&log2_scale) {
        memory.record(Some(Error::Log2ScaleOutOfRange(log2_scale)));
    }
    let (from, to, size) = (op.x.dtype, op.out.dtype, op.out.dtype.size());
    let touches_fp8 = matches!((from, to), (DType::Fp8(_), _) | (_, DType::Fp8(_)));
    let on_vectors = log2_scale == 0 || (touches_fp8 && log2_scale.unsigned_abs() <= SAFE_BINADES);
    let doubles = if from == DType::F64 { Some(host::slice::<f64>(op.x)?) } else { None };
    let x = Values::new(level, op.x)?;
    let encode = |value: f64| Encoding::of(to).encode(value, log2_scale, op.overflow);
    let encode_all = |values: &mut dyn Iterator<Item = f64>, out: &mut [u8]| {
        for (value, out) in values.zip(out.chunks_exact_mut(size)) {
            out.copy_from_slice(&encode(value).to_le_bytes()[..size]);
        }
    };

    threads::each_chunk(host::slice_mut::<u8>(op.out)?, [TASK * size, 1], |task, out| {
        let scratch = &mut [0.0; RUN];
        for (run, out) in (task * TASK / RUN..).zip(out.chunks_mut(RUN * size)) {
            let range = run * RUN..run * RUN + out.len() / size;
            if let Some(doubles) = doubles {
                encode_all(&mut doubles[range].iter().copied(), out);
            } else if !on_vectors {
                encode_all(&mut x.run(range, &mut scratch[..]).iter().map(|&x| x.into()), out);
            } else if let DType::Fp8(format) = to {
                let (multiplier, upcoming) =
                    (power_of_two(log2_scale), x.lookahead(range.start + x.lead()));
                let run = x.narrow_run(range.clone(), &mut scratch[..]);
                let needs_mending = dispatch!(level, simd => {
                    let mut encoder = Encoder::new(simd, format, op.overflow);
                    match run {
                        Run::F32(x) => encoder.run(x, || multiplier, out, upcoming),
                        Run::Bf16(x) => encoder.run(x, || multiplier, out, upcoming),
                    }
                    encoder.needs_mending()
                });
                if needs_mending {
                    let pairs = x.run(range, &mut scratch[..]).iter().zip(out);
                    for (&x, code) in pairs.filter(|(x, _)| !(*x * multiplier).is_finite()) {
                        *code = encode(x.into()) as u8;
                    }
                }
            } else {
                let values = &mut scratch[..range.len()];
                x.widen(range.start, values);
                if log2_scale != 0 {
                    values.iter_mut().for_each(|value| *value *= power_of_two(log2_scale));
                }
                store(level, values, to, out);
            }
        }
    });
    Ok(())
}
