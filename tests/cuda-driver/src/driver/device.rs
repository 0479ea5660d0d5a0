//! Device queries.

use super::context::Context;
use super::{Out, Outcome, Status, driver, ensure, entry, give};
use crate::chip::{
    DEFAULT_SHARED, MAX_BLOCK, MAX_GRID, MAX_THREADS_PER_BLOCK, MULTIPROCESSORS,
    REGISTERS_PER_BLOCK, RESERVED_SHARED,
};
use crate::machine::LANES;

pub fn primary_context(device: i32) -> Outcome<&'static Context> {
    driver()?.contexts.get(device as usize).ok_or(Status::InvalidDevice)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> u32 {
    entry(|| give(count, driver()?.contexts.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> u32 {
    entry(|| primary_context(ordinal).and_then(|_| give(device, ordinal)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) -> u32 {
    entry(|| {
        let mut text = format!("samebits emulated sm_{}", primary_context(device)?.chip.sm);
        text.extend(driver()?.config.damage().iter().map(|damage| format!(" ({damage})")));
        ensure(!name.is_null() && capacity > 0, "cuDeviceGetName needs a buffer")?;
        text.truncate(capacity as usize - 1);
        text.push('\0');
        // SAFETY: the caller's buffer holds `capacity` bytes, and the text is no longer.
        unsafe { name.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) -> u32 {
    entry(|| give(uuid, [primary_context(device)?.chip.sm as u8; 16]))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) -> u32 {
    entry(|| give(bytes, primary_context(device)?.memory.capacity as usize))
}

/// The values of `CUdevice_attribute` that are emulated.
mod attribute {
    pub const MAX_THREADS_PER_BLOCK: u32 = 1;
    pub const MAX_BLOCK_DIM_X: u32 = 2;
    pub const MAX_BLOCK_DIM_Z: u32 = 4;
    pub const MAX_GRID_DIM_X: u32 = 5;
    pub const MAX_GRID_DIM_Z: u32 = 7;
    pub const MAX_SHARED_MEMORY_PER_BLOCK: u32 = 8;
    pub const WARP_SIZE: u32 = 10;
    pub const MAX_REGISTERS_PER_BLOCK: u32 = 12;
    pub const MULTIPROCESSOR_COUNT: u32 = 16;
    pub const INTEGRATED: u32 = 18;
    pub const CAN_MAP_HOST_MEMORY: u32 = 19;
    pub const MAX_THREADS_PER_MULTIPROCESSOR: u32 = 39;
    pub const UNIFIED_ADDRESSING: u32 = 41;
    pub const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
    pub const COMPUTE_CAPABILITY_MINOR: u32 = 76;
    pub const MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: u32 = 81;
    pub const MAX_REGISTERS_PER_MULTIPROCESSOR: u32 = 82;
    pub const PAGEABLE_MEMORY_ACCESS: u32 = 88;
    pub const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: u32 = 97;
    pub const RESERVED_SHARED_MEMORY_PER_BLOCK: u32 = 111;
    pub const MEMORY_POOLS_SUPPORTED: u32 = 115;
    pub const CLUSTER_LAUNCH: u32 = 120;
    pub const TENSOR_MAP_ACCESS_SUPPORTED: u32 = 127;
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<u32>, which: u32, device: i32) -> u32 {
    use attribute as a;
    entry(|| {
        let chip = primary_context(device)?.chip;
        let reserved = if chip.sm >= 80 { RESERVED_SHARED } else { 0 };
        let answer = match which {
            a::MAX_THREADS_PER_BLOCK => MAX_THREADS_PER_BLOCK,
            a::MAX_BLOCK_DIM_X..=a::MAX_BLOCK_DIM_Z => {
                MAX_BLOCK[(which - a::MAX_BLOCK_DIM_X) as usize]
            }
            a::MAX_GRID_DIM_X..=a::MAX_GRID_DIM_Z => MAX_GRID[(which - a::MAX_GRID_DIM_X) as usize],
            a::MAX_SHARED_MEMORY_PER_BLOCK => DEFAULT_SHARED,
            a::WARP_SIZE => LANES as u32,
            a::MAX_REGISTERS_PER_BLOCK | a::MAX_REGISTERS_PER_MULTIPROCESSOR => REGISTERS_PER_BLOCK,
            // So that a persistent kernel too spreads its work over blocks that can be left out.
            a::MULTIPROCESSOR_COUNT if driver()?.config.grid_ends.is_some() => 1 << 30,
            a::MULTIPROCESSOR_COUNT => MULTIPROCESSORS,
            a::INTEGRATED => 0,
            a::MAX_THREADS_PER_MULTIPROCESSOR => chip.threads_per_multiprocessor,
            a::UNIFIED_ADDRESSING | a::CAN_MAP_HOST_MEMORY => 1,
            a::PAGEABLE_MEMORY_ACCESS => driver()?.config.host_memory.into(),
            a::COMPUTE_CAPABILITY_MAJOR => chip.sm / 10,
            a::COMPUTE_CAPABILITY_MINOR => chip.sm % 10,
            a::MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => chip.shared_per_block + reserved,
            a::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => chip.shared_per_block,
            a::RESERVED_SHARED_MEMORY_PER_BLOCK => reserved,
            a::MEMORY_POOLS_SUPPORTED => driver()?.config.pools.into(),
            a::CLUSTER_LAUNCH | a::TENSOR_MAP_ACCESS_SUPPORTED => (chip.sm >= 90).into(),
            _ => {
                return Err(Status::InvalidValue
                    .because(format!("device attribute {which} is not emulated")));
            }
        };
        give(value, answer)
    })
}
