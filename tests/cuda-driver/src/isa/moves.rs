//! `mov`, and conversions between state spaces.

use super::types::{for_type, unsupported};
use super::{Decoder, Parsed, Type};
use crate::machine::{Flow, Results, Slot, Space, address_in_block};
use crate::ptx::{Operand, Role};

/// Fills the high word of a 64-bit register whose low word was just written.
pub fn extend(d: &mut Decoder, slot: Slot, is_signed: bool) {
    d.emit1(slot + 1, slot, move |low: i32| if is_signed { low >> 31 } else { 0 });
}

pub fn copy(d: &mut Decoder) -> Parsed {
    let kind = d.take_type()?;
    let bits = kind.bits();
    match (d.operand(0)?, d.operand(1)?) {
        (Operand::Vector(parts), _) | (_, Operand::Vector(parts))
            if kind != Type::Bits(bits)
                || ![2, 4].contains(&parts.len())
                || bits < 8 * parts.len() as u32 =>
        {
            unsupported()
        }
        (Operand::Vector(parts), whole) => {
            let (from, width) = (d.read(whole, bits)?, bits / parts.len() as u32);
            for (part, start) in parts.iter().zip((0..).step_by(width as usize)) {
                let to = d.write(part, width)?;
                d.emit1(to, from + start / 32, move |word: u32| word >> (start % 32));
            }
            Ok(())
        }
        (whole, Operand::Vector(parts)) => {
            let (to, width) = (d.write(whole, bits)?, bits / parts.len() as u32);
            let parts: Vec<_> =
                parts.iter().map(|part| d.read(part, width)).collect::<Parsed<_>>()?;
            let mask = u32::MAX >> (32 - width);
            for (word, parts) in (to..).zip(parts.chunks(32 / width as usize)) {
                match *parts {
                    [a] => d.emit1(word, a, |a: u32| a),
                    [a, b] => d.emit2(word, a, b, move |a: u32, b: u32| a & mask | b << width),
                    [a, b, c, e] => {
                        d.emit4(word, a, b, c, e, |a, b, c, e| u32::from_le_bytes([a, b, c, e]))
                    }
                    _ => return unsupported(),
                }
            }
            Ok(())
        }
        (to, Operand::Name("%clock_hi", 0)) if bits == 32 => {
            let to = d.write(to, bits)?;
            d.effect(move |issue| {
                let now = issue.cluster.coarse_clock();
                issue.warp.registers.write(to, issue.active, Results::of(|_| now));
                Ok(Flow::Next)
            })
        }
        (to, from) => {
            let (from, to) = (d.read(from, bits)?, d.write(to, bits)?);
            d.role = Role::Copy { to, from };
            for_type!(bits, T in [1 | 16 | 32 => u32, 64 => u64], {
                d.emit1(to, from, |a: T| a);
                Ok(())
            })
        }
    }
}

fn named_space(d: &mut Decoder) -> Parsed<Space> {
    Some(d.take_space())
        .filter(|&space| space != Space::Generic)
        .ok_or_else(|| "expected a state space".into())
}

/// `cvta`
pub fn convert_address(d: &mut Decoder) -> Parsed {
    let (is_to_space, space) = (d.take("to"), named_space(d)?);
    d.require("u64")?;
    d.symbols.kernel.traits.has_generic_shared |= space == Space::Shared && !is_to_space;
    let offset = if is_to_space { space.window().wrapping_neg() } else { space.window() };
    d.unary(move |address: u64| address.wrapping_add(offset))
}

/// `mapa`
pub fn map_address(d: &mut Decoder) -> Parsed {
    d.needs_sm(90)?;
    d.require("shared::cluster")?;
    d.require("u32")?;
    d.binary(address_in_block)
}

pub fn is_space(d: &mut Decoder) -> Parsed {
    let space = named_space(d)?;
    d.unary(move |address: u64| Space::Generic.locate(address).0 == space)
}
