//! A product has the sign that IEEE 754 gives it, and a lookup copies, also where the value is zero.

use samebits::DType;
use samebits_conformance::case::Case;
use samebits_engine::file::HostTensor;

use crate::common::{assert_same, every_backend, run, stored};

/// Runs `case` in each type, with these tensors, and compares the outputs that are named.
#[track_caller]
fn assert_gives(case: Case, inputs: &[(&str, &[usize], &[f32])], outputs: &[(&str, &[f32])]) {
    for device in every_backend() {
        for dtype in [DType::F32, DType::Bf16, DType::F16] {
            let case = inputs.iter().fold(case.clone(), |case, (name, shape, values)| {
                case.tensor(name, stored(values, dtype, shape))
            });
            let results = run(&case, &device);
            for &(name, values) in outputs {
                let found = &results[name];
                let expected = stored(values, found.dtype, &found.shape);
                assert_same(&format!("{name} from {dtype} on {device:?}"), &expected, found);
            }
        }
    }
}

#[test]
fn on_every_backend_a_gate_or_a_gradient_of_minus_zero_keeps_its_sign() {
    // relu(x) · gate, for x = 2, 2, 2 and the gates -0, 0, 3.
    assert_gives(
        Case::new("activation").option("activation", "reglu"),
        &[("x", &[1, 6], &[2.0, 2.0, 2.0, -0.0, 0.0, 3.0]), ("dy", &[1, 3], &[-1.0, -1.0, -0.0])],
        &[("y", &[-0.0, 0.0, 6.0]), ("dx", &[0.0, -0.0, -0.0, -2.0, -2.0, -0.0])],
    );
    // silu(-64) is negative, and silu(64) positive.
    assert_gives(
        Case::new("activation").option("activation", "swiglu"),
        &[("x", &[1, 4], &[-64.0, 64.0, -0.0, -0.0])],
        &[("y", &[0.0, -0.0])],
    );
}

#[test]
fn on_every_backend_dropout_keeps_minus_zero_unless_it_adds_plus_zero() {
    // So unlikely that nothing is dropped.
    let (case, x) = (Case::new("dropout").option("probability", 1e-9), [-0.0, -0.0, 0.0]);
    assert_gives(case.clone(), &[("x", &[1, 3], &x)], &[("y", &x)]);
    assert_gives(
        case,
        &[("x", &[1, 3], &x), ("residual", &[1, 3], &[-0.0, 0.0, -0.0])],
        &[("y", &[-0.0, 0.0, 0.0])],
    );
}

#[test]
fn on_every_backend_an_embedding_copies_minus_zero_and_its_gradient_starts_from_plus_zero() {
    assert_gives(
        Case::new("embedding").tensor("tokens", HostTensor::new(&[2i64, 0], &[2])),
        &[
            ("table", &[3, 2], &[-0.0, 0.0, 1.0, 2.0, 3.0, -0.0]),
            ("dy", &[2, 2], &[-0.0, 5.0, 0.0, -0.0]),
        ],
        &[("y", &[3.0, -0.0, -0.0, 0.0]), ("dtable", &[0.0, 0.0, 0.0, 0.0, 0.0, 5.0])],
    );
}
