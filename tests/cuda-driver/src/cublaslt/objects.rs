//! The library's handles, descriptions, layouts and preferences.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::{Outcome, Status, entry, give};
use crate::driver::{Handle, Out, current, new_handle};
use crate::memory::lock;

/// A column-major matrix.
#[derive(Clone, Copy)]
pub struct Layout {
    pub data_type: u32,
    pub rows: u64,
    pub columns: u64,
    /// Elements from one column to the next.
    pub leading: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Description {
    pub compute_type: u32,
    pub scale_type: u32,
    /// The `cublasOperation_t` of A and of B.
    pub operations: [u32; 2],
    /// The device addresses of the scales of A and of B. Null stands for 1.
    pub scales: [u64; 2],
    pub is_fast: bool,
}

pub enum Object {
    Library,
    Description(Description),
    Layout(Layout),
    Preference,
}

static OBJECTS: Mutex<BTreeMap<Handle, Object>> = Mutex::new(BTreeMap::new());

/// Looks at an object. `visit` returns `None` for the wrong kind.
pub fn find<T>(
    handle: Handle,
    kind: &str,
    visit: impl FnOnce(&mut Object) -> Option<T>,
) -> Outcome<T> {
    let found = lock(&OBJECTS).get_mut(&handle).and_then(visit);
    found.ok_or_else(|| Status::InvalidValue.because(format!("{handle:#x} is not a live {kind}")))
}

fn create(out: Out<Handle>, object: Object) -> Outcome {
    let handle = new_handle();
    give(out, handle)?;
    lock(&OBJECTS).insert(handle, object);
    Ok(())
}

fn destroy(handle: Handle, kind: &str, is_kind: fn(&Object) -> bool) -> u32 {
    entry(|| {
        find(handle, kind, |object| is_kind(object).then_some(()))?;
        lock(&OBJECTS).remove(&handle);
        Ok(())
    })
}

/// # Safety
///
/// `value` is null or points to `size` bytes.
unsafe fn attribute<T: Copy>(value: *const u8, size: usize) -> Outcome<T> {
    let (expected, is_whole) = (size_of::<T>(), !value.is_null() && size == size_of::<T>());
    Status::InvalidValue.unless(is_whole, format_args!("this attribute has {expected} bytes"))?;
    // SAFETY: the value has the size of `T`, which is always an integer.
    Ok(unsafe { value.cast::<T>().read_unaligned() })
}

fn not_emulated(which: u32) -> Status {
    Status::NotSupported.because(format!("attribute {which} is not emulated"))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtCreate(library: Out<Handle>) -> u32 {
    entry(|| {
        Status::NotInitialized.unless(current().is_ok(), "no usable context is current")?;
        create(library, Object::Library)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtDestroy(library: Handle) -> u32 {
    destroy(library, "library handle", |object| matches!(object, Object::Library))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(
    out: Out<Handle>,
    compute_type: u32,
    scale_type: u32,
) -> u32 {
    let description = Description { compute_type, scale_type, ..Description::default() };
    entry(|| create(out, Object::Description(description)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulDescSetAttribute(
    handle: Handle,
    which: u32,
    value: *const u8,
    size: usize,
) -> u32 {
    const TRANSA: u32 = 3;
    const TRANSB: u32 = 4;
    const A_SCALE_POINTER: u32 = 17;
    const B_SCALE_POINTER: u32 = 18;
    const FAST_ACCUM: u32 = 25;
    let set = |Description { operations, scales, is_fast, .. }: &mut Description| {
        // SAFETY: the caller passes `size` bytes.
        unsafe {
            match which {
                TRANSA | TRANSB => operations[(which - TRANSA) as usize] = attribute(value, size)?,
                A_SCALE_POINTER | B_SCALE_POINTER => {
                    scales[(which - A_SCALE_POINTER) as usize] = attribute(value, size)?;
                }
                FAST_ACCUM => *is_fast = attribute::<i8>(value, size)? != 0,
                _ => return Err(not_emulated(which)),
            }
        }
        Ok(())
    };
    entry(|| {
        find(handle, "description", |object| match object {
            Object::Description(description) => Some(set(description)),
            _ => None,
        })?
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescDestroy(description: Handle) -> u32 {
    destroy(description, "description", |object| matches!(object, Object::Description(_)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    out: Out<Handle>,
    data_type: u32,
    rows: u64,
    columns: u64,
    leading: i64,
) -> u32 {
    let leading = leading.max(0) as u64;
    entry(|| create(out, Object::Layout(Layout { data_type, rows, columns, leading })))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutDestroy(layout: Handle) -> u32 {
    destroy(layout, "layout", |object| matches!(object, Object::Layout(_)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceCreate(preference: Out<Handle>) -> u32 {
    entry(|| create(preference, Object::Preference))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulPreferenceSetAttribute(
    handle: Handle,
    which: u32,
    value: *const u8,
    size: usize,
) -> u32 {
    const MAX_WORKSPACE_BYTES: u32 = 1;
    entry(|| {
        find(handle, "preference", |object| matches!(object, Object::Preference).then_some(()))?;
        if which != MAX_WORKSPACE_BYTES {
            return Err(not_emulated(which));
        }
        // SAFETY: the caller passes `size` bytes.
        unsafe { attribute::<u64>(value, size) }.map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceDestroy(preference: Handle) -> u32 {
    destroy(preference, "preference", |object| matches!(object, Object::Preference))
}
