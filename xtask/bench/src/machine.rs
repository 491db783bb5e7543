//! What a reader must know of a host to judge its figures.

use std::fs::{read_dir, read_to_string};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::tools::Tools;

#[derive(Serialize, Deserialize)]
pub struct Machine {
    pub description: String,
    /// Whether it is the test guest, whose timings say nothing about any hardware.
    pub emulated: bool,
}

impl Machine {
    pub fn describe(tools: &Tools) -> Result<Self> {
        let description = format!("{}; {}", hardware()?, tools.versions()?);
        Ok(Self { description, emulated: xtask::vm::inside() })
    }
}

/// The processors, the RDMA devices and the kernel.
pub fn hardware() -> Result<String> {
    let cpus = read_to_string("/proc/cpuinfo")?;
    let values = |key: &'static str| {
        cpus.lines().filter_map(move |line| Some(line.strip_prefix(key)?.split_once(':')?.1.trim()))
    };
    let model = values("model name").next().unwrap_or(std::env::consts::ARCH);
    let kind =
        if values("flags").any(|flags| flags.contains("hypervisor")) { "virtual CPUs" } else { "CPUs" };
    let mut parts = vec![format!("{model}, {} {kind}", values("processor").count())];
    for device in read_dir("/sys/class/infiniband").into_iter().flatten().flatten() {
        let rate = read_to_string(device.path().join("ports/1/rate")).unwrap_or_default();
        parts.push(format!("{} {}", device.file_name().display(), rate.trim()));
    }
    parts.push(format!("Linux {}", read_to_string("/proc/sys/kernel/osrelease")?.trim()));
    Ok(parts.join("; "))
}
