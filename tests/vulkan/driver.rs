//! A Vulkan driver that passes a software one off as a GPU, and misbehaves as it is told.
//!
//! `WRAPPED_DRIVER` is the library that does the work. `FAULT` is a kind and a number:
//!
//! | Fault | Effect |
//! |---|---|
//! | `dispatches N` | The Nth dispatch and all later ones do nothing |
//! | `dispatch N` | Only the Nth does nothing |
//! | `submission N` | The Nth submission runs nothing and counts as finished, as after Metal's watchdog |
//! | `loss N` | The Nth submission loses the device |
//! | `memory N` | No allocation may have more than N bytes |
//! | `shifts 1` | Logical shifts are compiled as arithmetic ones |
//!
//! It notes what tests count on standard error.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex};

/// A handle, or the address of a structure or of a function.
type Pointer = *mut c_void;

const DISCRETE_GPU: u32 = 2;
const OUT_OF_DEVICE_MEMORY: i32 = -2;
const DEVICE_LOST: i32 = -4;
const SPIRV_HEADER_WORDS: usize = 5;
const SHIFT_RIGHT_LOGICAL: u32 = 194;

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> Pointer;
    fn dlsym(library: Pointer, name: *const c_char) -> Pointer;
}

/// The wrapped driver's own functions, by name.
static WRAPPED: LazyLock<Mutex<BTreeMap<String, usize>>> = LazyLock::new(|| {
    let path = CString::new(std::env::var("WRAPPED_DRIVER").unwrap()).unwrap();
    let entries = [c"vk_icdGetInstanceProcAddr", c"vk_icdNegotiateLoaderICDInterfaceVersion"];
    // SAFETY: both strings end in a zero byte, and the library is never closed.
    let find = |name: &CStr| unsafe { dlsym(dlopen(path.as_ptr(), 2), name.as_ptr()) };
    Mutex::new(entries.map(|name| (name.to_string_lossy().into(), find(name) as usize)).into())
});

fn fault(kind: &str) -> Option<u64> {
    std::env::var("FAULT").ok()?.strip_prefix(kind)?.strip_prefix(' ')?.parse().ok()
}

/// Defines stand-ins for functions, each of whose bodies can call the `wrapped` one.
macro_rules! stand_ins {
    ($wrapped:ident; $($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)+) => {
        $(
            $(#[$attribute])*
            #[allow(non_snake_case, reason = "the names are Vulkan's")]
            unsafe extern "C" fn $name($($argument: $type),*) -> $result {
                let address = WRAPPED.lock().unwrap()[stringify!($name)];
                // SAFETY: the signatures and the offsets of fields are those of vulkan_core.h on a 64-bit
                // machine, and the caller vouches for its pointers as it would to the wrapped driver.
                unsafe {
                    let $wrapped = std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> $result>(address);
                    $body
                }
            }
        )+

        fn stand_in(name: &CStr, found: Pointer) -> Pointer {
            let name = name.to_string_lossy();
            let name = name.trim_end_matches("KHR");
            let ours = match name {
                _ if found.is_null() => return found,
                $(stringify!($name) => $name as Pointer,)+
                _ => return found,
            };
            WRAPPED.lock().unwrap().insert(name.into(), found as usize);
            ours
        }
    };
}

stand_ins! {
    wrapped;

    #[unsafe(no_mangle)]
    fn vk_icdNegotiateLoaderICDInterfaceVersion(version: *mut u32) -> i32 {
        wrapped(version)
    }

    #[unsafe(no_mangle)]
    fn vk_icdGetInstanceProcAddr(instance: Pointer, name: *const c_char) -> Pointer {
        stand_in(CStr::from_ptr(name), wrapped(instance, name))
    }

    fn vkGetDeviceProcAddr(device: Pointer, name: *const c_char) -> Pointer {
        stand_in(CStr::from_ptr(name), wrapped(device, name))
    }

    fn vkGetPhysicalDeviceProperties(device: Pointer, properties: *mut u32) -> () {
        wrapped(device, properties);
        *properties.byte_add(16) = DISCRETE_GPU;
    }

    fn vkGetPhysicalDeviceProperties2(device: Pointer, properties: *mut u32) -> () {
        wrapped(device, properties);
        *properties.byte_add(32) = DISCRETE_GPU;
    }

    fn vkCmdDispatch(commands: Pointer, x: u32, y: u32, z: u32) -> () {
        static COUNT: AtomicU64 = AtomicU64::new(1);
        let nth = COUNT.fetch_add(1, Ordering::Relaxed);
        if fault("dispatch") != Some(nth) && fault("dispatches").is_none_or(|first| nth < first) {
            wrapped(commands, x, y, z);
        }
    }

    fn vkQueueSubmit(queue: Pointer, count: u32, submission: *mut u32, fence: u64) -> i32 {
        static COUNT: AtomicU64 = AtomicU64::new(1);
        let (nth, command_buffers) = (COUNT.fetch_add(1, Ordering::Relaxed), submission.byte_add(40));
        eprintln!("driver: command buffers {}", *command_buffers);
        let memory = std::fs::read_to_string("/proc/self/statm").unwrap();
        eprintln!("driver: resident pages {}", memory.split(' ').nth(1).unwrap());
        if fault("submission") == Some(nth) {
            *command_buffers = 0;
        }
        if fault("loss") == Some(nth) { DEVICE_LOST } else { wrapped(queue, count, submission, fence) }
    }

    fn vkAllocateMemory(device: Pointer, request: *const u64, allocator: Pointer, memory: Pointer) -> i32 {
        let is_too_much = fault("memory").is_some_and(|limit| *request.byte_add(16) > limit);
        if is_too_much { OUT_OF_DEVICE_MEMORY } else { wrapped(device, request, allocator, memory) }
    }

    fn vkCreateShaderModule(device: Pointer, request: *const usize, allocator: Pointer, module: Pointer) -> i32 {
        let code = std::slice::from_raw_parts_mut(*request.byte_add(32) as *mut u32, *request.byte_add(24) / 4);
        let mut at = SPIRV_HEADER_WORDS;
        while fault("shifts").is_some() && at < code.len() {
            code[at] += u32::from(code[at] & 0xFFFF == SHIFT_RIGHT_LOGICAL);
            at += (code[at] >> 16) as usize;
        }
        wrapped(device, request, allocator, module)
    }

    fn vkCreatePipelineCache(device: Pointer, request: *const usize, allocator: Pointer, cache: Pointer) -> i32 {
        eprintln!("driver: kept code {}", *request.byte_add(24));
        wrapped(device, request, allocator, cache)
    }
}
