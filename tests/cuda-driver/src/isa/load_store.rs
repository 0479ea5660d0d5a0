//! `ld`, `st` and `prefetch`.

use super::types::{for_any_integer, for_type};
use super::{Decoder, Parsed, SCOPES, Type, moves};
use crate::machine::{
    Access, Address, Flow, Issue, Lanes, Mask, Registers, Results, Slot, Space, Value, first_lane,
    lanes_of,
};

/// Takes what only tunes caches, or orders memory that is sequentially consistent here anyway.
fn take_hints(d: &mut Decoder, ordering: &str, caching: &[&str]) -> Parsed {
    if d.take_any(&["relaxed", ordering]).is_some() {
        d.require_any(SCOPES)?;
    } else {
        d.take_any(&["weak", "volatile"]);
    }
    d.take_any(caching);
    d.take_any(&[
        "L1::evict_normal",
        "L1::evict_unchanged",
        "L1::evict_first",
        "L1::evict_last",
        "L1::no_allocate",
    ]);
    Ok(())
}

pub fn take_prefetch_size(d: &mut Decoder) {
    d.take_any(&["L2::64B", "L2::128B", "L2::256B"]);
}

/// The element type as an integer, and how many elements.
fn shape(d: &mut Decoder) -> Parsed<(Type, usize)> {
    d.allows_wider = true;
    let kind = d.take_type()?;
    let count = d.take_any(&["v2", "v4"]).map_or(1, |vector| if vector == "v2" { 2 } else { 4 });
    if kind.bits() * count > 128 {
        return Err("a vector holds at most 128 bits".into());
    }
    Ok((if kind.is_signed() { kind } else { Type::Unsigned(kind.bits()) }, count as usize))
}

pub fn load(d: &mut Decoder) -> Parsed {
    let ((kind, count), space) = (shape(d)?, d.take_space());
    if space != Space::Parameter {
        take_hints(d, "acquire", &["ca", "cg", "cs", "lu", "cv"])?;
        take_prefetch_size(d);
    }
    if space == Space::Global {
        d.take("nc");
    }
    let address = d.address(1)?;
    let registers = d.vector(0, count)?.iter().map(|item| d.write_part(item, kind.bits()));
    let registers = registers.collect::<Parsed<Vec<_>>>()?;
    let slots = registers.iter().map(|&(slot, _)| slot).collect();
    for_any_integer!(kind, T, load_as::<T>(d, space, address, slots))?;
    for (slot, _) in registers.into_iter().filter(|&(_, has_high_word)| has_high_word) {
        moves::extend(d, slot, kind.is_signed());
    }
    Ok(())
}

fn load_as<T: Value>(d: &mut Decoder, space: Space, address: Address, slots: Vec<Slot>) -> Parsed {
    let len = (size_of::<T>() * slots.len()) as u32;
    if space == Space::Parameter && address.is_uniform {
        return d.effect(move |issue| {
            let lane = first_lane(issue.active);
            let at = issue
                .warp
                .registers
                .view::<u64>(address.base)
                .at(lane)
                .wrapping_add_signed(address.offset);
            Issue::check_alignment(lane, at, len.into())?;
            let pointer = issue.pointer(space, Access::Read, lane, at, len)?.cast::<T>();
            for (index, &slot) in slots.iter().enumerate() {
                // SAFETY: `pointer` vouches for all the elements, and any bits are an integer.
                let value = unsafe { pointer.add(index).read_unaligned() };
                issue.warp.registers.write(slot, issue.active, Results::of(|_| value));
            }
            Ok(Flow::Next)
        });
    }
    d.effect(move |issue| {
        let (active, addresses) = (issue.active, address.values(&issue.warp.registers));
        let pointers = issue.pointers(space, Access::Read, active, &addresses, len)?;
        for (index, &slot) in slots.iter().enumerate() {
            let results = Results::of(|lane| match active >> lane & 1 {
                0 => T::from_raw(0),
                // SAFETY: `pointers` vouches for an active lane's elements, and any bits are an integer.
                _ => unsafe { pointers[lane].cast::<T>().add(index).read_unaligned() },
            });
            issue.warp.registers.write(slot, active, results);
        }
        Ok(Flow::Next)
    })
}

pub fn store(d: &mut Decoder) -> Parsed {
    if d.take_any(&["const", "param"]).is_some() {
        return Err("this state space is read-only".into());
    }
    let ((kind, count), space) = (shape(d)?, d.take_space());
    take_hints(d, "release", &["wb", "cg", "cs", "wt"])?;
    let (address, slots) = (d.address(0)?, d.sources(1, count, kind.bits())?);
    d.note_write(space, kind.bits() / 8 * count as u32);
    for_type!(kind.bits(), T in [8 => u8, 16 => u16, 32 => u32, 64 => u64], store_as::<T>(d, space, address, slots))
}

/// Leaves out lanes that store what the lane before them does, and where: that is no race.
fn distinct_stores<T: Value>(
    registers: &Registers,
    slots: &[Slot],
    addresses: &Lanes<u64>,
    active: Mask,
) -> Mask {
    let value = |slot: Slot, lane: usize| registers.view::<T>(slot).at(lane).raw();
    let repeats = |&(before, lane): &(usize, usize)| {
        addresses[before] == addresses[lane]
            && slots.iter().all(|&slot| value(slot, before) == value(slot, lane))
    };
    lanes_of(active)
        .zip(lanes_of(active).skip(1))
        .filter(repeats)
        .fold(active, |rest, (_, lane)| rest & !(1 << lane))
}

fn store_as<T: Value>(d: &mut Decoder, space: Space, address: Address, slots: Vec<Slot>) -> Parsed {
    let len = (size_of::<T>() * slots.len()) as u32;
    d.effect(move |issue| {
        let addresses = address.values(&issue.warp.registers);
        let lanes = match space.locate(addresses[first_lane(issue.active)]).0 {
            Space::Shared => {
                distinct_stores::<T>(&issue.warp.registers, &slots, &addresses, issue.active)
            }
            _ => issue.active,
        };
        let pointers = issue.pointers(space, Access::Write, lanes, &addresses, len)?;
        for (index, &slot) in slots.iter().enumerate() {
            let values = issue.warp.registers.view::<T>(slot);
            for lane in lanes_of(lanes) {
                // SAFETY: `pointers` vouches that these lanes may write all their elements.
                unsafe { pointers[lane].cast::<T>().add(index).write_unaligned(values.at(lane)) };
            }
        }
        Ok(Flow::Next)
    })
}

/// Does nothing, and the address need not be valid.
pub fn prefetch(d: &mut Decoder) -> Parsed {
    d.take_space();
    if d.require_any(&["L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"])?
        == "tensormap"
    {
        d.needs_sm(90)?;
    }
    d.address(0).map(drop)
}
