//! Stands in for the verbs provider in a build without it, to say what to do.

use std::path::Path;

use ferrofab_core::settings::Setting;
use ferrofab_core::{Error, ErrorKind, Hints, Info, Provider, Result};

pub(crate) struct NoVerbs;

fn refusal(device_folder: &Path) -> Error {
    let entries = std::fs::read_dir(device_folder).into_iter().flatten().flatten();
    let devices: Vec<String> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    if devices.is_empty() {
        return Error::new(
            ErrorKind::Unsupported,
            "this build lacks the cargo feature `verbs`, and this host has no RDMA device",
        );
    }
    Error::new(
        ErrorKind::Unsupported,
        format!("this host has an RDMA device ({}), but this build lacks verbs", devices.join(", ")),
    )
    .advise("build with it: cargo run --release -p fabtest --features verbs -- shared_ctx --ep-count 8")
}

impl Provider for NoVerbs {
    fn name(&self) -> &str {
        "verbs"
    }

    fn settings(&self) -> Vec<&'static Setting> {
        Vec::new()
    }

    fn discover(&self, _: &Hints) -> Result<Vec<Info>> {
        Err(refusal(Path::new("/sys/class/infiniband")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_is_given_only_where_there_is_a_device() {
        let one_entry = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        assert!(refusal(&one_entry).message().contains("--features verbs"));
        assert!(!refusal(&one_entry.join("missing")).message().contains("--features verbs"));
    }
}
