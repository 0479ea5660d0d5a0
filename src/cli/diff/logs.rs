//! `samebits diff` on two log folders.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use samebits_core::{Result, ensure};
use samebits_engine::debug::log::{Key, Log, Logged, read_folder};
use serde_json::{Value, json};

use super::report::{Report, SIDES, cause, joined};
use crate::cli::Status;

type Logs = BTreeMap<usize, Log>;

/// One value of one run, and the same of the other run if that has it.
struct Pair<'a> {
    step: u64,
    rank: usize,
    key: &'a Key,
    ours: &'a Logged,
    theirs: Option<&'a Logged>,
}

impl Pair<'_> {
    fn json(&self) -> Value {
        joined(json!({ "step": self.step, "rank": self.rank }), json!(self.key))
    }
}

/// All our values, in the order in which each rank took them.
fn pairs<'a>(ours: &'a Logs, theirs: &'a Logs) -> impl Iterator<Item = Pair<'a>> {
    ours.iter().flat_map(move |(&rank, log)| {
        log.steps.iter().flat_map(move |(&step, values)| {
            let others = theirs.get(&rank).into_iter().flat_map(|log| {
                log.steps
                    .get(&step)
                    .into_iter()
                    .flatten()
                    .map(|(key, value)| (&log.keys[*key], value))
            });
            let others: HashMap<_, _> = others.collect();
            values.iter().map(move |(key, ours)| {
                let key = &log.keys[*key];
                Pair { step, rank, key, ours, theirs: others.get(key).copied() }
            })
        })
    })
}

/// The first at the earliest step, and how many there are.
fn first_and_count<'a>(pairs: impl Iterator<Item = Pair<'a>>) -> (Option<Pair<'a>>, usize) {
    let mut count = 0;
    (pairs.inspect(|_| count += 1).min_by_key(|pair| pair.step), count)
}

/// Two runs are identical only if each has every value of the other.
pub(super) fn compare(paths: [&Path; 2]) -> Result<Report> {
    let (a, b) = (read_folder(paths[0])?, read_folder(paths[1])?);
    let [left, right] = paths.map(Path::display);
    let shared = || pairs(&a, &b).filter(|pair| pair.theirs.is_some());
    let compared = shared().count();
    ensure!(
        compared > 0,
        Malformed,
        "{left} and {right} have logged nothing in common: no statistic of one layer at one step"
    );
    let place = |Pair { step, rank, key: Key { layer, tensor, .. }, .. }: &Pair<'_>| {
        let rank =
            if a.len().max(b.len()) > 1 { format!(", on rank {rank}") } else { String::new() };
        format!("step {step}, layer {layer}, tensor {tensor}{rank}")
    };
    let (first, different) =
        first_and_count(shared().filter(|pair| pair.theirs != Some(pair.ours)));
    let (mut findings, mut parting, mut numbers) = (Vec::new(), None, None);
    if let Some(pair @ Pair { key, ours, theirs: Some(theirs), .. }) = &first {
        findings.push(format!("the runs part at {}", place(pair)));
        findings.push(format!("{}: {ours} against {theirs}", key.stat));
        parting = Some(joined(pair.json(), json!({ "values": [ours, theirs] })));
        // A resumed run may have had another number for a while.
        let [ours, theirs] = [&a, &b].map(|logs| &logs[&pair.rank].arithmetic);
        let mut both =
            ours.range(..=pair.step).filter_map(|(step, &a)| Some([a, *theirs.get(step)?]));
        numbers = both.rfind(|[a, b]| a != b);
        findings.extend(numbers.map(cause));
    }
    let (mut unmatched, mut only_in) = (0, Vec::new());
    for (side, path, ours, theirs) in [(SIDES[0], left, &a, &b), (SIDES[1], right, &b, &a)] {
        if let (Some(first), count) =
            first_and_count(pairs(ours, theirs).filter(|pair| pair.theirs.is_none()))
        {
            findings
                .push(format!("only in {path}: {count} values, the first at {}", place(&first)));
            only_in.push(json!({ "side": side, "values": count, "first": first.json() }));
            unmatched += count;
        }
    }
    let digests = shared().filter(|pair| pair.key.stat == "digest").count();
    let verdict = match (different, unmatched) {
        (0, 0) => format!("identical: {compared} values, of which {digests} are digests"),
        (_, 0) => format!("different: {different} of {compared} values"),
        _ => format!(
            "different: {different} of {compared} values that both have, and {unmatched} that one lacks"
        ),
    };
    let json = json!({
        "values": compared,
        "digests": digests,
        "different": different,
        "first": parting,
        "only_in": only_in,
        "arithmetic": numbers,
    });
    Ok(Report {
        findings,
        verdict,
        json,
        status: Status::of_comparison(different + unmatched == 0),
    })
}
