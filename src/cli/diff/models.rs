//! `samebits diff` on model folders.

use std::path::Path;

use samebits_checkpoint::{Distance, Outcome, Source, compare, compare_further};
use samebits_core::Result;
use samebits_engine::Device;

use super::{verdict, with_errors};
use crate::cli::checkpoint::with_progress;
use crate::cli::{Status, terminal};

pub(super) fn run(paths: [&Path; 2]) -> Result<Status> {
    let (a, b, device) =
        (Source::open(paths[0], None)?, Source::open(paths[1], None)?, Device::open("cpu")?);
    let outcomes = with_progress(&a, |watcher| compare([&a, &b], &device, watcher))?;
    let (mut whole, mut different) = (None, 0);
    for (name, outcome) in &outcomes {
        let finding = match outcome {
            Outcome::OnlyIn(side) => format!("only in {}", paths[*side].display()),
            Outcome::Compared { types: [a, b], difference, distance } => {
                distance.iter().for_each(|part| whole.get_or_insert(Distance::default()).add(part));
                match difference {
                    None if a == b => continue,
                    None => format!("{a} against {b}, with the same values"),
                    Some(found) if a == b || distance.is_none() => with_errors(found, *distance),
                    Some(found) => {
                        with_errors(format!("{a} against {b}; in f32, {found}"), *distance)
                    }
                }
            }
        };
        different += 1;
        terminal::print(format!("{name}: {finding}"))?;
    }
    let files = compare_further([&a, &b])?;
    for (file, only_in) in &files {
        let finding = only_in
            .map_or("the files differ".into(), |side| format!("only in {}", paths[side].display()));
        terminal::print(format!("{}: {finding}", file.display()))?;
    }
    if different == 0 && !files.is_empty() {
        terminal::print(format!(
            "different: only further weights, beside {} tensors that are the same",
            outcomes.len()
        ))?;
    } else {
        let whole = whole.filter(|_| different > 0);
        terminal::print(with_errors(verdict(different, outcomes.len()), whole))?;
    }
    Ok(Status::of_comparison(different == 0 && files.is_empty()))
}
