//! The card's own profile beside cuBLASLt: the same E4M3 operands, and a bf16 result.

use samebits_backends::cuda::{CublasLt, Cuda};
use samebits_core::{Block, DType, Error, Result, ensure};
use samebits_engine::device::Internals;
use samebits_engine::sharing::{elements, unshared};
use samebits_engine::{Device, GemmOptions, Quantized, Scheme, Tensor, convert, gemm, quantize};

use super::workloads::{Group, Job, bell, e4m3};

pub(super) fn group(device: &Device, side: usize, fast: bool) -> Result<Option<Group>> {
    let Some((cuda, profile)) = device.backend_as::<Cuda>().zip(device.info().native_profile)
    else {
        return Ok(None);
    };
    let [x, w] = [2, 3].map(|seed| bell(seed, DType::F32, [side, side]).upload(device));
    let (x, w) = (x?, w?);
    let options = GemmOptions::default().accumulate(profile).fast(fast).out(DType::Bf16);
    let (a, b) = (quantize(&x, e4m3(Block::Tensor))?, quantize(&w, e4m3(Block::Tensor))?);
    let ours = gemm(&a, &b, &options)?;
    let mut jobs = match baseline(cuda, [a, b], fast, &ours) {
        Err(Error::Unavailable(why)) => {
            if !fast {
                log::warn!("{}: no comparison with cuBLASLt: {why}", device.info().name);
            }
            return Ok(None);
        }
        job => vec![job?],
    };

    let schemes = [
        (if fast { "fast" } else { "tensor" }, [e4m3(Block::Tensor); 2]),
        ("row", [e4m3(Block::Row); 2]),
        ("block128", [Block::Tile(1, 128), Block::Tile(128, 128)].map(e4m3)),
        ("mxfp8", [Scheme::MXFP8; 2]),
    ];
    for &(name, [for_a, for_b]) in &schemes[..if fast { 1 } else { schemes.len() }] {
        let (a, b, options) = (quantize(&x, for_a)?, quantize(&w, for_b)?, options.clone());
        jobs.push(Job::new(format!("gemm {profile}, {name}, to bf16"), move || {
            gemm(&a, &b, &options)
        }));
    }
    Ok(Some(Group { shape: format!("{side}x{side}x{side}"), jobs }))
}

/// It is run once here, to see that it computes the product that `ours` holds.
fn baseline(cuda: &Cuda, [a, b]: [Quantized; 2], fast: bool, ours: &Tensor) -> Result<Job> {
    let scales = [elements(a.scale())?, elements(b.scale())?];
    let plan = CublasLt::plan(cuda, [ours.shape()[0]; 3], scales, ours.dtype(), fast)?;
    let mut d = ours.device().zeros(ours.dtype(), ours.shape())?;
    let run =
        move |d: &mut Tensor| plan.run(elements(a.codes())?, elements(b.codes())?, &unshared(d)?);
    run(&mut d)?;

    let values = |d: &Tensor| convert(d, DType::F32)?.to_vec::<f32>();
    let (mut error, mut size) = (0.0, 0.0);
    for (ours, theirs) in values(ours)?.into_iter().zip(values(&d)?) {
        error += f64::from(ours - theirs).abs();
        size += f64::from(ours).abs();
    }
    ensure!(
        error < 0.05 * size,
        Unavailable,
        "its result is {:.0}% away from ours",
        100.0 * error / size
    );
    Ok(Job::new(if fast { "cuBLASLt FP8, fast" } else { "cuBLASLt FP8" }, move || run(&mut d)))
}
