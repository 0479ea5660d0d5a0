//! The `SAMEBITS_EMULATED_*` variables.

use std::fs::{File, OpenOptions};
use std::str::FromStr;

use crate::chip::{CHIPS, Chip};
use crate::tensor_core::Adder;

pub struct Config {
    pub chips: Vec<&'static Chip>,
    pub memory: u64,
    pub driver_version: i32,
    pub pools: bool,
    pub host_memory: bool,
    defects: Vec<String>,
    pub dropped: Option<Dropped>,
    pub grid_ends: Option<u32>,
    pub log: Option<File>,
}

/// The instructions that are left out of each kernel.
pub struct Dropped {
    pub prefix: String,
    /// If set, only this one of those with the prefix, counted from 0.
    pub only: Option<usize>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(format!("SAMEBITS_EMULATED_{name}")).ok()
}

fn setting(name: &str) -> Option<String> {
    variable(name).filter(|value| !value.is_empty())
}

fn invalid(name: &str, value: &str, expected: &str) -> String {
    format!("SAMEBITS_EMULATED_{name} is '{value}'; expected {expected}")
}

fn number<T: FromStr>(name: &str, default: T) -> Result<T, String> {
    let Some(value) = setting(name) else { return Ok(default) };
    value.parse().map_err(|_| invalid(name, &value, "a whole number"))
}

fn chips() -> Result<Vec<&'static Chip>, String> {
    let list = variable("SM").unwrap_or_else(|| "90".into());
    if matches!(list.as_str(), "" | "none") {
        return Ok(Vec::new());
    }
    let find = |name: &str| CHIPS.iter().find(|chip| name.trim().parse() == Ok(chip.sm));
    let chips: Option<_> = list.split(',').map(find).collect();
    chips.ok_or_else(|| invalid("SM", &list, "none, or a list of 75, 80, 86, 89, 90, 100 and 120"))
}

fn defects() -> Result<Vec<String>, String> {
    let list = variable("DEFECT").unwrap_or_default();
    let is_known = |defect: &str| match defect.split_once(':') {
        Some((kind, _)) => ["idle", "crash", "hang"].contains(&kind),
        None => ["tensor-core", "tiny-products", "multicast", "transposes"].contains(&defect),
    };
    let defects = list.split_terminator(',').map(|name| is_known(name).then(|| name.into()));
    defects.collect::<Option<_>>().ok_or_else(|| {
        let known =
            "a list of tensor-core, tiny-products, multicast, transposes, idle:KERNEL, crash:KERNEL and hang:KERNEL";
        invalid("DEFECT", &list, known)
    })
}

fn dropped(value: String) -> Result<Dropped, String> {
    let Some((prefix, only)) = value.split_once('#') else {
        return Ok(Dropped { prefix: value, only: None });
    };
    let only = only.parse().map_err(|_| invalid("DROP", &value, "PREFIX or PREFIX#NUMBER"))?;
    Ok(Dropped { prefix: prefix.into(), only: Some(only) })
}

fn open_log(path: String) -> Result<File, String> {
    let file = OpenOptions::new().create(true).append(true).open(&path);
    file.map_err(|error| invalid("LOG", &path, &format!("a writable file ({error})")))
}

impl Config {
    pub fn from_environment() -> Result<Self, String> {
        Ok(Self {
            chips: chips()?,
            memory: number("MEMORY", 8 << 30)?,
            driver_version: number("DRIVER", 13000)?,
            pools: number("POOLS", 1u8)? != 0,
            host_memory: number("HOST_MEMORY", 0u8)? != 0,
            defects: defects()?,
            dropped: setting("DROP").map(dropped).transpose()?,
            grid_ends: Some(number("GRID_ENDS", 0)?).filter(|&blocks| blocks > 0),
            log: setting("LOG").map(open_log).transpose()?,
        })
    }

    pub fn has_defect(&self, name: &str) -> bool {
        self.defects.iter().any(|defect| defect == name)
    }

    /// What has been done to the chips, for their names: a caller may remember how a device behaves.
    pub fn damage(&self) -> Vec<String> {
        let dropped = self.dropped.iter().map(|Dropped { prefix, only }| match only {
            Some(only) => format!("no {prefix}#{only}"),
            None => format!("no {prefix}"),
        });
        let ends = self.grid_ends.map(|blocks| format!("{blocks} blocks at each end"));
        self.defects.iter().cloned().chain(dropped).chain(ends).collect()
    }

    /// A chip's adder, with the planted defects.
    pub fn adder(&self, adder: Adder) -> Adder {
        Adder {
            aligned_bits: adder.aligned_bits + i32::from(self.has_defect("tensor-core")),
            min_exponent: if self.has_defect("tiny-products") { -110 } else { adder.min_exponent },
            ..adder
        }
    }

    /// The newest PTX ISA version, as (major, minor), that this driver version compiles.
    pub fn newest_ptx(&self) -> (u32, u32) {
        let version = self.driver_version.max(0) as u32;
        match (version / 1000, version % 1000 / 10) {
            // CUDA 12.5 and 12.6 share PTX 8.5, and the minor numbers differ from then on.
            (12, 6) => (8, 5),
            (12, minor @ 7..) => (8, minor - 1),
            (major, minor) => (major.saturating_sub(4), minor),
        }
    }
}
