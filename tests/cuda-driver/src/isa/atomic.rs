//! `atom` and `red` on integers. Float atomics depend on the order of threads, so they are refused.

use std::sync::Mutex;

use super::types::{for_type, unsupported};
use super::{Decoder, Parsed, SCOPES, Type};
use crate::machine::{Access, Flow, Results, Value};
use crate::memory::lock;

/// Makes atomics atomic between launches that run at the same time.
static ATOMICS: Mutex<()> = Mutex::new(());

pub fn atomic(d: &mut Decoder, returns: bool) -> Parsed {
    d.take_any(&["relaxed", "acquire", "release", "acq_rel"]);
    d.take_any(SCOPES);
    let name =
        d.require_any(&["add", "min", "max", "inc", "dec", "and", "or", "xor", "exch", "cas"])?;
    match (name, d.take_type()?) {
        ("exch" | "cas", _) if !returns => unsupported(),
        ("inc", Type::Unsigned(32)) => {
            update::<u32>(d, returns, false, |old, limit, _| if old >= limit { 0 } else { old + 1 })
        }
        ("dec", Type::Unsigned(32)) => {
            update::<u32>(d, returns, false, |old, limit, _| old.wrapping_sub(1).min(limit))
        }
        ("add" | "min" | "max", kind) => for_type!(kind, T in [
            Type::Unsigned(32) => u32, Type::Unsigned(64) => u64, Type::Signed(32) => i32, Type::Signed(64) => i64
        ], update::<T>(d, returns, false, match name {
            "add" => |old, value, _| old.wrapping_add(value),
            "min" => |old, value, _| old.min(value),
            _ => |old, value, _| old.max(value),
        })),
        ("inc" | "dec", _) => unsupported(),
        (_, kind) => for_type!(kind, T in [Type::Bits(32) => u32, Type::Bits(64) => u64], {
            update::<T>(d, returns, name == "cas", match name {
                "and" => |old, value, _| old & value,
                "or" => |old, value, _| old | value,
                "xor" => |old, value, _| old ^ value,
                "exch" => |_, value, _| value,
                _ => |old, expected, new| if old == expected { new } else { old },
            })
        }),
    }
}

fn update<T: Value>(
    d: &mut Decoder,
    returns: bool,
    has_two_values: bool,
    apply: fn(T, T, T) -> T,
) -> Parsed {
    let (space, at) = (d.take_space(), usize::from(returns));
    let (address, first) = (d.address(at)?, d.source(at + 1, T::BITS)?);
    let second = if has_two_values { d.source(at + 2, T::BITS)? } else { first };
    let to = if returns { d.destination(0, T::BITS)? } else { d.symbols.temporary() };
    d.note_write(space, T::BITS / 8);
    d.effect(move |issue| {
        let (active, addresses) = (issue.active, address.values(&issue.warp.registers));
        let pointers = issue.pointers(space, Access::Atomic, active, &addresses, T::BITS / 8)?;
        let registers = &mut issue.warp.registers;
        let (first, second) = (registers.view::<T>(first), registers.view::<T>(second));
        let _exclusive = lock(&ATOMICS);
        let olds = Results::of(|lane| {
            if active >> lane & 1 == 0 {
                return T::from_raw(0);
            }
            let pointer = pointers[lane].cast::<T>();
            // SAFETY: `pointers` vouches for an active lane's integer, and other atomics are locked out.
            unsafe {
                let old = pointer.read_unaligned();
                pointer.write_unaligned(apply(old, first.at(lane), second.at(lane)));
                old
            }
        });
        registers.write(to, active, olds);
        Ok(Flow::Next)
    })
}
