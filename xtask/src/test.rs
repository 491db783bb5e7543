//! `cargo xtask test`: every test, on the host and on an RDMA device.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use xtask::process::Run;
use xtask::vm::Guest;
use xtask::workspace::{self, Built, Workspace, cargo};
use xtask::{apt, command};

use crate::checklist::Checklist;
use crate::plugin::{self, Plugin};
use crate::{ofi, tally};

/// A step that takes this long has hung.
const LIMIT: Duration = Duration::from_secs(20 * 60);

/// Every step builds with these, so that they share their work.
const BUILD: &str = "--workspace --all-features --profile checked";

/// The hidden chore that runs [`on_device`] in the guest.
pub const ON_DEVICE: &str = "test-on-device";

/// What the tests themselves run, besides the verbs libraries.
const PACKAGES: &[&str] = &["iproute2", "libfabric-bin", "libfabric-dev", "mpich", "nftables", "util-linux"];

/// The test programs that take their provider from `FERROFAB_PROVIDER`.
const ON_ANY_PROVIDER: [&str; 4] = ["faults", "aio", "services", "copying"];

/// The parts that can be asked for by name.
pub const PARTS: [&str; 7] = ["workspace", "suite", "loom", "plugin", "jobs", "ofi", "verbs"];

pub fn run(parts: &[&str]) -> Result<()> {
    // A build may replace this program's file, and from then on the kernel calls it deleted.
    let xtask = env::current_exe()?;
    apt::install(&[apt::VERBS, PACKAGES].concat())?;
    let workspace = Workspace::read()?;
    let mut list = Checklist::default();

    if parts.contains(&"workspace") {
        let tests = cargo(&format!("test {BUILD} --tests --no-fail-fast --exclude ferrofab-verbs"));
        list.step("workspace tests", || tests.bounded(LIMIT).run());
        list.step("doctests", || cargo(&format!("test {BUILD} --doc")).bounded(LIMIT).run());
    }
    if parts.contains(&"suite") {
        for provider in workspace.host_providers() {
            list.step(format!("suite on {provider}"), || suite(&build()?.binary("fabtest")?, provider));
        }
    }
    if parts.contains(&"loom") && workspace.host_providers().contains(&"shm") {
        list.step("loom", || loom(&workspace));
    }
    if parts.contains(&"plugin") {
        plugin::test(&mut list, || build()?.binary("fabtest"));
    }
    if parts.contains(&"jobs") {
        list.step("examples under mpiexec", || examples(&build()?));
        list.step("jobs under MPICH 5", || {
            let Some(prefix) = plugin::conda_prefix()? else { return Ok(()) };
            let mut jobs = command!(build()?.test("faults")?, "auto::job_");
            tally::all_ran(&jobs.env("MPIEXEC", prefix.join("bin/mpiexec")).bounded(LIMIT).tee()?)
        });
    }
    if parts.contains(&"ofi") {
        ofi::on_host(&mut list, || build()?.binary("fabtest"));
    }
    if parts.contains(&"verbs") {
        list.step("verbs", || verbs(&xtask));
    }
    list.finish()
}

fn build() -> Result<Built> {
    Built::by(&format!("{BUILD} --bins --tests --examples"))
}

fn suite(fabtest: &Path, provider: &str) -> Result<()> {
    tally::all_ran(&command!(fabtest, "run", "-p", provider).bounded(LIMIT).tee()?)
}

/// Each checks its own results.
fn examples(built: &Built) -> Result<()> {
    for (provider, ranks) in [("tcp", "3"), ("shm", "2"), ("auto", "7")] {
        for example in ["job", "allreduce", "kv"] {
            let mut job = command!("mpiexec.hydra", "-launcher", "fork", "-hosts", "127.0.0.1", "-n", ranks);
            job.arg(built.binary(example)?)
                .envs([("FERROFAB_PROVIDER", provider), ("FERROFAB_TCP_INTERFACE", "lo")]);
            let said = job.bounded(LIMIT).tee()?;
            ensure!(said.contains(&format!(" of {ranks}")), "{example} did not run as a job of {ranks}");
        }
    }
    Ok(())
}

