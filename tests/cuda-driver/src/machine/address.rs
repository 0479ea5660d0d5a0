//! From an instruction's address to host memory, with every check on the way.

use std::ptr;

use super::{Access, Issue, LANES, Lanes, Mask, Registers, Slot, first_lane, lanes_of, spread};
use crate::fault::{Checked, Kind};
use crate::footprint::Touch;
use crate::ptx::Regions;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Generic,
    /// Constants live here too.
    Global,
    Shared,
    Local,
    Parameter,
}

const WINDOW_BYTES: u64 = 1 << 32;

/// Above these bits, a `shared::cluster` address has its block's rank plus one, or 0 for the caller's.
const OFFSET_BITS: u32 = 24;

/// `mapa`
pub fn address_in_block(address: u32, block: u32) -> u32 {
    (address % (1 << OFFSET_BITS)) | (block.saturating_add(1).min(u8::MAX.into()) << OFFSET_BITS)
}

impl Space {
    /// Where this space starts among generic addresses.
    pub fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            Self::Shared => 0x7F10 << 48,
            Self::Local => 0x7F20 << 48,
            Self::Parameter => 0x7F30 << 48,
        }
    }

    /// The space that an address in this one really names, and the address there.
    #[inline]
    pub fn locate(self, address: u64) -> (Self, u64) {
        if self != Self::Generic {
            return (self, address);
        }
        let mut windows = [Self::Shared, Self::Local, Self::Parameter].into_iter();
        let space = windows.find(|space| address.wrapping_sub(space.window()) < WINDOW_BYTES);
        space.map_or((Self::Global, address), |space| (space, address - space.window()))
    }
}

#[derive(Clone, Copy)]
pub struct Address {
    pub base: Slot,
    pub is_wide: bool,
    /// Whether the base is a variable, and so the same in every lane.
    pub is_uniform: bool,
    pub offset: i64,
}

impl Address {
    #[inline]
    pub fn values(self, registers: &Registers) -> Lanes<u64> {
        let mut values = [0; LANES];
        if self.is_wide {
            let base = registers.view::<u64>(self.base);
            (0..LANES)
                .for_each(|lane| values[lane] = base.at(lane).wrapping_add_signed(self.offset));
        } else {
            let base = registers.row(self.base);
            (0..LANES)
                .for_each(|lane| values[lane] = base[lane].wrapping_add(self.offset as u32).into());
        }
        values
    }
}

fn check_region(regions: &Regions, kind: Kind, lane: usize, address: u64, len: u32) -> Checked {
    if regions.holds(address, len.into()) {
        return Ok(());
    }
    Err(kind.at(lane, format!("{len} bytes at {address}; the variables lie at {:?}", regions.0)))
}

fn touch(access: Access) -> Touch {
    match access {
        Access::Read => Touch::Read,
        Access::Atomic => Touch::Atomic,
        _ => Touch::Write,
    }
}

