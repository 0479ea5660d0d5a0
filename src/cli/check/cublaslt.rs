//! Compares the bits of the card's own profile with cuBLASLt's. Only `hopper` claims to have them; for
//! another profile the report says what was found, and the check does not fail.

use samebits_backends::cuda::{CublasLt, Cuda};
use samebits_conformance::data::{Data, floats};
use samebits_core::{Accumulate, Block, DType, Format, Random, Result, ScaleRule};
use samebits_engine::device::Internals;
use samebits_engine::file::HostTensor;
use samebits_engine::sharing::{elements, unshared};
use samebits_engine::{Device, GemmOptions, Scheme, Tensor, gemm, quantize};
use serde::Serialize;

use super::steps::Finding;

/// cuBLASLt picks its own split of K, so each up to this is tried. It deals K out in spans.
const MOST_PARTS: usize = 32;
const SPAN: usize = 128;
/// Its FP8 kernels take only sides that are multiples of this.
const ALIGNMENT: usize = 16;

#[derive(Serialize)]
#[serde(untagged)]
enum Details {
    Skipped { skipped: &'static str },
    Compared { profile: String, claimed: bool, products: Vec<Product> },
}

#[derive(Serialize)]
struct Product {
    shape: [usize; 3],
    out: String,
    fast: bool,
    /// The elements that differ under `split_k`, the split of K that comes closest.
    differing: usize,
    split_k: usize,
}

pub(super) fn compare(device: &Device, size: usize) -> Result<Finding> {
    let cuda = device.backend_as::<Cuda>().filter(|cuda| cuda.target().converts_fp8());
    let Some((cuda, profile)) = cuda.zip(device.info().native_profile) else {
        let why = "cuBLASLt has no FP8 on this card";
        return Ok(Finding::new(why.into(), Details::Skipped { skipped: why }, false));
    };
    let side = size.next_multiple_of(ALIGNMENT);
    let mut products = Vec::new();
    // One that fills the card, a ragged one, and one so deep that K may be split.
    for shape in [[side; 3], [80, 48, 400], [32, 16, side.max(1024)]] {
        for (out, fast) in [(DType::F32, false), (DType::F32, true), (DType::Bf16, false)] {
            let options = GemmOptions::default().accumulate(profile).fast(fast).out(out);
            products.push(search(device, cuda, shape, &options, out, fast)?);
        }
    }
    let (count, is_claimed) = (products.len(), profile == Accumulate::Hopper);
    let differing = products.iter().filter(|product| product.differing != 0).count();
    let summary = match differing {
        0 => format!("all {count} products have its bits under {profile}"),
        _ if is_claimed => format!("{differing} of {count} products DIFFER under {profile}"),
        _ => format!("{differing} of {count} products differ, as they may under {profile}"),
    };
    let details = Details::Compared { profile: profile.to_string(), claimed: is_claimed, products };
    Ok(Finding::new(summary, details, is_claimed && differing > 0))
}

fn search(
    device: &Device,
    cuda: &Cuda,
    shape @ [m, n, k]: [usize; 3],
    options: &GemmOptions,
    out: DType,
    fast: bool,
) -> Result<Product> {
    let (mut random, scheme) =
        (Random::new(11), Scheme::new(Format::E4m3, Block::Tensor, ScaleRule::F32));
    let mut operand = |rows| {
        quantize(&floats(&mut random, Data::Bell, DType::F32, &[rows, k]).upload(device)?, scheme)
    };
    let (a, b, mut d) = (operand(m)?, operand(n)?, device.zeros(out, &[m, n])?);
    let plan =
        CublasLt::plan(cuda, shape, [elements(a.scale())?, elements(b.scale())?], out, fast)?;
    plan.run(elements(a.codes())?, elements(b.codes())?, &unshared(&mut d)?)?;
    let bytes_of = |d: &Tensor| pollster::block_on(HostTensor::read(d)).map(|host| host.bytes);
    let theirs = bytes_of(&d)?;

    let mut closest = (usize::MAX, 0);
    for split_k in 1..=k.div_ceil(SPAN).min(MOST_PARTS) {
        let ours = bytes_of(&gemm(&a, &b, &options.clone().split_k(split_k))?)?;
        let pairs = ours.chunks(out.size()).zip(theirs.chunks(out.size()));
        closest = closest.min((pairs.filter(|(ours, theirs)| ours != theirs).count(), split_k));
        if closest.0 == 0 {
            break;
        }
    }
    Ok(Product { shape, out: out.to_string(), fast, differing: closest.0, split_k: closest.1 })
}
