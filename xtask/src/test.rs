//! `cargo xtask test`: every test, on the host and on an RDMA device.

use std::path::Path;
use std::process::Command;
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xtask::process::Run;
use xtask::workspace::{Built, Workspace, cargo};
use xtask::{apt, command};

use crate::checklist::Checklist;
use crate::plugin::{self, Plugin};
use crate::{aarch64, device, launchers, miri, mpi, ofi, release, tally};

/// A step that takes this long has hung.
pub const LIMIT: Duration = Duration::from_secs(20 * 60);

/// Every step builds with these, so that they share their work. Lint tests the chores, which need no optimising.
const BUILD: &str = "--workspace --exclude xtask* --all-features --profile checked";

/// What the tests themselves run, besides the verbs libraries.
const PACKAGES: &[&str] = &["iproute2", "libfabric-bin", "libfabric-dev", "mpich", "nftables", "util-linux"];

/// The parts that can be asked for by name.
pub const PARTS: [&str; 10] =
    ["workspace", "suite", "release", "loom", "miri", "plugin", "jobs", "ofi", "aarch64", "verbs"];

pub fn install_packages() -> Result<()> {
    apt::install(&[apt::VERBS, PACKAGES].concat())
}

pub fn run(parts: &[&str]) -> Result<()> {
    install_packages()?;
    let (workspace, mut list) = (Workspace::read()?, Checklist::default());
    let needs_plugin = parts.contains(&"plugin") || parts.contains(&"verbs");
    // All is built first, so that no program changes under a guest. Each build uses the core that the other leaves idle.
    let (built, plugin) = thread::scope(|scope| {
        let plugin = needs_plugin.then(|| scope.spawn(Plugin::prepare));
        let built = list.step("building", || Built::by(&format!("{BUILD} --bins --tests --examples")));
        let wait = |plugin: ScopedJoinHandle<'_, _>| plugin.join().ok().context("its thread panicked")?;
        (built, plugin.and_then(|plugin| list.step("building the plug-in", || wait(plugin))))
    });
    let Some(built) = built else { return list.finish() };
    thread::scope(|scope| {
        let verbs = plugin.as_ref().filter(|_| parts.contains(&"verbs"));
        let verbs =
            verbs.and_then(|plugin| list.step("starting verbs", || device::start(scope, &built, plugin)));
        let host = on_host(&mut list, parts, &workspace, &built, plugin.as_ref());
        verbs.into_iter().for_each(|verbs| verbs.finish(&mut list));
        host
    })?;
    list.finish()
}

fn on_host(
    list: &mut Checklist,
    parts: &[&str],
    workspace: &Workspace,
    built: &Built,
    plugin: Option<&Plugin>,
) -> Result<()> {
    let fabtest = built.binary("fabtest")?;
    let needs_release = parts.contains(&"workspace") || parts.contains(&"release");
    let released = needs_release.then(|| list.step("building the release", release::build)).flatten();
    if parts.contains(&"workspace") {
        let mut tests = cargo(&format!("test {BUILD} --tests --no-fail-fast --exclude ferrofab-verbs"));
        tests.envs(released.iter().map(|folder| ("FERROFAB_RELEASE_DIR", folder)));
        list.step("workspace tests", || tests.bounded(LIMIT).run());
        list.step("doctests", || cargo(&format!("test {BUILD} --doc")).bounded(LIMIT).run());
    }
    if parts.contains(&"suite") {
        for provider in workspace.host_providers() {
            list.step(format!("suite on {provider}"), || suite(&fabtest, provider));
            list.step(format!("shared_ctx on {provider}"), || shared_ctx_on_each_type(&fabtest, provider));
        }
        list.step("suite on tcp, with links that are bonds of two connections", || {
            let mut suite = command!(&fabtest, "run", "-p", "tcp");
            suite.envs([("FERROFAB_RESUME_TIMEOUT", "10s"), ("FERROFAB_TCP_CONNECTIONS", "2")]);
            tally::all_ran_but(&suite.bounded(LIMIT).tee()?, &tally::NO_LOCAL_WINDOWS)
        });
    }
    if let Some(released) = released.filter(|_| parts.contains(&"release")) {
        release::test(list, &released, &fabtest);
    }
    if parts.contains(&"loom") {
        list.step("loom on the ring", || loom(workspace, "ring::model"));
        list.step("loom on the biased lock", || loom(workspace, "lock::model"));
    }
    if parts.contains(&"miri") {
        list.step("the engine under Miri", miri::test);
    }
    if let Some(plugin) = plugin.filter(|_| parts.contains(&"plugin")) {
        plugin::test(list, plugin, &fabtest);
        mpi::test(list, plugin);
    }
    if parts.contains(&"jobs") {
        list.step("examples under mpiexec", || examples(built));
        launchers::test(list, built);
        list.step("jobs under MPICH 5", || {
            let Some(prefix) = plugin::conda_prefix(plugin::MPICH)? else { return Ok(()) };
            let mut jobs = command!(built.test("faults")?, "auto::job_");
            tally::all_ran(&jobs.env("MPIEXEC", prefix.join("bin/mpiexec")).bounded(LIMIT).tee()?)
        });
    }
    if parts.contains(&"ofi") {
        ofi::on_host(list, &fabtest);
    }
    if parts.contains(&"aarch64") && list.step("the tools for aarch64", aarch64::prepare) == Some(true) {
        aarch64::test(list);
    }
    Ok(())
}

pub fn suite(fabtest: &Path, provider: &str) -> Result<()> {
    tally::all_ran_but(
        &command!(fabtest, "run", "-p", provider).bounded(LIMIT).tee()?,
        &tally::NO_LOCAL_WINDOWS,
    )
}

/// The first command that the manual gives. It fails on a provider that cannot run it.
pub fn shared_ctx(fabtest: &Path, provider: &str) -> Command {
    command!(fabtest, "shared_ctx", "--ep-count", "8", "-p", provider).bounded(LIMIT)
}

pub fn shared_ctx_on_each_type(fabtest: &Path, provider: &str) -> Result<()> {
    shared_ctx(fabtest, provider).run()?;
    ["msg", "dgram"].into_iter().try_for_each(|kind| shared_ctx(fabtest, provider).args(["-e", kind]).run())
}

/// Each checks its own results.
fn examples(built: &Built) -> Result<()> {
    for (provider, ranks) in [("tcp", "3"), ("shm", "2"), ("auto", "7")] {
        for example in ["job", "jacobi", "kv"] {
            let mut job = command!("mpiexec.hydra", "-launcher", "fork", "-hosts", "127.0.0.1", "-n", ranks);
            job.arg(built.binary(example)?)
                .envs([("FERROFAB_PROVIDER", provider), ("FERROFAB_TCP_INTERFACE", "lo")]);
            let said = job.bounded(LIMIT).tee()?;
            ensure!(said.contains(&format!(" of {ranks}")), "{example} did not run as a job of {ranks}");
        }
    }
    Ok(())
}

fn loom(workspace: &Workspace, models: &str) -> Result<()> {
    // Together, the two packages need one build of what they share.
    let mut tests = cargo(&format!("test --package ferrofab-shm --package ferrofab-os --lib {models}"));
    // Other flags would make cargo rebuild everything in a shared folder, each time.
    tests.env("RUSTFLAGS", "--cfg loom").arg("--target-dir").arg(workspace.target.join("loom"));
    tally::all_ran(&tests.bounded(LIMIT).tee()?)
}
