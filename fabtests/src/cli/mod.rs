//! The `fabtest` command, for any list of providers.

mod args;
mod client;
mod info;
mod junit;
mod meeting;
mod multinode;
mod plan;
mod report;
mod server;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use ferrofab_core::Provider;
use serde_json::json;

use crate::harness::failure::printable;
use args::Args;
use plan::{Place, Plan};
use report::Report;

/// The exit statuses. The last is `ENODATA`, as in libfabric's fabtests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Passed = 0,
    Failed = 1,
    Usage = 2,
    Unsupported = 61,
}

/// Why the command ends early.
struct Stop(Status, String);

impl Stop {
    fn usage(why: impl Into<String>) -> Self {
        Self(Status::Usage, why.into())
    }

    fn failed(why: impl Into<String>) -> Self {
        Self(Status::Failed, why.into())
    }
}

/// A failure to write the results. A reader that has had enough, such as `head`, is no news.
impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        let closed = error.kind() == io::ErrorKind::BrokenPipe;
        Self::failed(if closed { String::new() } else { format!("writing the results: {error}") })
    }
}

fn note(text: &str) {
    // One write keeps the lines of a job's ranks apart. There is nowhere else to say that it failed.
    let _ = io::stderr().write_all(format!("fabtest: {}\n", printable(text)).as_bytes());
}

/// Runs the command line of this process on `providers`, which are listed best first.
///
/// A local run starts this executable again as its other side, so call this from `main` unconditionally.
pub fn main(providers: &[Arc<dyn Provider>]) -> ExitCode {
    let status = dispatch(&Args::parse(), providers).unwrap_or_else(|Stop(status, why)| {
        if !why.is_empty() {
            note(&why);
        }
        status
    });
    ExitCode::from(status as u8)
}

/// The flags, for the project's own check that none of them breaks.
#[doc(hidden)]
pub fn definition() -> clap::Command {
    <Args as clap::CommandFactory>::command()
}

fn dispatch(args: &Args, providers: &[Arc<dyn Provider>]) -> Result<Status, Stop> {
    // A local run's other side has the same environment.
    if !args.child {
        ferrofab::unknown_variables(providers)
            .iter()
            .for_each(|unknown| note(&format!("warning: {unknown}")));
    }
    match (crate::harness::canonical(&args.test).as_str(), &args.operands[..]) {
        ("help", _) => Ok(definition().print_help().map(|()| Status::Passed)?),
        ("list", [] | [_]) => list(args),
        ("info", []) => info::show(args, providers),
        ("multinode", [] | [_]) => multinode::run(args, providers),
        ("list" | "info" | "multinode", [.., extra]) => {
            Err(Stop::usage(format!("unexpected argument {extra:?}")))
        }
        _ => {
            let plan = Plan::new(args, providers)?;
            plan.pin()?;
            if plan.place == Place::Child {
                return server::serve_parent(&plan);
            }
            let mut report = Report::new(&plan)?;
            let ended = match plan.place {
                Place::Server => server::serve_client(&plan, &mut report),
                _ => client::lead(&plan, &mut report),
            };
            report.finish(ended)
        }
    }
}

fn list(args: &Args) -> Result<Status, Stop> {
    let cases = plan::select(args.filter(), args.exact)?;
    let width = cases.iter().map(|case| case.name().len()).max().unwrap_or(0);
    for case in cases {
        let (name, about) = (case.name(), case.summary());
        let types: Vec<_> = case.endpoint_types().iter().map(ToString::to_string).collect();
        if args.json {
            let needs: Vec<_> = case.needs.iter_names().map(|(name, _)| name).collect();
            writeln!(
                io::stdout(),
                "{}",
                json!({"test": name, "endpoints": types, "needs": needs, "about": about})
            )?;
        } else {
            writeln!(io::stdout(), "{name:width$}  {:7}  {about}", types.join(","))?;
        }
    }
    Ok(Status::Passed)
}
