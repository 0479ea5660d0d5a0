//! The stand-in for cuBLASLt.

use std::ptr::null_mut;

use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::cublasComputeType_t::{
    self as Compute, CUBLAS_COMPUTE_16F, CUBLAS_COMPUTE_32F,
};
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t as Attribute;
use cudarc::cublaslt::sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED;
use cudarc::cublaslt::sys::cudaDataType_t::{
    self as Type, CUDA_R_8F_E4M3, CUDA_R_8F_E5M2, CUDA_R_16BF, CUDA_R_32F,
};

use crate::gemm::Gemm;
use crate::harness::{Gpu, assert_says, emulated};
use crate::host::{BF16, E4M3, E5M2, F32};

/// In cuBLASLt's column-major terms, its A is the product's B.
#[derive(Clone, Copy)]
struct Call {
    types: [Type; 2],
    out: Type,
    compute: Compute,
    transposes_a: bool,
    depth: u64,
    a_offset: u64,
}

const SOUND: Call = Call {
    types: [CUDA_R_8F_E5M2, CUDA_R_8F_E4M3],
    out: CUDA_R_32F,
    compute: CUBLAS_COMPUTE_32F,
    transposes_a: true,
    depth: 32,
    a_offset: 0,
};

fn problem() -> Gemm {
    Gemm::random([E4M3, E5M2], [5, 8, 32])
}

/// Alpha and the two scales multiply to 3.
fn multiply(gpu: &Gpu, call: Call) -> Result<Vec<u8>, CublasError> {
    let bytes = |codes: Vec<u32>| codes.into_iter().map(|code| code as u8).collect::<Vec<_>>();
    let [b, a] = problem().operands.map(|codes| gpu.upload(&bytes(codes)));
    let (scales, d) = (gpu.upload(&[0.5f32, 3.0]), gpu.upload(&[0u8; 160]));
    let (library, preference) = (lt::create_handle()?, lt::create_matmul_pref()?);
    let description = lt::create_matmul_desc(call.compute, CUDA_R_32F)?;
    let of_a = lt::create_matrix_layout(call.types[0], call.depth, 8, 32)?;
    let of_b = lt::create_matrix_layout(call.types[1], call.depth, 5, 32)?;
    let of_d = lt::create_matrix_layout(call.out, 8, 5, 8)?;
    let (alpha, beta, out) = (2f32, 0f32, gpu.address(&d));
    // SAFETY: the handles are live, each attribute comes with its size, alpha and beta are of the
    // scale type, and the emulator checks the device addresses.
    unsafe {
        for (attribute, value) in [
            (
                Attribute::CUBLASLT_MATMUL_DESC_TRANSA,
                &i32::from(call.transposes_a).to_le_bytes()[..],
            ),
            (Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &gpu.address(&scales).to_le_bytes()),
            (
                Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                &(gpu.address(&scales) + 4).to_le_bytes(),
            ),
            (Attribute::CUBLASLT_MATMUL_DESC_FAST_ACCUM, &[1]),
        ] {
            lt::set_matmul_desc_attribute(
                description,
                attribute,
                value.as_ptr().cast(),
                value.len(),
            )?;
        }
        let best = lt::get_matmul_algo_heuristic(
            library,
            description,
            of_a,
            of_b,
            of_d,
            of_d,
            preference,
        )?;
        lt::matmul(
            library,
            description,
            (&raw const alpha).cast(),
            (&raw const beta).cast(),
            (gpu.address(&a) + call.a_offset) as *const _,
            of_a,
            gpu.address(&b) as *const _,
            of_b,
            out as *const _,
            of_d,
            out as *mut _,
            of_d,
            &best.algo,
            null_mut(),
            0,
            null_mut(),
        )?;
        [of_a, of_b, of_d].into_iter().try_for_each(|layout| lt::destroy_matrix_layout(layout))?;
        lt::destroy_matmul_desc(description)?;
        lt::destroy_matmul_pref(preference)?;
        lt::destroy_handle(library)?;
    }
    Ok(gpu.download(&d))
}

/// That of sm_90 is compared with the `hopper` profile, by `samebits check`.
#[test]
fn the_product_is_the_plain_one() {
    emulated(&["SM=89", "SM=120"], || {
        let (gpu, gemm) = (Gpu::new(), problem());
        for (out, format) in [(CUDA_R_32F, F32), (CUDA_R_16BF, BF16)] {
            let found = multiply(&gpu, Call { out, ..SOUND }).unwrap();
            for (index, found) in found.chunks(format.bytes()).take(40).enumerate() {
                let products = gemm.products(index, gemm.formats, |_, code| code);
                let sum = products.iter().fold(0.0, |sum, product| sum + product.0);
                assert_eq!(
                    found,
                    &format.nearest(3.0 * sum, false).to_le_bytes()[..format.bytes()]
                );
            }
        }
    });
}

#[track_caller]
fn assert_refused(gpu: &Gpu, call: Call, reason: &str) {
    assert_eq!(multiply(gpu, call), Err(CublasError(CUBLAS_STATUS_NOT_SUPPORTED)));
    assert_says(&[reason]);
}

#[test]
fn the_rules_for_fp8_are_enforced() {
    emulated(&["SM=90"], || {
        let gpu = Gpu::new();
        assert_refused(&gpu, Call { transposes_a: false, ..SOUND }, "A must be transposed");
        assert_refused(&gpu, Call { depth: 24, ..SOUND }, "multiples of 16 bytes");
        assert_refused(&gpu, Call { a_offset: 8, ..SOUND }, "aligned to 16 bytes");
        assert_refused(&gpu, Call { types: [CUDA_R_8F_E5M2; 2], ..SOUND }, "not both E5M2");
        assert_refused(&gpu, Call { compute: CUBLAS_COMPUTE_16F, ..SOUND }, "must be 32F");
    });
}

#[test]
fn fp8_needs_ada_or_later() {
    emulated(&["SM=86"], || assert_refused(&Gpu::new(), SOUND, "compute capability 8.9"));
}
