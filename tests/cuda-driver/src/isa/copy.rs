//! `cp.async`. The bytes move at once, and touching them before the wait is a fault.

use super::{Decoder, Parsed, bulk_copy, load_store};
use crate::fault::Kind;
use crate::machine::{Access, Flow, Issue, PendingCopy, Space, lanes_of};

pub fn copy(d: &mut Decoder) -> Parsed {
    d.require("async")?;
    d.needs_sm(80)?;
    match d.require_any(&["ca", "cg", "commit_group", "wait_group", "wait_all", "bulk"])? {
        "bulk" => bulk_copy::bulk(d),
        "commit_group" => d.effect(|issue| Ok(commit(issue))),
        "wait_group" => {
            let pending = u32::try_from(d.immediate(0)?).map_err(|_| "a negative group count")?;
            d.effect(move |issue| Ok(wait(issue, pending)))
        }
        "wait_all" => d.effect(|issue| {
            commit(issue);
            Ok(wait(issue, 0))
        }),
        caching => start(d, caching == "cg"),
    }
}

fn start(d: &mut Decoder, bypasses_l1: bool) -> Parsed {
    d.require_shared()?;
    d.require("global")?;
    load_store::take_prefetch_size(d);
    let (to, from) = (d.address(0)?, d.address(1)?);
    let len = match d.immediate(2)? {
        16 => 16,
        len @ (4 | 8) if !bypasses_l1 => len as u32,
        len => return Err(format!("cannot copy {len} bytes")),
    };
    let source_len =
        if d.has_operand(3) { d.source(3, 32)? } else { d.symbols.constant(len.into(), 32) };
    d.note_write(Space::Shared, len);
    d.effect(move |issue| {
        let (to, from) = (to.values(&issue.warp.registers), from.values(&issue.warp.registers));
        for lane in lanes_of(issue.active) {
            let mut bytes = [0; 16];
            let read = issue.warp.registers.row(source_len)[lane];
            if read > len {
                return Err(Kind::IllegalOperand
                    .at(lane, format!("a source size of {read} in a copy of {len}")));
            }
            if read > 0 {
                Issue::check_alignment(lane, from[lane], len.into())?;
                let source = issue.global(Access::Read, lane, from[lane], read.into())?;
                // SAFETY: `global` vouches for `read` bytes, which are at most 16.
                unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), read as usize) };
            }
            Issue::check_alignment(lane, to[lane], len.into())?;
            let destination = issue.shared(1 << lane, Access::CopyWrite, to[lane], len)?;
            destination.copy_from_slice(&bytes[..len as usize]);
            let group = issue.warp.committed_copy_groups[lane];
            issue.warp.copies.push(PendingCopy { lane, group, address: to[lane] as u32, len });
        }
        Ok(Flow::Next)
    })
}

fn commit(issue: &mut Issue) -> Flow {
    lanes_of(issue.active).for_each(|lane| issue.warp.committed_copy_groups[lane] += 1);
    Flow::Next
}

/// Completes each lane's committed groups, but for the newest `pending`.
fn wait(issue: &mut Issue, pending: u32) -> Flow {
    let (warp, active) = (&mut *issue.warp, issue.active);
    let epoch = issue.cluster.clocks.epoch(warp.index);
    warp.copies.retain(|&PendingCopy { lane, group, address, len }| {
        let completes =
            active >> lane & 1 != 0 && warp.committed_copy_groups[lane] - group > pending;
        if completes {
            issue.cluster.shared[warp.block].complete_copy(address, len, epoch);
        }
        !completes
    });
    Flow::Next
}
