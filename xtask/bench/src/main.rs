//! `cargo xtask bench`: ferrofab beside libfabric, UCX and the bare machine.

#![forbid(unsafe_code)]

mod batches;
mod copies;
mod daemon;
mod host;
mod machine;
mod plot;
mod programs;
mod remote;
mod report;
mod services;
mod sweep;
mod threads;
mod tools;
mod trial;

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use ferrofab_core::settings::Value;

use crate::host::{Host, Server};
use crate::machine::Machine;
use crate::remote::{Remote, Ticket};
use crate::report::Heading;
use crate::sweep::{Row, Sweep};
use crate::tools::{Side, Sources, Tools};
use crate::trial::{Provider, Traffic};

/// A window of owned buffers of this size takes 4 GiB.
const LARGEST: u64 = 64 << 20;

const NOT_FROM_THE_GUEST: &str = "timings from the emulated guest are not published: leave out --out";

/// Times ferrofab beside libfabric, UCX and the bare machine, interleaved, and writes a table and plots.
///
/// In place of a provider, `programs` times a parallel program in Rust and under both MPIs, `threads` the message rate of two
/// threads, and `services` the stream socket and fabcp.
#[derive(Parser)]
#[command(name = "cargo xtask bench", bin_name = "cargo xtask bench")]
struct Options {
    #[arg(ignore_case = true)]
    provider: Provider,
    /// What every contestant posts
    #[arg(long, value_name = "KIND", default_value = "mpi", ignore_case = true)]
    traffic: Traffic,
    /// Message sizes. A range such as 1k..1M is every doubling in it
    #[arg(long, value_delimiter = ',', value_parser = sizes, default_value = "8,64,512,4k,16k,64k,256k,1M,4M,16M")]
    sizes: Vec<Vec<u64>>,
    /// How many times each figure is measured
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each measurement should last
    #[arg(long, default_value = "50ms", value_parser = time)]
    time: Duration,
    /// The cores of the client and of the server
    #[arg(long, value_name = "A,B", default_value = "0,1", value_parser = cores)]
    cores: (usize, usize),
    /// Where to publish the page and its plots [default: target/bench]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Use two hosts. This is the address of this one, on the network to measure
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// Start the other host's side over ssh, instead of printing its command
    #[arg(long, value_name = "HOST[:CHECKOUT]", requires = "address")]
    ssh: Option<String>,
    /// Be the other host. The first one prints the ticket
    #[arg(long, value_name = "TICKET", conflicts_with_all = ["address", "out"])]
    follow: Option<Ticket>,
    #[command(flatten)]
    sources: Sources,
}

fn sizes(text: &str) -> Result<Vec<u64>, String> {
    let (first, last) = text.split_once("..").unwrap_or((text, text));
    let (first, last) = (u64::parse(first)?, u64::parse(last)?);
    if !(1 <= first && first <= last && last <= LARGEST) {
        return Err(format!("sizes rise from 1 B to at most {}", trial::size_name(LARGEST)));
    }
    Ok(std::iter::successors(Some(first), |size| Some(size * 2)).take_while(|size| *size <= last).collect())
}

fn time(text: &str) -> Result<Duration, String> {
    let range = Duration::from_millis(1)..=host::LIMIT / 4;
    let time = Some(Duration::parse(text)?).filter(|time| range.contains(time));
    time.ok_or_else(|| format!("it must be from {:?} to {:?}", range.start(), range.end()))
}

fn cores(text: &str) -> Result<(usize, usize), &'static str> {
    let read = |(a, b): (&str, &str)| Some((a.trim().parse().ok()?, b.trim().parse().ok()?));
    text.split_once(',').and_then(read).ok_or("name two cores, as in 0,1")
}

