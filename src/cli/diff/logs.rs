//! `samebits diff` on two log folders.

use std::collections::HashMap;
use std::path::Path;

use samebits_core::{Result, ensure};

use crate::cli::{Status, terminal};
use crate::debug::log::{Key, read_folder};

/// Compares the values that both runs have logged, in the order in which the first run took them.
pub(super) fn run(paths: [&Path; 2]) -> Result<Status> {
    let (a, b) = (read_folder(paths[0])?, read_folder(paths[1])?);
    let (mut compared, mut digests, mut different) = (0, 0, 0);
    let mut first: Option<(&u64, _, _, _)> = None;
    for (rank, (ours, theirs)) in
        a.iter().filter_map(|(rank, ours)| Some((rank, (ours, b.get(rank)?))))
    {
        for (step, (values, others)) in ours
            .steps
            .iter()
            .filter_map(|(step, values)| Some((step, (values, theirs.steps.get(step)?))))
        {
            let others: HashMap<_, _> =
                others.iter().map(|(key, value)| (&theirs.keys[*key], value)).collect();
            for (key, value) in values.iter().map(|(key, value)| (&ours.keys[*key], value)) {
                let Some(&other) = others.get(key) else { continue };
                (compared, digests) = (compared + 1, digests + usize::from(key.stat == "digest"));
                different += usize::from(value != other);
                if value != other && first.is_none_or(|(earliest, ..)| step < earliest) {
                    first = Some((step, rank, key, [value, other]));
                }
            }
        }
    }
    let [left, right] = paths.map(Path::display);
    ensure!(
        compared > 0,
        Malformed,
        "{left} and {right} have logged nothing in common: no statistic of one layer at one step"
    );
    if let Some((step, rank, Key { layer, tensor, stat }, [value, other])) = first {
        let rank = if a.len() > 1 { format!(", on rank {rank}") } else { String::new() };
        terminal::print(format!(
            "the runs part at step {step}, layer {layer}, tensor {tensor}{rank}"
        ))?;
        terminal::print(format!("{stat}: {value} against {other}"))?;
        terminal::print(format!("different: {different} of {compared} values"))?;
    } else {
        terminal::print(format!("identical: {compared} values, of which {digests} are digests"))?;
    }
    for (path, logs) in [(left, &a), (right, &b)] {
        let alone = logs.values().flat_map(|log| log.steps.values()).map(Vec::len).sum::<usize>()
            - compared;
        if alone > 0 {
            terminal::print(format!("not compared: {alone} values that only {path} has"))?;
        }
    }
    Ok(Status::of_comparison(first.is_none()))
}
