//! Modules, functions and launches.

use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::sync::Arc;

use super::context::{Context, Object, current};
use super::stream::on_stream;
use super::{Handle, Out, Outcome, Status, complain, driver, ensure, entry, give};
use crate::chip::{DEFAULT_SHARED, MAX_BLOCK, MAX_GRID, MAX_THREADS_PER_BLOCK};
use crate::machine::{Counts, Launch};
use crate::pages::POISON;
use crate::ptx::{self, Kernel, LoadError, Module};

const ELF_MAGIC: &[u8] = b"\x7FELF";
const FATBIN_MAGIC: &[u8] = b"\x50\xED\x55\xBA";

fn load(context: &Context, image: &CStr) -> Outcome<Module> {
    if [ELF_MAGIC, FATBIN_MAGIC].iter().any(|magic| image.to_bytes().starts_with(magic)) {
        return Err(Status::NoBinaryForGpu);
    }
    let source = image.to_str().map_err(|_| Status::InvalidImage)?;
    ptx::parse(source, context.chip, &driver()?.config, &context.memory).map_err(
        |error| match error {
            LoadError::TooNew => Status::UnsupportedPtxVersion,
            LoadError::OutOfMemory => Status::OutOfMemory,
            LoadError::Invalid { line, reason } => {
                let text = ptx::source_line(source, line);
                Status::InvalidPtx.because(format!("invalid PTX at line {line} `{text}`: {reason}"))
            }
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(handle: Out<Handle>, image: *const c_char) -> u32 {
    entry(|| {
        let context = current()?;
        ensure(handle.is_some() && !image.is_null(), "cuModuleLoadData got a null pointer")?;
        // SAFETY: PTX ends with a zero byte, and the header of a binary image holds one.
        let module = Arc::new(load(context, unsafe { CStr::from_ptr(image) })?);
        let function = |(index, kernel): (usize, &Kernel)| {
            let max_dynamic_shared = DEFAULT_SHARED - kernel.static_shared.bytes();
            context.add(Object::Function { module: module.clone(), index, max_dynamic_shared })
        };
        let functions = module.kernels.iter().enumerate().map(function).collect();
        give(handle, context.add(Object::Module(module, functions)))
    })
}

fn module_named(context: &Context, handle: Handle) -> Outcome<(Arc<Module>, Vec<Handle>)> {
    context.with(handle, |object| match object {
        Object::Module(module, functions) => Some((module.clone(), functions.clone())),
        _ => None,
    })
}

/// The module, the kernel's index in it, and its limit on dynamic shared memory.
fn function_named(context: &Context, handle: Handle) -> Outcome<(Arc<Module>, usize, u32)> {
    context.with(handle, |object| match object {
        Object::Function { module, index, max_dynamic_shared } => {
            Some((module.clone(), *index, *max_dynamic_shared))
        }
        _ => None,
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> u32 {
    entry(|| {
        let (module, functions) = module_named(current()?, module)?;
        ensure(!name.is_null(), "the function name is null")?;
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_bytes();
        let index = module.kernels.iter().position(|kernel| kernel.name.as_bytes() == name);
        give(function, functions[index.ok_or(Status::NotFound)?])
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(handle: Handle) -> u32 {
    entry(|| {
        let context = current()?;
        let (module, functions) = module_named(context, handle)?;
        functions.into_iter().chain([handle]).for_each(|handle| context.remove(handle));
        for &address in &module.variables {
            context.memory.free(address);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> u32 {
    const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
    const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;
    entry(|| {
        let context = current()?;
        let (module, index, _) = function_named(context, function)?;
        if attribute == PREFERRED_SHARED_MEMORY_CARVEOUT {
            return ensure((-1..=100).contains(&value), "the carve-out is a percentage");
        }
        ensure(
            attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES,
            format_args!("function attribute {attribute} cannot be set"),
        )?;
        let room = context.chip.shared_per_block - module.kernels[index].static_shared.bytes();
        ensure(
            value as u32 <= room,
            format_args!("{value} bytes of dynamic shared memory, where {room} fit"),
        )?;
        context.with(function, |object| {
            let Object::Function { max_dynamic_shared, .. } = object else { return None };
            *max_dynamic_shared = value as u32;
            Some(())
        })
    })
}

fn check_shape(kernel: &Kernel, grid: [u32; 3], block: [u32; 3]) -> Outcome {
    let fits = |sizes: [u32; 3], limits: [u32; 3]| {
        (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]))
    };
    let name = &kernel.name;
    ensure(fits(grid, MAX_GRID), format_args!("{name} cannot have a grid of {grid:?}"))?;
    let limit = kernel.max_threads.unwrap_or(u32::MAX).min(MAX_THREADS_PER_BLOCK);
    let is_allowed = fits(block, MAX_BLOCK)
        && block.iter().product::<u32>() <= limit
        && kernel.required_block.is_none_or(|required| required == block);
    ensure(is_allowed, format_args!("{name} cannot have a block of {block:?}"))
}

/// # Safety
///
/// `pointers` is null, or has one pointer for each parameter, null or to a value of its size.
unsafe fn gather_parameters(kernel: &Kernel, pointers: *const *const u8) -> Outcome<Vec<u8>> {
    let mut bytes = vec![POISON; kernel.parameters.end() as usize];
    for (index, region) in kernel.parameters.0.iter().enumerate() {
        ensure(!pointers.is_null(), "the kernel's parameters are missing")?;
        // SAFETY: there is one pointer for each parameter.
        let value = unsafe { pointers.add(index).read() };
        ensure(!value.is_null(), "a parameter pointer is null")?;
        let to = &mut bytes[region.start as usize..region.end as usize];
        // SAFETY: the value has the parameter's size, as `to` does.
        unsafe { value.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
    }
    Ok(bytes)
}

pub fn log(name: &str, Counts { wgmma, mma, mma_block_scale, cvt_fp8 }: Counts) -> Outcome {
    let Some(mut file) = driver()?.config.log.as_ref() else { return Ok(()) };
    let line = format!(
        "{name} wgmma={wgmma} mma={mma} mma_block_scale={mma_block_scale} cvt_fp8={cvt_fp8}\n"
    );
    file.write_all(line.as_bytes())
        .map_err(|error| Status::Unknown.because(format!("cannot log: {error}")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared: u32,
    stream: Handle,
    parameters: *const *const u8,
    extra: *const c_void,
) -> u32 {
    entry(|| {
        let context = on_stream(stream)?;
        let (module, index, limit) = function_named(context, function)?;
        let (kernel, grid, block) =
            (&module.kernels[index], [grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        check_shape(kernel, grid, block)?;
        let name = &kernel.name;
        ensure(
            dynamic_shared <= limit,
            format_args!(
                "{name} asks for {dynamic_shared} bytes of dynamic shared memory, above its limit of {limit}"
            ),
        )?;
        ensure(extra.is_null(), "parameters in `extra` are not emulated")?;
        // SAFETY: that is the contract of `kernelParams`.
        let parameters = unsafe { gather_parameters(kernel, parameters) }?;
        let config = &driver()?.config;
        let has_defect = |kind| config.has_defect(&format!("{kind}:{name}"));
        if context.has_faulted() || has_defect("idle") {
            return Ok(());
        }
        if has_defect("crash") {
            std::process::abort();
        }
        while has_defect("hang") {
            std::thread::park();
        }
        let memory = &context.memory;
        let launch = Launch {
            kernel,
            grid,
            grid_ends: config.grid_ends,
            block,
            dynamic_shared,
            parameters,
            memory,
            allocations: memory.snapshot(),
        };
        let (counts, outcome) = launch.run();
        if let Err(report) = outcome {
            complain(report.describe(&launch, &module.source));
            context.record_fault(report.kind().into());
        }
        log(name, counts)
    })
}
