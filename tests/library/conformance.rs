//! Every way to run the kernels gives the reference's bytes, and the reference gives yesterday's.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use samebits::{Device, Error};
use samebits_backends::cpu::{Cpu, SimdLevel};
use samebits_conformance::{random_case, suite};
use samebits_engine::device::Internals;
use samebits_engine::file::{HostTensor, digest};

use crate::common;
use crate::common::suite::{CASES, answered, assert_conforms, failure};

#[test]
fn cpu_conforms_at_every_simd_level() {
    let levels = SimdLevel::available();
    assert!(levels.len() > 1, "this processor has no SIMD level to compare");
    let devices: Vec<_> =
        levels.into_iter().map(|level| Device::from_backend(Cpu::new(level).unwrap())).collect();
    assert_eq!(devices[0].info().description.starts_with("neon"), cfg!(target_arch = "aarch64"));
    devices.iter().for_each(assert_conforms);
}

#[test]
fn cpu_conforms_on_any_number_of_threads() {
    for threads in [1, 3, 16] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| assert_conforms(&common::cpu()));
    }
}

#[cfg(feature = "wgpu")]
mod wgpu {
    use pollster::block_on;
    use samebits_backends::webgpu::{Options, TileShape, WebGpu, adapters};

    use super::*;

    fn open(configure: impl FnOnce(&mut Options)) -> Device {
        let mut options = Options::default();
        configure(&mut options);
        let found = block_on(adapters());
        let adapter =
            found.first().expect("no wgpu adapter; scripts/test.sh installs software ones");
        let device = Device::from_backend(block_on(WebGpu::open(adapter, options)).unwrap());
        // Otherwise a native kernel could break, be refused, and leave every case passing. A real
        // GPU may refuse one for its own reasons.
        if device.info().software_adapter {
            let expected = if options.integer_only { "integer" } else { "native" };
            let forms = device.kernel_forms().unwrap();
            assert!(forms.iter().all(|(_, form)| form == expected), "{forms:?}");
        }
        device
    }

    #[test]
    fn conforms_in_the_native_form_without_subgroups() {
        assert_conforms(&open(|options| {
            options.tiles = Some(TileShape::Direct);
            options.without_subgroups = true;
        }));
    }

    #[test]
    fn conforms_in_the_integer_form() {
        assert_conforms(&open(|options| options.integer_only = true));
    }

    #[test]
    fn conforms_with_subgroups_the_gpu_tile_shape_and_tensors_larger_than_a_binding() {
        assert_conforms(&open(|options| {
            options.tiles = Some(TileShape::Wide);
            options.binding_bytes = Some(64 << 10);
        }));
    }
}

#[test]
#[ignore = "a long sweep"]
fn every_backend_conforms_on_the_full_suite() {
    let devices = common::every_backend();
    for case in answered(true) {
        assert_eq!(devices[1..].iter().find_map(|device| failure(device, &case)), None);
    }
}

static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(common::every_backend);

proptest! {
    #![proptest_config(Config {
        cases: 300,
        rng_seed: RngSeed::Fixed(2026),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    })]

    #[test]
    fn random_cases_give_one_answer_on_cpu_and_wgpu(seed: u64) {
        let case = random_case(seed);
        let expected = Ok(common::run(&case, &DEVICES[0]));
        let answered = (format!("seed {seed}"), case, expected);
        prop_assert_eq!(DEVICES[1..].iter().find_map(|device| failure(device, &answered)), None);
    }
}

#[test]
fn names_are_unique() {
    let mut names: Vec<_> = suite(true).into_iter().map(|entry| entry.name).collect();
    names.sort();
    assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
}

/// Compares digests with a file of `name digest` lines. `SAMEBITS_BLESS=1` adds those of new cases, and
/// never changes one.
fn assert_golden(file: &str, digests: impl Iterator<Item = (String, String)>) {
    let path = format!("{}/tests/fixtures/{file}", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(&path).unwrap();
    let mut golden: BTreeMap<_, _> = text.lines().filter_map(|line| line.split_once(' ')).collect();
    let (mut changes, mut additions) = (String::new(), String::new());
    for (name, found) in digests {
        match golden.remove(name.as_str()) {
            Some(expected) if expected == found => {}
            Some(_) => changes += &format!("{name} {found}\n"),
            None => additions += &format!("{name} {found}\n"),
        }
    }
    assert!(changes.is_empty(), "these differ from {file}:\n{changes}");
    assert!(golden.is_empty(), "cases have gone: {:?}", golden.keys());
    if !additions.is_empty() {
        assert!(std::env::var_os("SAMEBITS_BLESS").is_some(), "no digests yet for:\n{additions}");
        std::fs::write(path, text.clone() + &additions).unwrap();
    }
}

/// Otherwise a new result digest could stand for another question, and not for another answer.
#[test]
fn inputs_have_their_golden_digests() {
    let digests = suite(false).into_iter().map(|entry| {
        let case = entry.build();
        let options = case.options.iter().map(|(name, value)| format!("{name}={value}"));
        let words =
            [case.op.clone()].into_iter().chain(options).chain(case.tensors.keys().cloned());
        let text = Vec::from_iter(words).join(" ");
        let text = HostTensor::new(text.as_bytes(), &[text.len()]);
        (entry.name, digest([&text].into_iter().chain(case.tensors.values()))[..16].into())
    });
    assert_golden("golden-inputs.txt", digests);
}

/// Result bits are part of the interface.
#[test]
fn results_have_their_golden_digests() {
    let digests = CASES.iter().map(|(name, _, answer)| {
        let found = match answer {
            Ok(tensors) => digest(tensors.values())[..16].to_string(),
            Err(Error::TargetOutOfRange { row, target, .. }) => {
                format!("bad target {target} in row {row}")
            }
            Err(Error::Log2ScaleOutOfRange(value)) => format!("bad log2_scale {value}"),
            Err(error) => panic!("{name} is not a valid case: {error}"),
        };
        (name.clone(), found)
    });
    assert_golden("golden.txt", digests);
}

/// Most of their cases are in the full suite alone.
#[test]
fn functions_have_their_golden_digests() {
    let entries = suite(true).into_iter().filter(|entry| entry.name.starts_with("elementwise-"));
    let digests = entries.map(|entry| {
        let found = common::run(&entry.build(), &common::cpu());
        (entry.name, digest(found.values())[..16].into())
    });
    assert_golden("golden-functions.txt", digests);
}
