//! `samebits eval`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use clap::Args;
use pollster::block_on;
use samebits_conformance::case::Case;
use samebits_core::{Error, Result};
use samebits_engine::Device;

use super::{Status, terminal};

#[derive(Args)]
pub(super) struct Options {
    /// reference, cpu, wgpu, wgpu:N, cuda, cuda:N or auto [default: $SAMEBITS_BACKEND, or auto]
    #[arg(long, value_name = "B")]
    backend: Option<String>,
    /// Where each result goes, under its case's file name
    #[arg(long, value_name = "DIR")]
    out_dir: PathBuf,
    /// Case files
    #[arg(required = true, value_name = "CASE")]
    cases: Vec<PathBuf>,
}

pub(super) fn run(options: &Options) -> Result<Status> {
    let device = options.backend.as_deref().map_or_else(Device::from_env, Device::open)?;
    let folder = &options.out_dir;
    super::create_folder(folder)?;
    // The case of each result of this run, by the result's real path.
    let (mut taken, mut status) = (HashMap::new(), Status::Done);
    for case in &options.cases {
        match evaluate(case, folder, &device, &mut taken) {
            Ok(result) => terminal::print(result.display())?,
            Err(error) => status = terminal::report(&error.in_file(case)),
        }
    }
    Ok(status)
}

fn evaluate(
    path: &Path,
    folder: &Path,
    device: &Device,
    taken: &mut HashMap<PathBuf, PathBuf>,
) -> Result<PathBuf> {
    let case = Case::load(path)?;
    let destination = folder.join(path.file_name().unwrap_or_default());
    if let Some(owner) = destination.canonicalize().ok().and_then(|real| taken.get(&real)) {
        return Err(Error::Io(format!(
            "its result would replace the result of {}; choose another --out-dir or file name",
            owner.display()
        )));
    }
    case.save_results(&destination, &block_on(case.run(device))?)?;
    taken.insert(destination.canonicalize()?, path.into());
    Ok(destination)
}
