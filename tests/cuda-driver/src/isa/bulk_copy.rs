//! `cp.async.bulk.tensor` (TMA) in tiled mode. The bytes move at once, and touching the shared side
//! before the wait is a fault.

use std::ops::Range;

use super::{Decoder, Parsed};
use crate::fault::{Checked, Kind};
use crate::layouts::SWIZZLES;
use crate::machine::{Access, Address, Flow, Issue, Slot, Space, lanes_of};
use crate::tensor_map::{self, MAX_RANK, TensorMap};

const CHUNK: u32 = 16;
const SHARED_ALIGNMENT: u64 = 128;

pub fn bulk(d: &mut Decoder) -> Parsed {
    d.needs_sm(90)?;
    d.symbols.kernel.traits.has_mbarrier = true;
    match d.require_any(&["tensor", "commit_group", "wait_group"])? {
        "commit_group" => d.effect(|issue| {
            issue.warp.stores.commit(issue.active);
            Ok(Flow::Next)
        }),
        "wait_group" => wait_for_stores(d),
        _ => {
            let rank = d.require_any(&["1d", "2d", "3d", "4d", "5d"])?.as_bytes()[0] - b'0';
            d.take("tile");
            d.require("global")?;
            if d.take("bulk_group") { store(d, rank.into()) } else { load(d, rank.into()) }
        }
    }
}

fn load(d: &mut Decoder, rank: usize) -> Parsed {
    let reaches_cluster = d.require_any(&["shared::cluster", "shared::cta"])? == "shared::cluster";
    d.require("mbarrier::complete_tx::bytes")?;
    let (to, tensor, mbarrier) = (d.address(0)?, d.tensor_address(1, rank)?, d.address(2)?);
    let multicast =
        (reaches_cluster && d.take("multicast::cluster")).then(|| d.source(3, 16)).transpose()?;
    let blanks_others = d.target.config.has_defect("multicast");
    d.effect(move |issue| {
        issue.cluster.counts.multicast += u64::from(multicast.is_some());
        let [to, mbarrier] = [to, mbarrier].map(|address| address.values(&issue.warp.registers));
        for lane in lanes_of(issue.active) {
            let (part, own) = (TensorBox::new(issue, lane, &tensor, to[lane])?, issue.warp.block);
            let (bytes, who) = (part.gather(issue, lane)?, issue.accessor(1 << lane));
            let blocks =
                multicast.map_or(1 << own, |mask| issue.warp.registers.row(mask)[lane] & 0xFFFF);
            // Each block gets the box, and hears of it, at the same addresses.
            for block in lanes_of(blocks) {
                let index = issue.cluster.find_mbarrier(who, block, mbarrier[lane])?;
                let access = issue.cluster.bulk_write(index);
                for (chunk, address) in bytes.chunks(CHUNK as usize).zip(part.shared_chunks()) {
                    let place = issue.cluster.access(block, who, access, address, CHUNK)?;
                    if blanks_others && block != own {
                        place.fill(0)
                    } else {
                        place.copy_from_slice(chunk)
                    }
                }
                issue.cluster.complete_bytes(who, index, bytes.len() as u32);
            }
        }
        Ok(Flow::Next)
    })
}

fn store(d: &mut Decoder, rank: usize) -> Parsed {
    d.require("shared::cta")?;
    let (tensor, from) = (d.tensor_address(0, rank)?, d.address(1)?);
    d.effect(move |issue| {
        issue.cluster.counts.bulk_store += 1;
        let from = from.values(&issue.warp.registers);
        for lane in lanes_of(issue.active) {
            let part = TensorBox::new(issue, lane, &tensor, from[lane])?;
            if part.start.iter().any(|&start| start < 0) {
                return Err(
                    Kind::IllegalOperand.at(lane, "a store starts at a negative coordinate")
                );
            }
            let number = issue.warp.stores.start(issue.accessor(1 << lane));
            let mut bytes = Vec::new();
            for address in part.shared_chunks() {
                bytes.extend_from_slice(issue.shared(
                    1 << lane,
                    Access::BulkRead { number },
                    address,
                    CHUNK,
                )?);
            }
            part.scatter(issue, lane, &bytes)?;
        }
        Ok(Flow::Next)
    })
}

/// With or without `.read`, which differ only in when global memory has the bytes.
fn wait_for_stores(d: &mut Decoder) -> Parsed {
    d.take("read");
    let pending = u32::try_from(d.immediate(0)?).map_err(|_| "a negative group count")?;
    d.effect(move |issue| {
        let (ended, live) = (issue.warp.stores.wait(issue.active, pending), issue.live());
        issue.cluster.clocks.complete_bulk_stores(issue.warp.index, issue.active, live, ended);
        Ok(Flow::Next)
    })
}

