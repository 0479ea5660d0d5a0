//! `samebits devices`.

use clap::Args;
use samebits_conformance::report::Forms;
use samebits_core::{Error, Result};
use samebits_engine::Device;
use samebits_engine::device::Internals;
use serde::Serialize;

use super::{Status, terminal};

#[derive(Args)]
pub(super) struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: u32,
    backends: Vec<Backend>,
    default: Option<String>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Backend {
    Opened {
        name: String,
        available: bool,
        description: String,
        software_adapter: bool,
        native_profile: Option<String>,
        max_tensor_bytes: Option<u64>,
        kernels: Forms,
    },
    Unavailable {
        name: String,
        available: bool,
        reason: String,
    },
}

pub(super) fn run(options: &Options) -> Result<Status> {
    let (mut rows, mut backends) = (Vec::new(), Vec::new());
    let mut names = super::candidates();
    if !names.iter().any(|name| name == "cuda") {
        names.push("cuda".into());
    }
    for name in names {
        match Device::open(&name)
            .and_then(|device| Ok((device.info().clone(), device.kernel_forms()?)))
        {
            Ok((info, forms)) => {
                rows.push([name.clone(), info.description.clone()]);
                rows.extend(info.native_profile.map(|profile| {
                    [String::new(), format!("  to use its tensor cores: accumulate = {profile}")]
                }));
                rows.extend(
                    forms
                        .iter()
                        .map(|(kernel, form)| [String::new(), format!("  {kernel}: {form}")]),
                );
                backends.push(Backend::Opened {
                    name,
                    available: true,
                    description: info.description,
                    software_adapter: info.software_adapter,
                    native_profile: info.native_profile.map(|profile| profile.to_string()),
                    max_tensor_bytes: info.max_tensor_bytes,
                    kernels: Forms::from_iter(forms),
                });
            }
            Err(error @ Error::Option(_)) => return Err(error),
            Err(error) => {
                let reason =
                    if let Error::Unavailable(reason) = error { reason } else { error.to_string() };
                rows.push([name.clone(), format!("unavailable: {reason}")]);
                backends.push(Backend::Unavailable { name, available: false, reason });
            }
        }
    }
    let default = Device::from_env().map(|device| device.info().name.clone());
    if options.json {
        terminal::print_json(&Report { version: 1, backends, default: default.ok() })?;
    } else {
        terminal::print_table(["backend", "device"], &[], &rows)?;
        terminal::print(format!(
            "\ndefault: {}",
            default.unwrap_or_else(|error| format!("none ({error})"))
        ))?;
    }
    Ok(Status::Done)
}