impl Issue<'_> {
    pub fn check_alignment(lane: usize, address: u64, alignment: u64) -> Checked {
        if address & (alignment - 1) == 0 {
            return Ok(());
        }
        Err(Kind::Misaligned.at(lane, format!("{address:#x} is not a multiple of {alignment}")))
    }

    /// The block that a `shared::cluster` address names, and the address there.
    pub fn in_cluster(&self, lane: usize, address: u64) -> Checked<(usize, u64)> {
        let block =
            (address >> OFFSET_BITS).checked_sub(1).map_or(self.warp.block, |rank| rank as usize);
        if block >= self.cluster.shared.len() {
            return Err(Kind::SharedOverrun.at(lane, format!("the cluster has no block {block}")));
        }
        Ok((block, address % (1 << OFFSET_BITS)))
    }

    pub fn global(
        &mut self,
        access: Access,
        lane: usize,
        address: u64,
        len: u64,
    ) -> Checked<*mut u8> {
        let pointer = self.launch.allocations.find(address, len).ok_or_else(|| {
            let (kind, detail) = self.launch.memory.explain(address, len);
            kind.at(lane, detail)
        })?;
        self.cluster.traffic.note(self.warp.block, touch(access), address, len);
        Ok(pointer)
    }

    /// One lane's `len` bytes. The pointer is good until the instruction ends, and for writing
    /// unless the access is a read.
    #[inline]
    pub fn pointer(
        &mut self,
        space: Space,
        access: Access,
        lane: usize,
        address: u64,
        len: u32,
    ) -> Checked<*mut u8> {
        let kernel = self.launch.kernel;
        match space.locate(address) {
            (Space::Generic | Space::Global, address) => {
                self.global(access, lane, address, len.into())
            }
            (Space::Shared, address) => {
                Ok(self.shared(1 << lane, access, address, len)?.as_mut_ptr())
            }
            (Space::Local, _) if access == Access::Atomic => {
                Err(Kind::IllegalOperand.at(lane, "an atomic on local memory"))
            }
            (Space::Local, address) => {
                check_region(&kernel.local, Kind::LocalOverrun, lane, address, len)?;
                let frame = lane * kernel.local.end() as usize;
                Ok(self.warp.local.as_mut_ptr().wrapping_add(frame + address as usize))
            }
            (Space::Parameter, _) if access != Access::Read => {
                Err(Kind::IllegalOperand.at(lane, "a write to a kernel parameter"))
            }
            (Space::Parameter, address) => {
                check_region(&kernel.parameters, Kind::ParameterOverrun, lane, address, len)?;
                Ok(self.launch.parameters.as_ptr().wrapping_add(address as usize).cast_mut())
            }
        }
    }

    /// As `pointer` for each of `lanes`, for naturally aligned accesses.
    pub fn pointers(
        &mut self,
        space: Space,
        access: Access,
        lanes: Mask,
        addresses: &Lanes<u64>,
        len: u32,
    ) -> Checked<Lanes<*mut u8>> {
        if let Some(pointers) = self.all_at_once(space, access, lanes, addresses, len) {
            return Ok(pointers);
        }
        let mut pointers = [ptr::null_mut(); LANES];
        for lane in lanes_of(lanes) {
            Self::check_alignment(lane, addresses[lane], len.into())?;
            pointers[lane] = self.pointer(space, access, lane, addresses[lane], len)?;
        }
        Ok(pointers)
    }

    /// The usual cases, which need one look-up for the whole warp.
    #[inline]
    fn all_at_once(
        &mut self,
        space: Space,
        access: Access,
        lanes: Mask,
        addresses: &Lanes<u64>,
        len: u32,
    ) -> Option<Lanes<*mut u8>> {
        let first = addresses[first_lane(lanes)];
        let (mut lowest, mut highest, mut bits) = (first, first, 0);
        for (&address, chosen) in addresses.iter().zip(&spread(lanes)) {
            let address = first ^ (first ^ address) & *chosen as i32 as u64;
            (lowest, highest, bits) = (lowest.min(address), highest.max(address), bits | address);
        }
        let extent = lowest..highest.checked_add(len.into())?;
        let start = match (space, access) {
            _ if bits & u64::from(len - 1) != 0 => return None,
            (Space::Global | Space::Generic, _) => {
                let start = self.launch.allocations.find(lowest, extent.end - lowest)?;
                self.cluster.traffic.note_lanes(
                    self.warp.block,
                    touch(access),
                    lanes,
                    addresses,
                    len.into(),
                );
                start
            }
            (Space::Shared, Access::Read) => {
                let (who, cluster) = (self.accessor(lanes), &mut *self.cluster);
                let shared = &mut cluster.shared[self.warp.block];
                shared.try_read(&cluster.clocks, who, addresses, len, &extent).then_some(())?;
                shared.bytes.as_mut_ptr().wrapping_add(lowest as usize)
            }
            (Space::Parameter, Access::Read) => {
                self.launch.kernel.parameters.holds(lowest, extent.end - lowest).then_some(())?;
                self.launch.parameters.as_ptr().wrapping_add(lowest as usize).cast_mut()
            }
            _ => return None,
        };
        Some(addresses.map(|address| start.wrapping_add(address.wrapping_sub(lowest) as usize)))
    }
}
