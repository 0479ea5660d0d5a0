//! The tensor cores against sums measured on hardware, in `$SAMEBITS_VECTORS/tensor-cores`.

use std::path::Path;

use crate::gemm::{Gemm, assert_same};
use crate::harness::{Gpu, emulated};
use crate::host::{BF16, E4M3, E5M2, F16, Format};

const TILE: usize = 64;

/// The elements of one tensor in a safetensors file.
fn tensor(file: &[u8], name: &str, size: usize) -> Vec<u32> {
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let (_, entry) = str::from_utf8(header).unwrap().split_once(&format!("\"{name}\":{{")).unwrap();
    let (_, offsets) = entry.split_once("\"data_offsets\":[").unwrap();
    let mut offsets = offsets.split([',', ']']).map(|offset| offset.parse::<usize>().unwrap());
    let bytes = &data[offsets.next().unwrap()..offsets.next().unwrap()];
    let element =
        |bytes: &[u8]| bytes.iter().rev().fold(0, |all, &byte| all << 8 | u32::from(byte));
    bytes.chunks(size).map(element).collect()
}

/// Each measured sum lies on the diagonal of a product.
fn check(gpu: &Gpu, path: &Path, format: Format, width: Option<usize>) {
    let file = std::fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let [a, b] = ["a", "b"].map(|name| tensor(&file, name, format.bytes()));
    let ([c, d], depth) = (["c", "d"].map(|name| tensor(&file, name, 4)), 32 / format.bytes());
    assert_eq!(d.len(), 5000);
    let mut gemm = Gemm::random([format; 2], [TILE, TILE, depth]);
    let kernel = gpu.load(&gemm.ptx(gpu, width, ""), "gemm").unwrap();
    let mut found = Vec::new();
    for ((a, b), c) in a.chunks(TILE * depth).zip(b.chunks(TILE * depth)).zip(c.chunks(TILE)) {
        gemm.operands[0][..a.len()].copy_from_slice(a);
        gemm.operands[1][..b.len()].copy_from_slice(b);
        gemm.c.iter_mut().step_by(TILE + 1).zip(c).for_each(|(to, &c)| *to = c);
        found.extend(
            gemm.launch(gpu, &kernel, width).unwrap().iter().step_by(TILE + 1).take(c.len()),
        );
    }
    assert_same(&found, &d, path);
}

#[needs_vectors::test]
fn tensor_cores_give_the_bits_of_hardware() {
    let folder = std::env::var_os("SAMEBITS_VECTORS").expect("SAMEBITS_VECTORS is unset");
    emulated(&["SM=89", "SM=90"], || {
        let gpu = Gpu::new();
        let files: &[_] = match gpu.sm {
            89 => &[("ada-mma-e4m3", E4M3, None), ("ada-mma-e5m2", E5M2, None)],
            _ => &[
                ("h100-wgmma-e4m3", E4M3, Some(32)),
                ("h100-wgmma-e5m2", E5M2, Some(32)),
                ("h100-wmma-fp16", F16, None),
                ("h100-wmma-bf16", BF16, None),
            ],
        };
        for &(name, format, width) in files {
            check(
                &gpu,
                &Path::new(&folder).join(format!("tensor-cores/{name}.safetensors")),
                format,
                width,
            );
        }
    });
}