fn read_map(issue: &mut Issue, lane: usize, address: u64, rank: usize) -> Checked<TensorMap> {
    if !matches!(Space::Generic.locate(address).0, Space::Parameter | Space::Global) {
        let detail = "a tensor map must be in a __grid_constant__ parameter, or in constant or global memory";
        return Err(Kind::IllegalOperand.at(lane, detail));
    }
    Issue::check_alignment(lane, address, tensor_map::ALIGNMENT)?;
    let pointer =
        issue.pointer(Space::Generic, Access::Read, lane, address, tensor_map::BYTES as u32)?;
    // SAFETY: `pointer` vouches for the map's bytes, and any bytes are a `TensorMap`.
    let map = unsafe { pointer.cast::<TensorMap>().read_unaligned() };
    if map.checksum != map.expected_checksum() || map.rank as usize != rank {
        return Err(
            Kind::IllegalOperand.at(lane, format!("not an encoded tensor map of rank {rank}"))
        );
    }
    Ok(map)
}

/// What one copy moves. Shared memory holds all of it, also what lies outside the tensor.
struct TensorBox {
    map: TensorMap,
    start: [i64; MAX_RANK],
    shared: u32,
    row_bytes: u32,
    rows: u32,
}

impl TensorBox {
    fn new(
        issue: &mut Issue,
        lane: usize,
        (map, corner): &(Address, Vec<Slot>),
        shared: u64,
    ) -> Checked<Self> {
        let map = read_map(issue, lane, map.values(&issue.warp.registers)[lane], corner.len())?;
        let mut start = [0; MAX_RANK];
        for (start, &slot) in start.iter_mut().zip(corner) {
            *start = issue.warp.registers.view::<i32>(slot).at(lane).into();
        }
        let first = map.address.wrapping_add_signed(start[0] * map.strides[0] as i64);
        Issue::check_alignment(lane, shared, SHARED_ALIGNMENT)?;
        Issue::check_alignment(lane, first, CHUNK.into())?;
        let row_bytes = map.box_dimensions[0] * map.strides[0] as u32;
        let rows = map.box_dimensions[1..map.rank as usize].iter().product();
        Ok(Self { map, start, shared: shared as u32, row_bytes, rows })
    }

    /// Where each of its chunks is kept.
    fn shared_chunks(&self) -> impl Iterator<Item = u64> {
        let offsets = (0..self.rows * self.row_bytes).step_by(CHUNK as usize);
        let swizzle = &SWIZZLES[self.map.swizzle as usize];
        offsets.map(|offset| swizzle.apply(self.shared.wrapping_add(offset)).into())
    }

    /// The global address of a row of the box, unless it lies outside the tensor.
    fn row_address(&self, mut row: u32) -> Option<u64> {
        let (map, mut address) = (&self.map, self.map.address);
        for (axis, start) in self.start.into_iter().enumerate().take(map.rank as usize).skip(1) {
            let index = start + i64::from(row % map.box_dimensions[axis]);
            let index = u64::try_from(index).ok().filter(|&index| index < map.dimensions[axis])?;
            address = address.wrapping_add(index.wrapping_mul(map.strides[axis]));
            row /= map.box_dimensions[axis];
        }
        Some(address)
    }

    /// The parts that lie inside the tensor: a global address, and the bytes of the box.
    fn runs(&self) -> impl Iterator<Item = (u64, Range<usize>)> {
        let element = self.map.strides[0] as i64;
        let (first, end) = (self.start[0] * element, self.map.dimensions[0] as i64 * element);
        let (from, to) = (first.max(0), (first + i64::from(self.row_bytes)).min(end));
        (0..self.rows).filter(move |_| from < to).filter_map(move |row| {
            let at = |byte| (i64::from(row * self.row_bytes) + byte - first) as usize;
            Some((self.row_address(row)?.wrapping_add_signed(from), at(from)..at(to)))
        })
    }

    /// Zeros stand for what the tensor lacks.
    fn gather(&self, issue: &mut Issue, lane: usize) -> Checked<Vec<u8>> {
        let mut bytes = vec![0; (self.rows * self.row_bytes) as usize];
        for (address, run) in self.runs() {
            let run = &mut bytes[run];
            let source = issue.global(Access::Read, lane, address, run.len() as u64)?;
            // SAFETY: `global` vouches for as many bytes as the run has.
            unsafe { source.copy_to_nonoverlapping(run.as_mut_ptr(), run.len()) };
        }
        Ok(bytes)
    }

    fn scatter(&self, issue: &mut Issue, lane: usize, bytes: &[u8]) -> Checked {
        for (address, run) in self.runs() {
            let run = &bytes[run];
            let target = issue.global(Access::Write, lane, address, run.len() as u64)?;
            // SAFETY: `global` vouches for as many bytes as the run has.
            unsafe { target.copy_from_nonoverlapping(run.as_ptr(), run.len()) };
        }
        Ok(())
    }
}
