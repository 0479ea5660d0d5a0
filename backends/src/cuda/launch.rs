//! Loads kernels when they are first used, and launches them.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUresult};
use samebits_core::host::lock;
use samebits_core::{Error, Result, ensure};
use samebits_cuda::{Field, Kernel, Target, Variant, kernels};
use sha2::{Digest, Sha256};

use super::context::Context;
use super::driver::check;
use super::{Compiler, Cuda, Image};

const MAX_BLOCKS: usize = i32::MAX as usize;

pub(super) fn ensure_fits_a_grid(variant: &Variant, blocks: usize) -> Result<()> {
    let name = variant.entry;
    ensure!(
        blocks <= MAX_BLOCKS,
        TooLarge,
        "{name} needs {blocks} tiles; CUDA's limit is {MAX_BLOCKS}"
    );
    Ok(())
}

/// The thread blocks of a launch.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    pub count: usize,
    /// How many run as a cluster, unless the kernel itself says so.
    pub cluster: usize,
    pub shared_bytes: usize,
}

struct Module {
    handle: sys::CUmodule,
    function: sys::CUfunction,
    /// Of its code.
    digest: [u8; 32],
    context: Arc<Context>,
}

// SAFETY: the driver's handles belong to no thread.
unsafe impl Send for Module {}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: this is the module's one owner. It was never launched, or `Modules` has waited for that.
        let _ = self.context.within(|| unsafe { sys::cuModuleUnload(self.handle) });
    }
}

pub(super) struct Modules {
    context: Arc<Context>,
    compiler: &'static Compiler,
    target: Target,
    /// Whether the driver takes no machine code from us.
    needs_ptx: AtomicBool,
    loaded: Mutex<HashMap<Variant, Module>>,
}

impl Drop for Modules {
    fn drop(&mut self) {
        self.context.finish();
    }
}

impl Modules {
    pub fn new(context: Arc<Context>, compiler: &'static Compiler, target: Target) -> Self {
        let needs_ptx = std::env::var_os("CUDA_FORCE_PTX_JIT").is_some_and(|value| value == "1");
        Self { context, compiler, target, needs_ptx: needs_ptx.into(), loaded: Mutex::default() }
    }

    fn load_image(&self, variant: &Variant) -> Result<(sys::CUmodule, [u8; 32])> {
        let image = if self.needs_ptx.load(Ordering::Relaxed) { Image::Ptx } else { Image::Cubin };
        let (code, mut handle) = (self.compiler.compile(variant, self.target, image)?, null_mut());
        // SAFETY: the code is a whole image as NVRTC made it, and one handle is written.
        match self.context.within(|| unsafe { sys::cuModuleLoadData(&mut handle, code.as_ptr().cast()) })? {
            CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU | CUresult::CUDA_ERROR_INVALID_IMAGE if image == Image::Cubin => {
                self.needs_ptx.store(true, Ordering::Relaxed);
                self.load_image(variant)
            }
            CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => Err(Error::Unavailable(
                "the NVIDIA driver is too old for the PTX of this NVRTC; update it, or use an NVRTC that \
                 is no newer than the driver"
                    .into(),
            )),
            status => check(&format!("load {variant}"), status).map(|()| (handle, Sha256::digest(&code).into())),
        }
    }

    /// The lock is not held while compiling, so two threads may both load it, and one copy is kept.
    fn load(&self, variant: &Variant) -> Result<()> {
        let is_listed = || kernels::all(self.target).contains(variant);
        debug_assert!(variant.formula.is_some() || is_listed(), "{variant} is not listed");
        let ((handle, digest), context) = (self.load_image(variant)?, &self.context);
        let mut module =
            Module { handle, function: null_mut(), digest, context: Arc::clone(context) };
        let name = CString::new(variant.entry).unwrap_or_default();
        // SAFETY: the name ends in a zero byte, and one handle is written.
        context.call("find a kernel", || unsafe {
            sys::cuModuleGetFunction(&mut module.function, handle, name.as_ptr())
        })?;
        if variant.shared_bytes > 0 {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function belongs to a loaded module.
            context.call(&format!("give {variant} its shared memory"), || unsafe {
                sys::cuFuncSetAttribute(module.function, limit, variant.shared_bytes as i32)
            })?;
        }
        lock(&self.loaded).entry(variant.clone()).or_insert(module);
        Ok(())
    }

    /// On all cores. One that fails gives its error when it is used.
    pub fn load_all(&self, variants: &[Variant]) {
        crate::threads::each(variants, |variant| drop(self.digest(variant)));
    }

    fn get<T>(&self, variant: &Variant, part: impl FnOnce(&Module) -> T) -> Result<T> {
        loop {
            if let Some(module) = lock(&self.loaded).get(variant) {
                return Ok(part(module));
            }
            self.load(variant)?;
        }
    }

    pub fn digest(&self, variant: &Variant) -> Result<[u8; 32]> {
        self.get(variant, |module| module.digest)
    }

    fn launch<A: Field>(&self, kernel: &Kernel<A>, blocks: Blocks, mut args: A) -> Result<()> {
        let function = self.get(kernel.variant(), |module| module.function)?;
        let mut cluster = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
            pad: [0; _],
            value: sys::CUlaunchAttributeValue { pad: [0; _] },
        };
        cluster.value.clusterDim = sys::CUlaunchAttributeValue_union__bindgen_ty_1 {
            x: blocks.cluster as u32,
            y: 1,
            z: 1,
        };
        let config = sys::CUlaunchConfig {
            gridDimX: blocks.count as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: kernel.variant().threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: blocks.shared_bytes as u32,
            hStream: self.context.stream(),
            attrs: &mut cluster,
            numAttrs: (blocks.cluster > 1).into(),
        };
        let mut parameters = [(&raw mut args).cast()];
        // SAFETY: a `Kernel<A>` has one parameter, of `A`'s layout, which the driver copies before it
        // returns. Its module is loaded as long as `self` lives, and it reaches no host memory but the status.
        self.context.call("launch a kernel", || unsafe {
            sys::cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), null_mut())
        })
    }
}

impl Cuda {
    /// Queues `blocks` thread blocks, which may be none.
    pub(super) fn launch<A: Field>(
        &self,
        kernel: &Kernel<A>,
        blocks: usize,
        args: A,
    ) -> Result<()> {
        let shared_bytes = kernel.variant().shared_bytes;
        self.launch_blocks(kernel, Blocks { count: blocks, cluster: 1, shared_bytes }, args)
    }

    pub(super) fn launch_blocks<A: Field>(
        &self,
        kernel: &Kernel<A>,
        blocks: Blocks,
        args: A,
    ) -> Result<()> {
        ensure_fits_a_grid(kernel.variant(), blocks.count)?;
        if blocks.count == 0 {
            return Ok(());
        }
        self.admit(kernel.variant())?;
        self.modules.launch(kernel, blocks, args)
    }

    /// Launches at least this many threads.
    pub(super) fn launch_threads<A: Field>(
        &self,
        kernel: &Kernel<A>,
        threads: usize,
        args: A,
    ) -> Result<()> {
        self.launch(kernel, threads.div_ceil(kernel.variant().threads), args)
    }
}
