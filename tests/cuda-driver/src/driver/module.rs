//! Modules and functions.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use super::context::{Context, Object, current};
use super::{Handle, Out, Outcome, Status, driver, ensure, entry, give};
use crate::chip::DEFAULT_SHARED;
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
pub fn function_named(context: &Context, handle: Handle) -> Outcome<(Arc<Module>, usize, u32)> {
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
