//! The tests that need an RDMA device: on this machine's, or else in guests.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::thread::{Scope, ScopedJoinHandle};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use xtask::process::Run;
use xtask::workspace::{self, Built, Workspace};
use xtask::{command, vm};

use crate::checklist::Checklist;
use crate::plugin::Plugin;
use crate::test::{LIMIT, shared_ctx_on_each_type, suite};
use crate::{mpi, ofi, tally};

/// The hidden chore that runs [`run`] in a guest.
pub const ON_DEVICE: &str = "test-on-device";

/// A guest has one processor, so two share the work. These take about as long as each other.
const HALVES: [&str; 2] = ["provider", "users"];

/// The test programs that take their provider from `FERROFAB_PROVIDER`.
const ON_ANY_PROVIDER: [&str; 4] = ["faults", "aio", "services", "copying"];

/// The tests of fabcp that turn on the provider. The others turn on the file system, which is slow in a guest.
const COPYING_SAMPLE: [&str; 4] =
    ["copying::", "failing::a_killed", "failing::the_server_outlives", "trees::holes"];

/// A case for each way of linking and of moving bytes.
const SAMPLE: &str = "msg,rdm,large_msg,cm_data,both_send_first,close_delivers,restart,job_key_wrong,shared_ctx,flood,\
                      rma_read_write,rma_order,rma_write_data,rdm_atomic";

pub enum Started<'scope> {
    /// Nothing runs yet, because a real device's tests should have the machine to themselves.
    Here(Vec<PathBuf>),
    InGuests([ScopedJoinHandle<'scope, io::Result<Output>>; 2]),
}

pub fn start<'scope>(
    scope: &'scope Scope<'scope, '_>,
    built: &Built,
    plugin: &Plugin,
) -> Result<Started<'scope>> {
    let mut programs = vec![built.binary("fabtest")?, plugin.folder.clone(), plugin.calls.clone(), quirks()?];
    programs.extend(mpi::for_guest()?.unwrap_or_default());
    for name in ON_ANY_PROVIDER {
        programs.push(built.test(name)?);
    }
    programs.extend(built.tests(&workspace::provider("verbs")));
    if has_active_port(Path::new(DEVICES)) {
        return Ok(Started::Here(programs));
    }
    eprintln!(
        "No RDMA port is active here, so these tests run in guests meanwhile. Their output comes last."
    );
    vm::prepare()?;
    let (xtask, life) = (env::current_exe()?, 2 * LIMIT);
    Ok(Started::InGuests(HALVES.map(|half| {
        let mut guest =
            command!(&xtask, "vm", "--timeout", life.as_secs().to_string(), &xtask, ON_DEVICE, half);
        let mut guest = guest.args(&programs).bounded(life + LIMIT);
        scope.spawn(move || guest.output())
    })))
}

/// Builds the library that imitates other adapters.
fn quirks() -> Result<PathBuf> {
    let library = Workspace::read()?.target.join("quirks.so");
    let mut build = command!("cc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-o", &library);
    build.arg(workspace::provider("verbs").join("tests/quirks.c")).args(["-lrdmacm", "-libverbs"]).run()?;
    Ok(library)
}

impl Started<'_> {
    pub fn finish(self, list: &mut Checklist) {
        match self {
            Self::Here(programs) => {
                HALVES
                    .iter()
                    .for_each(|half| _ = list.step(format!("verbs: {half}"), || run(half, &programs)));
            }
            Self::InGuests(guests) => {
                for (half, guest) in HALVES.iter().zip(guests) {
                    list.step(format!("verbs: waiting for the guest with the {half}"), || {
                        let output = guest.join().ok().context("its thread panicked")??;
                        print!("{}", String::from_utf8_lossy(&output.stdout));
                        eprint!("{}", String::from_utf8_lossy(&output.stderr));
                        ensure!(output.status.success(), "it ended with {}", output.status);
                        Ok(())
                    });
                }
            }
        }
    }
}