fn loom(workspace: &Workspace) -> Result<()> {
    let mut tests = cargo("test --package ferrofab-shm --lib");
    // Other flags would make cargo rebuild everything in a shared folder, each time.
    tests.env("RUSTFLAGS", "--cfg loom").arg("--target-dir").arg(workspace.target.join("loom"));
    tally::all_ran(&tests.bounded(LIMIT).tee()?)
}

fn verbs(xtask: &Path) -> Result<()> {
    let built = build()?;
    let Plugin { folder, calls } = Plugin::prepare()?;
    let mut programs = vec![built.binary("fabtest")?, folder, calls];
    for name in ON_ANY_PROVIDER {
        programs.push(built.test(name)?);
    }
    programs.extend(built.tests(&workspace::provider("verbs")));
    if has_active_port(Path::new(DEVICES)) {
        return on_device(&programs);
    }
    eprintln!("No RDMA port is active here, so these tests run in a guest.");
    let words = [xtask.into(), ON_DEVICE.into()].into_iter().chain(programs.into_iter().map(OsString::from));
    let status = Guest { timeout: 3 * LIMIT, ..Guest::default() }.run(&words.collect::<Vec<_>>())?;
    ensure!(status == 0, "the run in the guest exited with {status}");
    Ok(())
}

/// Runs the tests that need an RDMA device. `programs` is fabtest, the plug-in and its test, the tests
/// [on any provider](ON_ANY_PROVIDER), and the provider's own.
pub fn on_device(programs: &[PathBuf]) -> Result<()> {
    ensure!(has_active_port(Path::new(DEVICES)), "no RDMA device has an active port");
    let ([fabtest, folder, calls], rest) =
        programs.split_first_chunk().context("too few programs were named")?;
    let (general, tests) =
        rest.split_at_checked(ON_ANY_PROVIDER.len()).context("too few tests were named")?;
    let mut list = Checklist::default();
    list.step("ferrofab-verbs tests", || {
        // They share one device, and some take it away, so no two run at once.
        let alone = |test| {
            let mut test = Command::new(test);
            test.arg("--test-threads=1").current_dir(workspace::provider("verbs")).bounded(LIMIT).tee()
        };
        let outputs: Vec<_> = tests.iter().map(alone).collect();
        tally::all_ran(&outputs.into_iter().collect::<Result<String>>()?)
    });
    list.step("suite on verbs", || suite(fabtest, "verbs"));
    list.step("suite on verbs without rdma_cm", || {
        let mut run = command!(fabtest, "run", "-p", "verbs");
        tally::all_ran(&run.env("FERROFAB_VERBS_CONNECT", "tcp").bounded(LIMIT).tee()?)
    });
    for (name, test) in ON_ANY_PROVIDER.into_iter().zip(general) {
        list.step(format!("{name} on verbs"), || {
            tally::all_ran(&Command::new(test).env("FERROFAB_PROVIDER", "verbs").bounded(LIMIT).tee()?)
        });
    }
    let plugin = Plugin { folder: folder.clone(), calls: calls.clone() };
    list.step("the plug-in on verbs", || plugin.try_calls("verbs", None));
    ofi::on_device(&mut list, fabtest);
    list.step("shared_ctx on verbs", || {
        command!(fabtest, "shared_ctx", "--ep-count", "8", "-p", "verbs").bounded(LIMIT).run()
    });
    list.finish()
}

const DEVICES: &str = "/sys/class/infiniband";

fn has_active_port(devices: &Path) -> bool {
    let within = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|e| e.path());
    let mut ports = within(devices.into()).flat_map(|device| within(device.join("ports")));
    ports.any(|port| fs::read_to_string(port.join("state")).is_ok_and(|state| state.trim() == "4: ACTIVE"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_active_port_counts_as_a_device() {
        let devices = tempfile::tempdir().unwrap();
        let add = |port: &str, state: &str| {
            let port = devices.path().join(port);
            fs::create_dir_all(&port).unwrap();
            fs::write(port.join("state"), state).unwrap();
        };
        assert!(!has_active_port(&devices.path().join("missing")));
        add("mlx5_0/ports/1", "1: DOWN\n");
        assert!(!has_active_port(devices.path()));
        add("mlx5_1/ports/2", "4: ACTIVE\n");
        assert!(has_active_port(devices.path()));
    }
}
