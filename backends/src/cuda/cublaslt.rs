//! NVIDIA's own FP8 GEMM. Only `samebits bench` and `samebits check` use it: it chooses its order of
//! summation from the shape and the card.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::cublaslt::sys::{
    cublasComputeType_t as Compute, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDescAttributes_t as Attribute, cublasLtMatmulHeuristicResult_t as Heuristic,
    cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType_t as Type,
};
use samebits_core::{DType, Error, Format, Input, Output, Result, ensure};

use super::context::{Context, Memory};
use super::library::{self, functions};
use super::{Cuda, address, out_address};

/// What NVIDIA advises for Hopper and later.
const WORKSPACE_BYTES: usize = 32 << 20;
const TRANSPOSE: c_int = 1;

type Handle = *mut c_void;
type Pointer = *const c_void;

functions!(Functions -> c_int {
    cublasLtCreate(*mut Handle);
    cublasLtDestroy(Handle);
    cublasLtMatmulDescCreate(*mut Handle, Compute, Type);
    cublasLtMatmulDescSetAttribute(Handle, Attribute, Pointer, usize);
    cublasLtMatmulDescDestroy(Handle);
    cublasLtMatrixLayoutCreate(*mut Handle, Type, u64, u64, i64);
    cublasLtMatrixLayoutDestroy(Handle);
    cublasLtMatmulPreferenceCreate(*mut Handle);
    cublasLtMatmulPreferenceSetAttribute(Handle, Preference, Pointer, usize);
    cublasLtMatmulPreferenceDestroy(Handle);
    cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Heuristic, *mut c_int);
    cublasLtMatmul(
        Handle, Handle, Pointer, Pointer, Handle, Pointer, Handle, Pointer, Pointer, Handle, Pointer, Handle,
        *const Algorithm, Pointer, usize, Handle
    );
});

fn find(driver_major: u32) -> Result<&'static Functions> {
    static FOUND: OnceLock<Option<Functions>> = OnceLock::new();
    let name = |major| match cfg!(windows) {
        true => format!("cublasLt64_{major}.dll"),
        false => format!("libcublasLt.so.{major}"),
    };
    let search = || {
        let names = library::majors(driver_major).map(name).collect();
        library::find(names, "cublas").find_map(Functions::new)
    };
    FOUND.get_or_init(search).as_ref().ok_or_else(|| {
        Error::Unavailable(format!(
            "cuBLASLt was not found; {}",
            library::advice("nvidia-cublas", driver_major)
        ))
    })
}

fn check(status: c_int) -> Result<()> {
    ensure!(status == 0, Unavailable, "cuBLASLt refuses this FP8 product here (status {status})");
    Ok(())
}

/// Something that the library has created, and the function that destroys it.
struct Owned(Handle, unsafe extern "C" fn(Handle) -> c_int);

impl Owned {
    fn new(
        create: impl FnOnce(*mut Handle) -> c_int,
        destroy: unsafe extern "C" fn(Handle) -> c_int,
    ) -> Result<Self> {
        let mut handle = null_mut();
        check(create(&mut handle)).map(|()| Self(handle, destroy))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the handle's one owner, and the function is the one for its kind.
        unsafe { self.1(self.0) };
    }
}

/// A planned product of two E4M3 matrices with tensor scales.
pub struct CublasLt {
    functions: &'static Functions,
    shape: [usize; 3],
    out: DType,
    algorithm: Algorithm,
    description: Owned,
    /// Column-major, in which D is B · Aᵀ: of B, of A and of D.
    layouts: [Owned; 3],
    library: Owned,
    workspace: Memory,
    context: Arc<Context>,
}