fn main() -> ExitCode {
    let words: Vec<_> = env::args_os().skip(1).map(|word| word.to_string_lossy().to_lowercase()).collect();
    let outcome = match &words[..] {
        [only] if only == "services" => services::run(),
        [only] if only == "threads" => threads::run(),
        [first, ..] if first == "programs" => programs::run(Parser::parse_from(env::args_os().skip(2))),
        _ => run(Options::parse()),
    };
    let outcome = outcome.inspect_err(|error| eprintln!("error: {error:#}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

impl Options {
    /// Refuses a run that cannot give true figures, before anything is built.
    fn check(&self, in_guest: bool) -> Result<()> {
        ensure!(!(in_guest && self.out.is_some()), NOT_FROM_THE_GUEST);
        if self.address.is_some() || self.follow.is_some() {
            ensure!(!self.provider.shares_memory(), "two hosts share no memory: name tcp or verbs");
        } else {
            ensure!(
                self.provider != Provider::Verbs,
                "verbs needs --address, with the address of its device"
            );
            ensure!(self.cores.0 != self.cores.1, "both sides spin, so on one host they need two cores");
        }
        Ok(())
    }
}

fn run(options: Options) -> Result<()> {
    options.check(xtask::vm::inside())?;
    let Options { provider, traffic, rounds, time, cores, .. } = options;
    let tools = Tools::prepare(provider, &options.sources)?;
    if let Some(ticket) = &options.follow {
        return remote::follow(ticket, &tools, cores.1);
    }

    let address = options.address.unwrap_or(Ipv4Addr::LOCALHOST.into());
    let mut machines = vec![Machine::describe(&tools)?];
    let mut server: Box<dyn Server> = if options.address.is_some() {
        let (remote, machine) = Remote::invite(provider, address, options.ssh.as_deref(), cores.1)?;
        machines.push(machine);
        Box::new(remote)
    } else {
        Box::new(Host::new(&tools, Side { address, core: cores.1 }))
    };
    let emulated = machines.iter().any(|machine| machine.emulated);
    ensure!(!(emulated && options.out.is_some()), NOT_FROM_THE_GUEST);
    let out = report::folder(options.out)?;

    let mut sizes = options.sizes.concat();
    sizes.sort_unstable();
    sizes.dedup();
    let client = Host::new(&tools, Side { address, core: cores.0 });
    let rows = Sweep { provider, traffic, sizes, rounds, time }
        .run(|trial| client.lead(trial, &mut *server), |row| println!("{}", report::line(row)))?;
    println!("{}", report::worst(&rows));

    let heading = Heading {
        provider,
        traffic,
        command: report::command(),
        revision: report::revision(),
        hosts: machines.into_iter().map(|machine| machine.description).collect(),
        rounds,
        emulated,
    };
    write(&out, &heading, &rows)
}

fn write(out: &Path, heading: &Heading, rows: &[Row]) -> Result<()> {
    let provider = heading.provider;
    let save =
        |name: &str, text| fs::write(out.join(name), text).with_context(|| format!("cannot write {name}"));
    save(&report::plot_file(provider, "speed-up"), plot::speed_ups(provider, rows)?)?;
    for rows in rows.chunk_by(|a, b| a.work == b.work) {
        save(&report::plot_file(provider, rows[0].work.name()), plot::figures(provider, rows)?)?;
    }
    let page = format!("{}.md", provider.name());
    save(&page, report::page(heading, rows))?;
    println!("Wrote {} and its plots.", out.join(page).display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(line: &str) -> Result<Options, clap::Error> {
        Options::try_parse_from(["bench"].into_iter().chain(line.split(' ')))
    }

    #[test]
    fn sizes_take_units_and_ranges() {
        assert_eq!(
            options("SHM --sizes 8,1k..4KiB,1MiB").unwrap().sizes.concat(),
            [8, 1024, 2048, 4096, 1 << 20]
        );
        for bad in ["0", "4k..1k", "1G", "big"] {
            assert!(sizes(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn the_guest_may_run_but_not_publish() {
        options("tcp").unwrap().check(true).unwrap();
        let publish = options("tcp --out docs").unwrap();
        publish.check(false).unwrap();
        assert_eq!(publish.check(true).unwrap_err().to_string(), NOT_FROM_THE_GUEST);
    }
}
