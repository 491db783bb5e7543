//! `cargo xtask`: the developer's chores.

#![forbid(unsafe_code)]

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use lexopt::prelude::*;
use lexopt::{Error, Parser};
use xtask::vm::Guest;

const HELP: &str = "\
Usage: cargo xtask CHORE

  vm [OPTION...] COMMAND...   Run a command in a QEMU guest that has a Soft-RoCE device.
      --timeout SECONDS       The guest's life, boot included [600]
      --cpus N                Its processors [2]
      --memory SIZE           Its memory [2G]
      --kvm                   Use KVM instead of emulation
      --log FILE              Keep its kernel's console
    Exits with the command's status, 124 on a timeout, or 125 if the guest failed.

docs/development.md has the details.";

const BAD_USAGE: u8 = 2;
const GUEST_FAILED: u8 = 125;

fn main() -> ExitCode {
    let mut arguments = Parser::from_env();
    let (outcome, failure) = match arguments.next() {
        Ok(Some(Value(chore))) => match &*chore.to_string_lossy().to_lowercase() {
            "vm" => return finish(vm(arguments), GUEST_FAILED),
            "help" => (Ok(help()), 0),
            other => (Err(Error::from(format!("there is no chore {other:?}")).into()), BAD_USAGE),
        },
        Ok(Some(Short('h') | Long("help")) | None) => (Ok(help()), 0),
        Ok(Some(other)) => (Err(other.unexpected().into()), BAD_USAGE),
        Err(error) => (Err(error.into()), BAD_USAGE),
    };
    finish(outcome, failure)
}

fn help() -> u8 {
    println!("{HELP}");
    0
}

/// Reports an error, and exits with `failure` for it.
fn finish(outcome: Result<u8>, failure: u8) -> ExitCode {
    ExitCode::from(outcome.unwrap_or_else(|error| {
        match error.downcast_ref::<Error>() {
            Some(usage) => eprintln!("error: {usage}\nTry `cargo xtask help`."),
            None => eprintln!("error: {error:#}"),
        }
        failure
    }))
}

fn vm(mut arguments: Parser) -> Result<u8> {
    let mut guest = Guest::default();
    while let Some(argument) = arguments.next()? {
        match argument {
            Long("timeout") => guest.timeout = Duration::from_secs(arguments.value()?.parse()?),
            Long("cpus") => guest.cpus = arguments.value()?.parse()?,
            Long("memory") => guest.memory = arguments.value()?.string()?,
            Long("kvm") => guest.kvm = true,
            Long("log") => guest.log = Some(arguments.value()?.into()),
            Short('h') | Long("help") => return Ok(help()),
            Value(program) => {
                return guest.run(&[program].into_iter().chain(arguments.raw_args()?).collect::<Vec<_>>());
            }
            other => return Err(other.unexpected().into()),
        }
    }
    Err(Error::from("vm needs a command to run").into())
}
