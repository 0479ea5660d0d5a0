//! Finding the driver and NVRTC, the cache of kernels, and running out of memory.

use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use safetensors::Dtype;

use crate::common::command::Folder;
use crate::{EVAL, assert_right, emulated, sdk, with_case};

const CASE: &str = "quantize-tiny-and-zero-blocks";

/// The loader's path, with the driver but without NVRTC.
fn driver_folder() -> String {
    std::env::var("LD_LIBRARY_PATH")
        .unwrap()
        .split(':')
        .find(|folder| folder.contains("cuda-driver"))
        .unwrap()
        .into()
}

#[test]
fn what_is_missing_or_too_old_is_named() {
    let folder = with_case(CASE);
    let refused = |sm, environment: &[(&str, &str)], parts: &[&str]| {
        emulated(&folder, sm, environment, EVAL).assert_refused(parts)
    };
    refused("none", &[], &["finds no GPU"]);
    refused("90", &[("SAMEBITS_EMULATED_DRIVER", "11080")], &["too old", "11.8", "525"]);
    refused(
        "90",
        &[("SAMEBITS_CUDA_LIBRARIES", "nowhere")],
        &["NVRTC", "libnvrtc.so.13", "nowhere"],
    );
    let lib = sdk().join("lib");
    let only_13 =
        [("SAMEBITS_EMULATED_DRIVER", "12040"), ("SAMEBITS_CUDA_LIBRARIES", lib.to_str().unwrap())];
    refused("90", &only_13, &["NVRTC", "(libnvrtc.so.12)"]);
    emulated(&folder, "90,89", &[], "eval --backend cuda:2 --out-dir out case")
        .assert_refused(&["the last CUDA card is cuda:1"]);

    // A library of that name that has none of the driver's functions.
    std::fs::create_dir(folder.path("hollow")).unwrap();
    for name in ["libcuda.so", "libcuda.so.1"] {
        symlink(lib.join("libnvrtc.so.13"), folder.path("hollow").join(name)).unwrap();
    }
    refused("90", &[("LD_LIBRARY_PATH", "hollow")], &["lacks cuDriverGetVersion"]);
}

#[test]
fn auto_passes_over_a_card_that_it_cannot_use_and_says_so() {
    let folder = with_case(CASE);
    for (fault, warning) in [
        (("SAMEBITS_CUDA_LIBRARIES", "nowhere"), "skipping cuda: NVRTC"),
        (("SAMEBITS_EMULATED_DRIVER", "11080"), "skipping cuda: the NVIDIA driver is too old"),
    ] {
        let ran = emulated(&folder, "90", &[fault], "eval --out-dir out case");
        assert_right(&folder, &ran);
        assert!(ran.err.contains(warning), "{}", ran.err);
    }
}

#[test]
fn nvrtc_is_found_in_a_toolkit_in_a_wheel_or_already_loaded() {
    let (folder, driver, sdk) = (with_case(CASE), driver_folder(), sdk());
    let site = sdk.ancestors().nth(2).unwrap();
    for (name, place) in [
        ("CUDA_HOME", &*sdk),
        ("PYTHONPATH", site),
        ("SAMEBITS_CUDA_LIBRARIES", &sdk.join("lib")),
        // As PyTorch leaves it: without the library of its built-in functions.
        ("LD_PRELOAD", &sdk.join("lib/libnvrtc.so.13")),
    ] {
        // With a cache of its own, so that NVRTC has to work.
        let environment = [
            ("LD_LIBRARY_PATH", &*driver),
            (name, place.to_str().unwrap()),
            ("SAMEBITS_CUDA_CACHE", name),
        ];
        assert_right(&folder, &emulated(&folder, "90", &environment, EVAL));
    }
}

fn compiled(folder: &Folder) -> Vec<String> {
    folder.list("cache").into_iter().filter(|name| name != "trials").collect()
}

#[test]
fn kernels_are_cached_and_a_damaged_one_is_made_again() {
    let folder = with_case(CASE);
    let run = |sm| {
        assert_right(&folder, &emulated(&folder, sm, &[("SAMEBITS_CUDA_CACHE", "cache")], EVAL))
    };
    run("90");
    let [name] = &compiled(&folder)[..] else { panic!("{:?}", folder.list("cache")) };
    let path = folder.path("cache").join(name);
    let (whole, inode) = (std::fs::read(&path).unwrap(), path.metadata().unwrap().ino());
    run("90");
    assert_eq!(path.metadata().unwrap().ino(), inode, "it was compiled again");

    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [&flipped, &whole[..whole.len() / 2], &[]] {
        std::fs::write(&path, damaged).unwrap();
        run("90");
        assert!(std::fs::read(&path).unwrap() == whole);
    }
    run("89");
    assert_eq!(compiled(&folder).len(), 2);
    assert_eq!(
        path.metadata().unwrap().permissions().mode() & 0o022,
        0,
        "others may change the code"
    );
}

#[test]
fn a_cache_that_cannot_be_written_is_one_warning() {
    let folder = with_case("gemm-tensor-bell");
    let ran = emulated(&folder, "90", &[("SAMEBITS_CUDA_CACHE", "case/below-a-file")], EVAL);
    assert_right(&folder, &ran);
    assert_eq!(ran.err.matches("compiled kernels cannot be kept").count(), 1, "{}", ran.err);
}

#[test]
fn a_driver_that_refuses_machine_code_gets_ptx() {
    let folder = with_case(CASE);
    let environment = [("CUDA_FORCE_PTX_JIT", ""), ("SAMEBITS_CUDA_CACHE", "cache")];
    assert_right(&folder, &emulated(&folder, "90", &environment, EVAL));
    assert_eq!(compiled(&folder).len(), 2);
}

#[test]
fn exhausted_memory_is_an_error_and_the_next_case_runs() {
    let folder = with_case(CASE);
    let thin = |name, rows: &'static [usize]| (name, Dtype::F32, rows, &[][..]);
    folder.save("larger-than-all", "op=gemm", &[thin("a", &[2000, 0]), thin("b", &[2000, 0])]);
    let bytes = vec![0; 900_000];
    folder.save("larger-than-the-rest", "op=cast", &[("x", Dtype::F32, &[225_000], &bytes)]);
    for pools in ["1", "0"] {
        let environment =
            [("SAMEBITS_EMULATED_MEMORY", "1000000"), ("SAMEBITS_EMULATED_POOLS", pools)];
        let ran = emulated(
            &folder,
            "90",
            &environment,
            "eval --backend cuda --out-dir out larger-than-all larger-than-the-rest case",
        );
        ran.assert_refused(&[
            "larger-than-all: out of memory",
            "16000000 bytes are needed",
            "larger-than-the-rest: out of memory",
            "of 1000000 free",
        ]);
        assert_eq!(folder.list("out"), ["case"]);
        assert_eq!(folder.run("diff expected out/case").status, 0);
    }
}
