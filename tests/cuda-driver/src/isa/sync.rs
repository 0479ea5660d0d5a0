//! Barriers, mbarriers and fences.

use super::{Decoder, Parsed, SCOPES, warp};
use crate::fault::Kind;
use crate::machine::{BARRIERS, Flow, LANES, Results, first_lane, lanes_of, mask_where};

pub fn barrier(d: &mut Decoder, is_bar: bool) -> Parsed {
    if !is_bar && d.take("cluster") {
        return cluster_barrier(d);
    }
    d.require("sync")?;
    if is_bar && d.take("warp") {
        let slot = d.source(0, 32)?;
        return d.effect(move |issue| {
            let members = warp::members(issue, slot)?;
            Ok(Flow::Wait(issue.cluster.sync_warp(issue.warp.index, issue.active, &members)))
        });
    }
    d.take("cta");
    let is_aligned = is_bar || d.take("aligned");
    let id = d.source(0, 32)?;
    let threads = if d.has_operand(1) { Some(d.source(1, 32)?) } else { None };
    d.effect(move |issue| {
        if is_aligned && issue.active != issue.live() {
            return Ok(Flow::Gather);
        }
        let (lane, registers) = (first_lane(issue.active), &issue.warp.registers);
        let (id, threads) =
            (registers.row(id)[lane] as usize, threads.map(|slot| registers.row(slot)[lane]));
        if id >= BARRIERS
            || threads.is_some_and(|threads| threads == 0 || threads % LANES as u32 != 0)
        {
            let detail = format!("a barrier has a number below {BARRIERS} and counts whole warps");
            return Err(Kind::IllegalOperand.at(lane, detail));
        }
        Ok(Flow::Wait(issue.cluster.sync_block(issue.warp.index, issue.active, id, threads)))
    })
}

fn cluster_barrier(d: &mut Decoder) -> Parsed {
    d.needs_sm(90)?;
    let (arrives, is_aligned) =
        (d.require_any(&["arrive", "wait"])? == "arrive", d.take("aligned"));
    let releases =
        d.take_any(if arrives { &["release", "relaxed"] } else { &["acquire"] }) != Some("relaxed");
    d.effect(move |issue| {
        let who = issue.accessor(issue.active);
        match arrives {
            _ if is_aligned && issue.active != issue.live() => Ok(Flow::Gather),
            true => issue.cluster.arrive_in_cluster(who, releases).map(|()| Flow::Next),
            false => issue.cluster.wait_in_cluster(who).map(Flow::Wait),
        }
    })
}

pub fn fence(d: &mut Decoder, is_membar: bool) -> Parsed {
    if is_membar {
        return d.require_any(&["cta", "gl", "sys"]).map(drop);
    }
    if d.take("mbarrier_init") {
        d.needs_sm(90)?;
        d.require("release")?;
        return d.require("cluster");
    }
    if !d.take("proxy") {
        d.take_any(&["sc", "acq_rel", "acquire", "release"]);
        return d.require_any(SCOPES).map(drop);
    }
    d.needs_sm(90)?;
    d.require("async")?;
    if d.take_any(&["global", "shared::cta", "shared::cluster"]) == Some("global") {
        return Ok(());
    }
    d.effect(|issue| {
        let live = issue.live();
        issue.cluster.clocks.fence_proxy(issue.warp.index, issue.active, live);
        Ok(Flow::Next)
    })
}

pub fn mbarrier(d: &mut Decoder) -> Parsed {
    d.needs_sm(80)?;
    let reaches_cluster =
        d.require_any(&["shared", "shared::cta", "shared::cluster"])? == "shared::cluster";
    d.require("b64")?;
    d.symbols.kernel.traits.has_mbarrier = true;
    match d.require_any(&["init", "arrive", "try_wait", "test_wait"])? {
        "arrive" => arrive(d, reaches_cluster),
        _ if reaches_cluster => Err("only an arrival can reach another block's mbarrier".into()),
        "init" => init(d),
        "try_wait" => d.needs_sm(90).and_then(|()| wait(d)),
        _ => wait(d),
    }
}

fn init(d: &mut Decoder) -> Parsed {
    let (address, count) = (d.address(0)?, d.source(1, 32)?);
    d.effect(move |issue| {
        let addresses = address.values(&issue.warp.registers);
        for lane in lanes_of(issue.active) {
            let (who, count) = (issue.accessor(1 << lane), issue.warp.registers.row(count)[lane]);
            issue.cluster.init_mbarrier(who, addresses[lane], count)?;
        }
        Ok(Flow::Next)
    })
}

fn arrive(d: &mut Decoder, reaches_cluster: bool) -> Parsed {
    d.take("release");
    d.take_any(&["cta", "cluster"]);
    if reaches_cluster {
        d.needs_sm(90)?;
    }
    let (state, address) = (d.destination(0, 64)?, d.address(1)?);
    let (mut count, mut bytes) = (d.symbols.constant(1, 32), d.symbols.constant(0, 32));
    if d.take("expect_tx") {
        d.needs_sm(90)?;
        bytes = d.source(2, 32)?;
    } else if d.has_operand(2) {
        d.needs_sm(90)?;
        count = d.source(2, 32)?;
    }
    d.effect(move |issue| {
        let addresses = address.values(&issue.warp.registers);
        let mut states = [0; LANES];
        for lane in lanes_of(issue.active) {
            let (who, registers) = (issue.accessor(1 << lane), &issue.warp.registers);
            let (block, address) = match reaches_cluster {
                true => issue.in_cluster(lane, addresses[lane])?,
                false => (issue.warp.block, addresses[lane]),
            };
            let index = issue.cluster.find_mbarrier(who, block, address)?;
            states[lane] = issue.cluster.arrive(
                who,
                index,
                registers.row(count)[lane],
                registers.row(bytes)[lane],
            )?;
        }
        issue.warp.registers.write(state, issue.active, Results::of(|lane| states[lane]));
        Ok(Flow::Next)
    })
}

fn wait(d: &mut Decoder) -> Parsed {
    d.require("parity")?;
    d.take("acquire");
    d.take_any(&["cta", "cluster"]);
    let (to, address, parity) = (d.destination(0, 1)?, d.address(1)?, d.source(2, 32)?);
    if d.has_operand(3) {
        // How long to try before giving up.
        d.source(3, 32)?;
    }
    d.effect(move |issue| {
        let (addresses, parities) =
            (address.values(&issue.warp.registers), *issue.warp.registers.row(parity));
        let (mut rest, mut done) = (issue.active, 0);
        while rest != 0 {
            let first = first_lane(rest);
            let (address, parity) = (addresses[first], parities[first]);
            if parity > 1 {
                return Err(Kind::IllegalOperand.at(first, format!("a phase parity of {parity}")));
            }
            let alike =
                rest & mask_where(|lane| addresses[lane] == address && parities[lane] == parity);
            let who = issue.accessor(alike);
            let index = issue.cluster.find_mbarrier(who, issue.warp.block, address)?;
            done |= if issue.cluster.test_parity(who, index, parity) { alike } else { 0 };
            rest &= !alike;
        }
        issue.warp.registers.write(to, issue.active, Results::of(|lane| done >> lane & 1));
        Ok(if done == issue.active { Flow::Next } else { Flow::Yield })
    })
}
