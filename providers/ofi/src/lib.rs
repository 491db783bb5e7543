//! ferrofab's traits over the system's libfabric, for the networks that only libfabric reaches.
//!
//! libfabric is loaded at run time, and does the matching, the flow control and the connections. So this provider
//! has no engine under it, and claims only what libfabric's provider has. `docs/ofi.md` is its manual.

#[macro_use]
mod object;

mod connection;
mod description;
mod domain;
mod endpoint;
mod fabric;
mod library;
mod listener;
mod news;
mod offers;
mod operations;
mod port;
mod queues;
mod receive;
mod region;
mod transmit;
mod vector;
mod window;

use std::path::Path;

use ferrofab_core::settings::{PROVIDER, Setting};
use ferrofab_core::{Error, ErrorKind, Hints, Info, Provider, Result};

static LIBRARY: Setting =
    Setting::new("ofi_library", "libfabric.so.1", "The libfabric to load, as a name or a path.");

/// The provider `ofi`. In hints, `ofi:NAME` also names libfabric's provider, as in `ofi:verbs;ofi_rxm`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ofi;

/// What follows `ofi:` in a name, or nothing for plain `ofi`.
fn under(name: &str) -> Option<String> {
    let name = name.trim().to_ascii_lowercase();
    let (own, under) = name.split_once(':').unwrap_or((&name, ""));
    (own.trim() == "ofi").then(|| under.trim().to_owned())
}

/// libfabric's providers for those devices under `classes` that no native provider drives at full speed.
fn for_hardware(classes: &Path) -> Vec<String> {
    let devices = |class| std::fs::read_dir(classes.join(class)).into_iter().flatten().flatten();
    let driven_by = |name: &str| {
        let driver = |device: std::fs::DirEntry| device.path().join("device/driver").read_link().ok();
        devices("infiniband").filter_map(driver).any(|driver| driver.ends_with(name))
    };
    let (efa, slingshot, omni_path) = (driven_by("efa"), devices("cxi").next().is_some(), driven_by("hfi1"));
    let found = [("efa", efa), ("cxi", slingshot), ("opx", omni_path), ("psm2", omni_path)];
    found.into_iter().filter(|(_, present)| *present).map(|(name, _)| name.into()).collect()
}

impl Provider for Ofi {
    fn name(&self) -> &str {
        "ofi"
    }

    fn answers_to(&self, name: &str) -> bool {
        under(name).is_some()
    }

    fn settings(&self) -> Vec<&'static Setting> {
        vec![&LIBRARY]
    }

    fn discover(&self, hints: &Hints) -> Result<Vec<Info>> {
        let refuse = |why: &str| Err(Error::new(ErrorKind::Unsupported, why));
        let asked = under(&hints.provider.clone().unwrap_or_else(|| hints.settings.text(&PROVIDER)));
        // Loading libfabric runs the start-up code of all its providers, so a program must not get that unasked.
        let names = asked.map_or_else(|| for_hardware(Path::new("/sys/class")), |name| vec![name]);
        if names.is_empty() {
            return refuse("it was not asked for, and this host has no EFA, Slingshot or Omni-Path device");
        }
        if ferrofab_engine::has_job_key(&hints.settings) {
            return refuse("a job key is set, and libfabric would admit peers without it");
        }
        offers::discover(library::Library::load(&hints.settings.text(&LIBRARY))?, &names, hints)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{create_dir_all, remove_dir_all};
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_typed_name_is_split() {
        assert_eq!(under(" OFI: Verbs;ofi_rxm\r\n").unwrap(), "verbs;ofi_rxm");
        assert_eq!([under("ofi"), under("ofi_rxm"), under("tcp:ofi")], [Some(String::new()), None, None]);
    }

    #[test]
    fn only_hardware_that_the_native_providers_lack_counts() {
        let classes = std::env::temp_dir().join(format!("ferrofab-classes-{}", std::process::id()));
        let add = |device: &str, driver: &str| {
            let device = classes.join(device).join("device");
            create_dir_all(&device).unwrap();
            symlink(format!("../../bus/pci/drivers/{driver}"), device.join("driver")).unwrap();
            for_hardware(&classes)
        };
        assert!(add("infiniband/mlx5_0", "mlx5_core").is_empty());
        assert_eq!(add("infiniband/rdmap0s6", "efa"), ["efa"]);
        assert_eq!(add("cxi/cxi0", "cxi_ss1"), ["efa", "cxi"]);
        remove_dir_all(&classes).unwrap();
    }
}
