//! `cargo xtask`: the developer's chores.

#![forbid(unsafe_code)]

mod aarch64;
mod checklist;
mod device;
mod install;
mod launchers;
mod lint;
mod miri;
mod mpi;
mod ofi;
mod package;
mod pair;
mod plugin;
mod release;
mod sim;
mod soak;
mod statistics;
mod tally;
mod test;
mod tool;
mod trial;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use lexopt::prelude::*;
use lexopt::{Error, Parser};
use xtask::vm::Guest;
use xtask::workspace::cargo;

const HELP: &str = "\
Usage: cargo xtask CHORE

  test [PART...]              Install missing packages and run every test.
      PART                    Only this: workspace, suite, release, loom, miri, plugin, jobs,
                              ofi, aarch64 or verbs

  lint                        Run rustfmt, clippy and rustdoc, and check the default build, the
                              dependencies, the chores and the snapshot.

  package                     Package every published crate, then install and run the programs.

  snapshot [OPTION]           Rewrite snapshot/, the record of the API, the flags and the settings.
      --check                 Only compare
      --allow-breaks          Rewrite it even if that breaks what was added since the release

  plugin                      Build target/plugin/libferrofab-fi.so, which libfabric loads.

  soak [PROVIDER...]          Run the largest sizes and counts, on tcp and shm.
      --memory-cap GIB        The address space of each process [10]

  sim [OPTION...]             Simulate random workloads and faults.
      --seeds N               How many seeds to run [200000]
      --seed S                The first seed. Alone, it replays that seed and prints each step.

  bench PROVIDER [OPTION...]  Time ferrofab beside libfabric and UCX. See `cargo xtask bench --help`.
  bench services              Time the stream socket beside TcpStream, and fabcp beside rsync.
  bench programs [OPTION...]  Time a parallel program in Rust and under both MPIs.
  bench threads               Time two threads beside UCX.

  vm [OPTION...] COMMAND...   Run a command in a QEMU guest that has a Soft-RoCE device. Exits with
                              the command's status, 124 on a timeout, or 125 if the guest failed.
      --timeout SECONDS       The guest's life, boot included [600]
      --cpus N                Its processors [1]
      --memory SIZE           Its memory [2G]
      --log FILE              Keep its kernel's console

docs/development.md and docs/releasing.md have the details.";

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;
const GUEST_FAILED: u8 = 125;