impl CublasLt {
    /// For D\[M, N\] = A\[M, K\] · B\[N, K\]ᵀ as f32 or bf16. The two f32 scales must outlive it.
    pub fn plan(
        cuda: &Cuda,
        shape @ [m, n, k]: [usize; 3],
        scales: [Input<'_>; 2],
        out: DType,
        fast: bool,
    ) -> Result<Self> {
        let (f, context) = (find(cuda.card.driver_major)?, &cuda.context);
        let (scale_a, scale_b) = (address(scales[0])?.0, address(scales[1])?.0);
        let workspace = context.allocate(WORKSPACE_BYTES)?;
        let out_type = if out == DType::Bf16 { Type::CUDA_R_16BF } else { Type::CUDA_R_32F };
        // SAFETY: each create function writes one handle, each attribute is passed with its size, and
        // the heuristic writes at most the one result that it is asked for, of which zeros are valid.
        context.within(|| unsafe {
            let library = Owned::new(|handle| (f.cublasLtCreate)(handle), f.cublasLtDestroy)?;
            let create = |handle| {
                (f.cublasLtMatmulDescCreate)(handle, Compute::CUBLAS_COMPUTE_32F, Type::CUDA_R_32F)
            };
            let description = Owned::new(create, f.cublasLtMatmulDescDestroy)?;
            for (attribute, value) in [
                (Attribute::CUBLASLT_MATMUL_DESC_TRANSA, &TRANSPOSE.to_le_bytes()[..]),
                (Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &scale_b.to_le_bytes()),
                (Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &scale_a.to_le_bytes()),
                (Attribute::CUBLASLT_MATMUL_DESC_FAST_ACCUM, &[u8::from(fast)]),
            ] {
                check((f.cublasLtMatmulDescSetAttribute)(
                    description.0,
                    attribute,
                    value.as_ptr().cast(),
                    value.len(),
                ))?;
            }
            let layout = |dtype, rows: usize, cols: usize| {
                let create = |handle| {
                    (f.cublasLtMatrixLayoutCreate)(
                        handle,
                        dtype,
                        rows as u64,
                        cols as u64,
                        rows as i64,
                    )
                };
                Owned::new(create, f.cublasLtMatrixLayoutDestroy)
            };
            let layouts = [
                layout(Type::CUDA_R_8F_E4M3, k, n)?,
                layout(Type::CUDA_R_8F_E4M3, k, m)?,
                layout(out_type, n, m)?,
            ];

            let preference = Owned::new(
                |handle| (f.cublasLtMatmulPreferenceCreate)(handle),
                f.cublasLtMatmulPreferenceDestroy,
            )?;
            let (limit, bytes) =
                (Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64);
            check((f.cublasLtMatmulPreferenceSetAttribute)(
                preference.0,
                limit,
                (&raw const bytes).cast(),
                size_of::<u64>(),
            ))?;
            let ([b, a, d], mut best, mut count) =
                (layouts.each_ref().map(|layout| layout.0), std::mem::zeroed::<Heuristic>(), 0);
            check((f.cublasLtMatmulAlgoGetHeuristic)(
                library.0,
                description.0,
                b,
                a,
                d,
                d,
                preference.0,
                1,
                &mut best,
                &mut count,
            ))?;
            ensure!(count > 0, Unavailable, "cuBLASLt has no FP8 kernel for {m} x {n} x {k} here");
            let context = Arc::clone(context);
            Ok(Self {
                functions: f,
                shape,
                out,
                algorithm: best.algo,
                description,
                layouts,
                library,
                workspace,
                context,
            })
        })?
    }

    /// Queues the product on the backend's stream.
    pub fn run(&self, a: Input<'_>, b: Input<'_>, d: &Output<'_>) -> Result<()> {
        let ([m, n, k], e4m3) = (self.shape, DType::Fp8(Format::E4m3));
        ensure!(
            [(a.dtype, a.len), (b.dtype, b.len), (d.dtype, d.len)]
                == [(e4m3, m * k), (e4m3, n * k), (self.out, m * n)],
            Shape,
            "cuBLASLt was planned for other operands"
        );
        let [a, b, d, workspace] =
            [address(a)?, address(b)?, out_address(d)?, self.workspace.address]
                .map(|address| address.0 as Pointer);
        let [of_b, of_a, of_d] = self.layouts.each_ref().map(|layout| layout.0);
        let (alpha, beta) = (1f32, 0f32);
        // SAFETY: the handles are alive, alpha and beta are of the scale type and are read before it
        // returns, and all other pointers are to the device.
        check(self.context.within(|| unsafe {
            (self.functions.cublasLtMatmul)(
                self.library.0,
                self.description.0,
                (&raw const alpha).cast(),
                b,
                of_b,
                a,
                of_a,
                (&raw const beta).cast(),
                d,
                of_d,
                d,
                of_d,
                &self.algorithm,
                workspace,
                WORKSPACE_BYTES,
                self.context.stream().cast(),
            )
        })?)
    }
}