/// Runs one of the [`HALVES`]. `programs` is fabtest, the plug-in and its test, the quirks, an MPI job, the tests
/// [on any provider](ON_ANY_PROVIDER), and the provider's own.
pub fn run(half: &str, programs: &[PathBuf]) -> Result<()> {
    ensure!(has_active_port(Path::new(DEVICES)), "no RDMA device has an active port");
    let ([fabtest, folder, calls, quirks, mpiexec, endure], rest) =
        programs.split_first_chunk().context("too few programs were named")?;
    let (general, tests) =
        rest.split_at_checked(ON_ANY_PROVIDER.len()).context("too few tests were named")?;
    let mut list = Checklist::default();
    let plugin = Plugin { folder: folder.clone(), calls: calls.clone(), on_device: true };
    let on_verbs = |list: &mut Checklist, index: usize| {
        list.step(format!("{} on verbs", ON_ANY_PROVIDER[index]), || {
            let mut test = Command::new(&general[index]);
            test.args(if ON_ANY_PROVIDER[index] == "copying" { &COPYING_SAMPLE[..] } else { &[] });
            tally::all_ran(&test.env("FERROFAB_PROVIDER", "verbs").bounded(LIMIT).tee()?)
        });
    };
    let imitating = |what: &str, arguments: &[&str]| {
        let mut run = command!(fabtest, "run");
        run.args(arguments).env("LD_PRELOAD", quirks).env("FERROFAB_TEST_QUIRKS", what).bounded(LIMIT)
    };
    if half == HALVES[0] {
        list.step("ferrofab-verbs tests", || {
            // They share one device, and some take it away, so no two run at once.
            let alone = |test| {
                let mut test = Command::new(test);
                test.env("FERROFAB_TEST_QUIRKS_LIBRARY", quirks);
                test.arg("--test-threads=1").current_dir(workspace::provider("verbs")).bounded(LIMIT).tee()
            };
            let outputs: Vec<_> = tests.iter().map(alone).collect();
            tally::all_ran(&outputs.into_iter().collect::<Result<String>>()?)
        });
        list.step("suite on verbs", || suite(fabtest, "verbs"));
        list.step("a part of the suite under iWARP's rules", || {
            tally::all_ran(&imitating("iwarp", &["-p", "verbs", "--exact", SAMPLE]).tee()?)
        });
        on_verbs(&mut list, 0);
        list.step("a part of the suite with resumption", || {
            let mut suite = imitating("", &["-p", "verbs", "--exact", SAMPLE]);
            tally::all_ran(&suite.env("FERROFAB_RESUME_TIMEOUT", "10s").tee()?)
        });
        // It makes devices of its own.
        if vm::inside() && mpiexec.exists() {
            list.step("MPICH while a port goes down", || {
                mpi::outlives_a_port(&plugin, &[mpiexec.clone(), endure.clone()])
            });
        }
        return list.finish();
    }
    list.step("suite on verbs without rdma_cm, and with a small inline size", || {
        tally::all_ran_but(
            &imitating("small_inline", &["-p", "verbs"]).env("FERROFAB_VERBS_CONNECT", "tcp").tee()?,
            &[&tally::NO_LOCAL_WINDOWS[..], &[("verbs", "dgram endpoints")]].concat(),
        )
    });
    list.step("suite on verbs with no shared receive queue, and forced remote access", || {
        tally::all_ran_but(
            &imitating("no_srq forced_access", &["-p", "verbs"]).tee()?,
            &tally::NO_LOCAL_WINDOWS,
        )
    });
    list.step("a part of the suite on auto over verbs", || {
        tally::all_ran(
            &imitating("", &["-p", "auto", "--exact", SAMPLE]).env("FERROFAB_AUTO_SHM", "no").tee()?,
        )
    });
    (1..general.len()).for_each(|index| on_verbs(&mut list, index));
    list.step("the plug-in on verbs, alone and under auto", || {
        ["verbs", "auto"].into_iter().try_for_each(|transport| plugin.try_calls(transport, None))
    });
    ofi::on_device(&mut list, fabtest);
    list.step("shared_ctx on verbs", || shared_ctx_on_each_type(fabtest, "verbs"));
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