enum Chore {
    Help,
    Test(Vec<&'static str>),
    TestOnDevice(String, Vec<PathBuf>),
    Lint,
    Package,
    Plugin,
    Soak(Vec<&'static str>, u64),
    Sim(sim::Seeds),
    /// A chore with dependencies of its own, in a package of its own.
    Elsewhere(&'static str, Vec<OsString>),
    Vm(Guest, Vec<OsString>),
}

fn main() -> ExitCode {
    let chore = match parse(Parser::from_env()) {
        Ok(chore) => chore,
        Err(error) => {
            eprintln!("error: {error}\nTry `cargo xtask help`.");
            return BAD_USAGE.into();
        }
    };
    // The command in a guest may exit with 1 itself, so the guest's own failure needs another status.
    let failure = if matches!(chore, Chore::Vm(..)) { GUEST_FAILED } else { FAILED };
    ExitCode::from(run(chore).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        failure
    }))
}

fn run(chore: Chore) -> Result<u8> {
    match chore {
        Chore::Help => println!("{HELP}"),
        Chore::Test(parts) => test::run(&parts)?,
        Chore::TestOnDevice(half, programs) => device::run(&half, &programs)?,
        Chore::Lint => lint::run()?,
        Chore::Package => package::run()?,
        Chore::Plugin => drop(plugin::build()?),
        Chore::Soak(providers, cap) => soak::run(&providers, cap)?,
        Chore::Sim(seeds) => sim::run(&seeds)?,
        Chore::Elsewhere(package, arguments) => {
            let mut chore = cargo(&format!("run --quiet --package {package} --"));
            return Err(chore.args(arguments).current_dir(std::env::current_dir()?).exec().into());
        }
        Chore::Vm(guest, command) => return guest.run(&command),
    }
    Ok(0)
}

fn parse(mut arguments: Parser) -> Result<Chore, Error> {
    let name = match arguments.next()? {
        Some(Value(name)) => name.string()?.to_lowercase(),
        Some(Short('h') | Long("help")) | None => return Ok(Chore::Help),
        Some(other) => return Err(other.unexpected()),
    };
    let mut chore = match &*name {
        "help" => return Ok(Chore::Help),
        "bench" => return Ok(Chore::Elsewhere("xtask-bench", arguments.raw_args()?.collect())),
        "snapshot" => {
            return Ok(Chore::Elsewhere("xtask-snapshot", arguments.raw_args()?.collect()));
        }
        device::ON_DEVICE => {
            let half = arguments.value()?.string()?;
            return Ok(Chore::TestOnDevice(half, arguments.raw_args()?.map(Into::into).collect()));
        }
        "test" => Chore::Test(Vec::new()),
        "lint" => Chore::Lint,
        "package" => Chore::Package,
        "plugin" => Chore::Plugin,
        "soak" => Chore::Soak(Vec::new(), soak::MEMORY_CAP),
        "sim" => Chore::Sim(sim::Seeds::default()),
        "vm" => Chore::Vm(Guest::default(), Vec::new()),
        _ => return Err(format!("there is no chore {name:?}").into()),
    };
    while let Some(argument) = arguments.next()? {
        match (&mut chore, argument) {
            (_, Short('h') | Long("help")) => return Ok(Chore::Help),
            (Chore::Test(parts), Value(part)) => parts.push(one_of(&test::PARTS, part)?),
            (Chore::Soak(providers, _), Value(name)) => providers.push(one_of(&soak::PROVIDERS, name)?),
            (Chore::Soak(_, cap), Long("memory-cap")) => *cap = arguments.value()?.parse()?,
            (Chore::Sim(seeds), Long("seed")) => seeds.first = Some(arguments.value()?.parse()?),
            (Chore::Sim(seeds), Long("seeds")) => seeds.count = Some(arguments.value()?.parse()?),
            (Chore::Vm(guest, _), Long("timeout")) => {
                guest.timeout = Duration::from_secs(arguments.value()?.parse()?);
            }
            (Chore::Vm(guest, _), Long("cpus")) => guest.cpus = arguments.value()?.parse()?,
            (Chore::Vm(guest, _), Long("memory")) => guest.memory = arguments.value()?.string()?,
            (Chore::Vm(guest, _), Long("log")) => guest.log = Some(arguments.value()?.into()),
            (Chore::Vm(_, command), Value(program)) => {
                command.extend([program].into_iter().chain(arguments.raw_args()?));
            }
            (_, other) => return Err(other.unexpected()),
        }
    }
    match &mut chore {
        Chore::Test(parts) if parts.is_empty() => parts.extend(test::PARTS),
        Chore::Soak(providers, _) if providers.is_empty() => providers.extend(soak::PROVIDERS),
        Chore::Vm(_, command) if command.is_empty() => return Err("vm needs a command to run".into()),
        _ => {}
    }
    Ok(chore)
}

fn one_of(choices: &[&'static str], word: OsString) -> Result<&'static str, Error> {
    let found = choices.iter().find(|choice| word.eq_ignore_ascii_case(choice));
    found.copied().ok_or_else(|| format!("{word:?} is none of {}", choices.join(", ")).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<Chore, String> {
        parse(Parser::from_args(line.split(' '))).map_err(|error| error.to_string())
    }

    #[test]
    fn options_after_the_program_belong_to_it() {
        let Ok(Chore::Vm(guest, command)) = parsed("vm --cpus 4 ls --cpus -h") else { panic!() };
        assert_eq!(guest.cpus, 4);
        assert_eq!(command, ["ls", "--cpus", "-h"]);
    }

    #[test]
    fn test_runs_every_part_unless_some_are_named() {
        assert!(matches!(parsed("test"), Ok(Chore::Test(parts)) if parts == test::PARTS));
        assert!(matches!(parsed("Test VERBS"), Ok(Chore::Test(parts)) if parts == ["verbs"]));
        assert_eq!(
            parsed("test verb").err().unwrap(),
            "\"verb\" is none of workspace, suite, release, loom, miri, plugin, jobs, ofi, aarch64, verbs"
        );
    }
}
