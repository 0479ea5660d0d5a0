//! Dropout against its written rule, with a generator of the test's own.

use samebits::DType;
use samebits_conformance::case::Case;
use samebits_engine::file::HostTensor;

use crate::common::{
    assert_same, cases_of, doubles, every_backend, option, reference, run, stored,
};

/// Threefry-2x32 with 20 rounds, as its paper states it.
pub fn threefry(key: [u32; 2], [mut x, mut y]: [u32; 2]) -> [u32; 2] {
    let schedule = [key[0], key[1], key[0] ^ key[1] ^ 0x1BD1_1BDA];
    for round in 0..=20 {
        if round % 4 == 0 {
            let count = round / 4;
            x = x.wrapping_add(schedule[count % 3]);
            y = y.wrapping_add(schedule[(count + 1) % 3]).wrapping_add(count as u32);
        }
        if round < 20 {
            x = x.wrapping_add(y);
            y = y.rotate_left([13, 15, 26, 6, 17, 29, 16, 24][round % 8]) ^ x;
        }
    }
    [x, y]
}

fn draw(key: [u32; 2], row: usize, col: usize) -> u32 {
    let [first, second] = threefry(key, [row as u32, (col / 4) as u32]);
    [first % 65536, first / 65536, second % 65536, second / 65536][col % 4]
}

pub fn is_dropped(key: [u32; 2], probability: f64, row: usize, col: usize) -> bool {
    f64::from(draw(key, row, col)) < (probability * 65536.0).floor()
}

fn expected(case: &Case) -> HostTensor {
    let (probability, seed) = (option(case, "probability", 0.1), option(case, "seed", 0u64));
    let (x, residual) = (&case.tensors["x"], case.tensors.get("residual").map(doubles));
    let (key, cols) = (threefry([seed as u32, (seed >> 32) as u32], [0, 0]), x.shape[1]);
    let values = doubles(x).into_iter().enumerate().map(|(index, x)| {
        let y = match is_dropped(key, probability, index / cols, index % cols) {
            true => 0.0,
            false => x as f32 * (1.0 / (1.0 - probability)) as f32,
        };
        residual.as_ref().map_or(y, |residual| y + residual[index] as f32)
    });
    stored(&Vec::from_iter(values), x.dtype, &x.shape)
}

#[test]
fn the_tests_generator_gives_a_published_answer() {
    let (key, counter) = ([0x1319_8A2E, 0x0370_7344], [0x243F_6A88, 0x85A3_08D3]);
    assert_eq!(threefry(key, counter), [0xC492_3A9C, 0x483D_F7A0]);
}

#[test]
fn the_suites_results_follow_the_rule() {
    let cases = cases_of(&["dropout"]).into_iter();
    // At 0, the input is handed on untouched, with its own NaNs.
    for (name, case) in cases.filter(|(_, case)| option(case, "probability", 0.1) > 0.0) {
        assert_same(&name, &expected(&case), &run(&case, &reference())["y"]);
    }
}

/// The long row is cut into tasks at columns that are no multiples of 4.
#[test]
fn on_every_backend_a_draw_that_equals_the_threshold_is_kept() {
    let first_draw = f64::from(draw(threefry([7, 0], [0, 0]), 0, 0));
    for device in every_backend() {
        for (threshold, is_kept) in
            [(first_draw + 0.9, true), (first_draw + 1.0, false), (65536.0, false)]
        {
            for shape @ [rows, cols] in [[1, 40_006], [301, 7]] {
                let case = Case::new("dropout")
                    .option("probability", threshold / 65536.0)
                    .option("seed", 7)
                    .tensor("x", stored(&vec![1.0; rows * cols], DType::F32, &shape));
                let y = &run(&case, &device)["y"];
                assert_same(&format!("{device:?}"), &expected(&case), y);
                assert_eq!(doubles(y)[0] != 0.0, is_kept);
            }
        }
    }
}
