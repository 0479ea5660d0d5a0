//! Learns the rule of a card's tensor cores from their results, and compares it with our profile.

use pollster::block_on;
use samebits_backends::cuda::Cuda;
use samebits_conformance::judge::{Inquiry, Op};
use samebits_core::{Accumulate, DType, Format, Result, TensorCore};
use samebits_engine::Device;
use samebits_engine::device::Internals;
use serde::Serialize;

use super::steps::Finding;

const TYPES: [DType; 4] =
    [DType::Fp8(Format::E4m3), DType::Fp8(Format::E5m2), DType::Bf16, DType::F16];

#[derive(Serialize)]
struct Unit {
    format: String,
    profile: String,
    /// `None` if no rule fits.
    found: Option<String>,
    matches: bool,
}

pub(super) fn compare(device: &Device) -> Result<Finding> {
    let mut units = Vec::new();
    for dtype in TYPES {
        let Some(cuda) = device.backend_as::<Cuda>() else { break };
        let Some((profile, _)) = cuda.target().tensor_cores(dtype.size()) else { continue };
        // A kernel that fails its trial would be replaced by one that follows the profile.
        let card = Device::from_backend(cuda.without_trials()?);
        let inquiry = Inquiry::new(Op::Probe, &[("format".into(), dtype.to_string())].into())?;
        let multiplied = |case: &samebits_conformance::case::Case| {
            Ok(block_on(case.clone().option("accumulate", profile).run(&card))?
                .into_values()
                .collect())
        };
        let found = inquiry.run(multiplied)?.accumulate().map(String::from);
        let rule = |profile: Accumulate| TensorCore::of(profile, [dtype; 2]);
        let matches = found.as_deref().map(str::parse).transpose()?.and_then(rule) == rule(profile);
        units.push(Unit {
            format: dtype.to_string(),
            profile: profile.to_string(),
            found,
            matches,
        });
    }
    let differing = Vec::from_iter(units.iter().filter(|unit| !unit.matches).map(|unit| {
        let Unit { format, profile, found, .. } = unit;
        format!("{format}: expected {profile}, and found {}", found.as_deref().unwrap_or("no rule"))
    }));
    let summary = match (units.len(), differing.len()) {
        (0, _) => "we use no tensor cores of this card".into(),
        (count, 0) => format!("the tensor cores add as their profile says, for all {count} types"),
        (count, wrong) => {
            format!("the tensor cores DIFFER from their profile, for {wrong} of {count} types")
        }
    };
    let finding = Finding::new(summary, units, !differing.is_empty());
    Ok(Finding { lines: differing, ..finding })
}
