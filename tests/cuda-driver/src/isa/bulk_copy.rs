//! `cp.async.bulk.tensor` (TMA) from global to shared memory, in tiled mode.

use super::{Decoder, Parsed};
use crate::fault::{Checked, Kind};
use crate::layouts::SWIZZLES;
use crate::machine::{Access, Flow, Issue, Space, lanes_of};
use crate::tensor_map::{self, MAX_RANK, TensorMap};

const CHUNK: u32 = 16;
const SHARED_ALIGNMENT: u64 = 128;

pub fn load_tensor(d: &mut Decoder) -> Parsed {
    d.needs_sm(90)?;
    d.require("tensor")?;
    let rank = usize::from(d.require_any(&["1d", "2d", "3d", "4d", "5d"])?.as_bytes()[0] - b'0');
    d.require_any(&["shared::cluster", "shared::cta"])?;
    d.require("global")?;
    d.take("tile");
    d.require("mbarrier::complete_tx::bytes")?;
    let (to, (map, corner), mbarrier) = (d.address(0)?, d.tensor_address(1, rank)?, d.address(2)?);
    d.symbols.kernel.traits.has_mbarrier = true;
    d.effect(move |issue| {
        let [to, map, mbarrier] =
            [to, map, mbarrier].map(|address| address.values(&issue.warp.registers));
        for lane in lanes_of(issue.active) {
            let map = read_map(issue, lane, map[lane], rank)?;
            let mut start = [0; MAX_RANK];
            for (start, &slot) in start.iter_mut().zip(&corner) {
                *start = issue.warp.registers.view::<i32>(slot).at(lane).into();
            }
            let who = issue.accessor(1 << lane);
            let index = issue.cluster.find_mbarrier(who, issue.warp.block, mbarrier[lane])?;
            let bytes =
                copy_box(issue, lane, &map, start, to[lane], issue.cluster.bulk_write(index))?;
            issue.cluster.complete_bytes(who, index, bytes);
        }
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

/// The global address of a row of the box, unless it lies outside the tensor.
fn row_address(map: &TensorMap, start: [i64; MAX_RANK], mut row: u32) -> Option<u64> {
    let mut address = map.address;
    for (axis, start) in start.into_iter().enumerate().take(map.rank as usize).skip(1) {
        let index = start + i64::from(row % map.box_dimensions[axis]);
        let index = u64::try_from(index).ok().filter(|&index| index < map.dimensions[axis])?;
        address = address.wrapping_add(index.wrapping_mul(map.strides[axis]));
        row /= map.box_dimensions[axis];
    }
    Some(address)
}

/// Returns the size of the box, all of which is written: zeros stand for what the tensor lacks.
fn copy_box(
    issue: &mut Issue,
    lane: usize,
    map: &TensorMap,
    start: [i64; MAX_RANK],
    to: u64,
    access: Access,
) -> Checked<u32> {
    let element = map.strides[0] as i64;
    let (first_byte, tensor_bytes) = (start[0] * element, map.dimensions[0] as i64 * element);
    Issue::check_alignment(lane, to, SHARED_ALIGNMENT)?;
    Issue::check_alignment(lane, map.address.wrapping_add_signed(first_byte), CHUNK.into())?;
    let row_bytes = map.box_dimensions[0] * element as u32;
    let rows: u32 = map.box_dimensions[1..map.rank as usize].iter().product();
    let inside = first_byte.max(0)..(first_byte + i64::from(row_bytes)).min(tensor_bytes);
    let (swizzle, who) = (&SWIZZLES[map.swizzle as usize], issue.accessor(1 << lane));

    let mut bytes = vec![0; row_bytes as usize];
    for row in 0..rows {
        bytes.fill(0);
        if let Some(address) = row_address(map, start, row).filter(|_| !inside.is_empty()) {
            let part = &mut bytes
                [(inside.start - first_byte) as usize..(inside.end - first_byte) as usize];
            let source = issue.global(
                Access::Read,
                lane,
                address.wrapping_add_signed(inside.start),
                part.len() as u64,
            )?;
            // SAFETY: `global` vouches for as many bytes as `part` has.
            unsafe { source.copy_to_nonoverlapping(part.as_mut_ptr(), part.len()) };
        }
        for (chunk, offset) in bytes
            .as_chunks::<{ CHUNK as usize }>()
            .0
            .iter()
            .zip((row * row_bytes..).step_by(CHUNK as usize))
        {
            let address = swizzle.apply((to as u32).wrapping_add(offset));
            issue
                .cluster
                .access(issue.warp.block, who, access, address.into(), CHUNK)?
                .copy_from_slice(chunk);
        }
    }
    Ok(rows * row_bytes)
}
