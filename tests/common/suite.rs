//! The conformance suite, with the reference's answers.

use std::sync::LazyLock;

use pollster::block_on;
use samebits::{Device, Result};
use samebits_conformance::case::Case;
use samebits_conformance::{check, run_guarded, suite};
use samebits_engine::file::Tensors;

pub type Answered = (String, Case, Result<Tensors>);

pub fn answered(full: bool) -> impl Iterator<Item = Answered> {
    let reference = super::reference();
    suite(full).into_iter().map(move |entry| {
        let case = entry.build();
        let answer = block_on(run_guarded(&case, &reference));
        (entry.name, case, answer)
    })
}

pub static CASES: LazyLock<Vec<Answered>> = LazyLock::new(|| answered(false).collect());

pub fn failure(device: &Device, (name, case, expected): &Answered) -> Option<String> {
    let failure = block_on(check(case, expected, device))?;
    Some(format!("{device:?}, {name}: {failure}"))
}

pub fn assert_conforms(device: &Device) {
    let failures: Vec<_> = CASES.iter().filter_map(|case| failure(device, case)).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
