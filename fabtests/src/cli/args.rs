//! The command line, as people type it.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use ferrofab_core::settings::Value;
use ferrofab_core::{EndpointType, Hints};

use crate::harness::Traffic;
use crate::{Options, RmaOperation};

const USAGE: &str = "\
fabtest TEST [HOST] [OPTIONS]            one case or benchmark
       fabtest run [FILTER] [HOST] [OPTIONS]    the conformance suite
       fabtest multinode [FILTER] [OPTIONS]     patterns among the ranks of a launched job
       fabtest list [FILTER]                    the cases
       fabtest info [-p PROVIDER]               providers, devices, capabilities and settings";

const AFTER: &str = "\
With no host, fabtest starts both sides itself. For two hosts, give both the same options: one
with --server, and the other with the server's name.

Exit status: 0 passed, 1 failed, 2 bad usage, 61 unsupported.

Examples:
  fabtest shared_ctx --ep-count 8
  fabtest rdm_tagged_bw -p tcp -S 8,4k,1MiB --pin-core 0,1
  fabtest run -p tcp --junit results.xml
  mpiexec -n 64 fabtest multinode";

/// Tests and times ferrofab's providers
#[derive(Debug, Parser)]
#[command(name = "fabtest", version, override_usage = USAGE, after_help = AFTER)]
#[command(arg_required_else_help = true, args_override_self = true)]
pub struct Args {
    /// A case from `fabtest list`, or one of: run, multinode, list, info
    pub test: String,
    /// The server, as HOST or HOST:PORT. For `run`, parts of names come first: `rma,tagged`, or `all`
    #[arg(value_name = "FILTER|HOST")]
    pub operands: Vec<String>,

    /// The provider [default: FERROFAB_PROVIDER, or else each usable one]
    #[arg(short, long, help_heading = "What to test")]
    pub provider: Option<String>,
    /// The endpoint type: msg, rdm or dgram [default: rdm where the test has it; for `run`, all]
    #[arg(short, long, value_name = "TYPE", value_parser = endpoint_type, help_heading = "What to test")]
    pub endpoint: Option<EndpointType>,
    /// The network interface or RDMA device
    #[arg(short, long, alias = "domain", help_heading = "What to test")]
    pub device: Option<String>,
    /// The network, as `fabtest info` names it
    #[arg(short, long, help_heading = "What to test")]
    pub fabric: Option<String>,
    /// Match FILTER against whole names
    #[arg(long, help_heading = "What to test")]
    pub exact: bool,

    /// Wait for one client
    #[arg(long, help_heading = "Two hosts")]
    pub server: bool,
    /// The local address. With no host, it implies --server
    #[arg(short, long, value_name = "ADDRESS", help_heading = "Two hosts")]
    pub source: Option<String>,
    /// The local port. With no host, it implies --server [default for a server: 9228]
    #[arg(short = 'B', long, value_name = "PORT", help_heading = "Two hosts")]
    pub source_port: Option<u16>,
    /// The server's port [default: 9228]
    #[arg(short = 'P', long, help_heading = "Two hosts")]
    pub port: Option<u16>,

    /// Sizes, such as 4096, 4k or 8,64k,1MiB; or `all` [default for a benchmark: 8 to 4MiB]
    #[arg(short = 'S', long, value_name = "SIZES", value_parser = sizes, help_heading = "Transfers")]
    pub size: Option<Sizes>,
    /// Round trips of a ping-pong, transfers of a bandwidth test, or rounds of a pattern
    #[arg(short = 'I', long, value_name = "N", value_parser = within::<1, { 1 << 60 }>, help_heading = "Transfers")]
    pub iterations: Option<u64>,
    /// Iterations before the clock starts [default: a tenth as many]
    #[arg(short, long, value_name = "N", value_parser = within::<0, { 1 << 60 }>, help_heading = "Transfers")]
    pub warmup: Option<u64>,
    /// Transfers in flight in a bandwidth test [default: 64]
    #[arg(short = 'W', long, value_name = "N", value_parser = within::<1, { 1 << 20 }>, help_heading = "Transfers")]
    pub window: Option<u64>,
    /// What a benchmark posts: mpi (directed and masked receives, varying tags, injects with remote data) or
    /// rpc (any source, one tag, sends with completions) [default: mpi]
    #[arg(long, value_name = "KIND", value_parser = traffic, help_heading = "Transfers")]
    pub traffic: Option<Traffic>,
    /// Check every byte of a benchmark, and not only its last round
    #[arg(short, long, help_heading = "Transfers")]
    pub verify: bool,
    /// Endpoints on each side [default: 4 in shared_ctx; 2 in rdm_bw_mt, each with a thread]
    #[arg(short = 'n', long, alias = "threads", value_name = "N", value_parser = within::<1, 4096>)]
    #[arg(help_heading = "Transfers")]
    pub ep_count: Option<u64>,
    /// In shared_ctx, give each endpoint its own transmit context
    #[arg(long, help_heading = "Transfers")]
    pub no_tx_shared_ctx: bool,
    /// In shared_ctx, give each endpoint its own receive context
    #[arg(long, help_heading = "Transfers")]
    pub no_rx_shared_ctx: bool,
    /// The operation of rma_bw: write, read or writedata [default: write]
    #[arg(short, long, value_parser = rma_operation, help_heading = "Transfers")]
    pub operation: Option<RmaOperation>,
    /// From 64 KiB up, receive a window into as many owned buffers, and not into one raw buffer
    #[arg(long, help_heading = "Transfers")]
    pub owned_buffers: bool,
    /// Seeds the payloads and the sweep [default: 1]
    #[arg(long, value_name = "N", value_parser = u64::parse, help_heading = "Transfers")]
    pub seed: Option<u64>,
    /// How long to wait while neither side gets anywhere, such as 10 or 500ms [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = timeout, help_heading = "Transfers")]
    pub timeout: Option<Duration>,
    /// Cores, such as 0,1 or 0-7: the first half for the client, the rest for the server
    #[arg(long, value_name = "CORES", value_parser = cores, help_heading = "Transfers")]
    pub pin_core: Option<Cores>,

    /// Print one JSON object a line
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Write a JUnit report
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub junit: Option<PathBuf>,
    /// Give a ping-pong's latency percentiles, from a second pass
    #[arg(long, help_heading = "Output")]
    pub percentiles: bool,
    /// Print `info` as a table of features
    #[arg(long, conflicts_with = "json", help_heading = "Output")]
    pub markdown: bool,

    /// Be the server of a local run, with the channel on standard input
    #[arg(long, hide = true)]
    pub child: bool,
}

#[derive(Clone, Debug)]
pub struct Sizes(pub Vec<usize>);

#[derive(Clone, Debug)]
pub struct Cores(pub Vec<usize>);

impl Args {
    pub fn filter(&self) -> Option<&str> {
        self.operands.first().map(String::as_str)
    }

    pub fn options(&self, measure: bool) -> Options {
        let usual = Options::default();
        Options {
            timeout: self.timeout.unwrap_or(usual.timeout),
            seed: self.seed.unwrap_or(usual.seed),
            sizes: self.size.clone().map(|sizes| sizes.0).unwrap_or_default(),
            iterations: self.iterations,
            warmup: self.warmup,
            window: self.window.map(|window| window as usize),
            endpoints: self.ep_count.map(|count| count as usize),
            shared_transmit: !self.no_tx_shared_ctx,
            shared_receive: !self.no_rx_shared_ctx,
            rma_operation: self.operation,
            traffic: self.traffic.unwrap_or(usual.traffic),
            verify: self.verify,
            owned_buffers: self.owned_buffers,
            percentiles: self.percentiles,
            measure,
        }
    }

    /// The hints, all but the source.
    pub fn hints(&self) -> Hints {
        let mut hints = Hints::new();
        let from_environment = hints.settings.text(&ferrofab_core::settings::PROVIDER);
        let provider = self.provider.as_ref().unwrap_or(&from_environment).trim().to_ascii_lowercase();
        hints.provider = Some(provider).filter(|name| !name.is_empty());
        hints.device = self.device.clone();
        hints.fabric = self.fabric.clone();
        hints
    }
}

/// The flags that give these options, all but the timeout, which each side chooses for itself.
pub fn flags(options: &Options) -> Vec<String> {
    let sizes: Vec<_> = options.sizes.iter().map(usize::to_string).collect();
    let valued = [
        ("-S", (!sizes.is_empty()).then(|| sizes.join(","))),
        ("-I", options.iterations.map(|it| it.to_string())),
        ("-w", options.warmup.map(|it| it.to_string())),
        ("-W", options.window.map(|it| it.to_string())),
        ("--ep-count", options.endpoints.map(|it| it.to_string())),
        ("-o", options.rma_operation.map(|it| format!("{it:?}").to_lowercase())),
        ("--traffic", (options.traffic == Traffic::Rpc).then(|| "rpc".to_owned())),
        ("--seed", (options.seed != Options::default().seed).then(|| options.seed.to_string())),
    ];
    let switches = [
        ("-v", options.verify),
        ("--no-tx-shared-ctx", !options.shared_transmit),
        ("--no-rx-shared-ctx", !options.shared_receive),
        ("--owned-buffers", options.owned_buffers),
        ("--percentiles", options.percentiles),
    ];
    let valued = valued.into_iter().filter_map(|(flag, value)| Some([flag.to_owned(), value?])).flatten();
    valued.chain(switches.into_iter().filter(|(_, on)| *on).map(|(flag, _)| flag.to_owned())).collect()
}

fn endpoint_type(text: &str) -> Result<EndpointType, String> {
    match text.trim().to_ascii_lowercase().trim_start_matches("fi_ep_") {
        "msg" => Ok(EndpointType::Msg),
        "rdm" => Ok(EndpointType::Rdm),
        "dgram" => Ok(EndpointType::Dgram),
        _ => Err("the endpoint types are msg, rdm and dgram".into()),
    }
}

fn rma_operation(text: &str) -> Result<RmaOperation, String> {
    match text.trim().to_ascii_lowercase().replace(['-', '_'], "").as_str() {
        "write" => Ok(RmaOperation::Write),
        "read" => Ok(RmaOperation::Read),
        "writedata" => Ok(RmaOperation::WriteData),
        _ => Err("the operations are write, read and writedata".into()),
    }
}

fn traffic(text: &str) -> Result<Traffic, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "mpi" => Ok(Traffic::Mpi),
        "rpc" => Ok(Traffic::Rpc),
        _ => Err("the kinds of traffic are mpi and rpc".into()),
    }
}

fn within<const MIN: u64, const MAX: u64>(text: &str) -> Result<u64, String> {
    match u64::parse(text)? {
        number if number < MIN => Err(format!("it must be at least {MIN}")),
        number if number > MAX => Err(format!("it must be at most {MAX}")),
        number => Ok(number),
    }
}

fn sizes(text: &str) -> Result<Sizes, String> {
    if text.trim().eq_ignore_ascii_case("all") {
        let between = (1..24).flat_map(|power| [1 << power, 3 << (power - 1)]);
        return Ok(Sizes([0, 1].into_iter().chain(between).chain([1 << 24]).collect()));
    }
    // Upstream writes a list as `l:1,2,3`.
    let list = text.trim().trim_start_matches("l:").trim_end_matches(',');
    if list.split(',').skip(1).any(|size| size.len() == 3 && size.starts_with('0') && size != "0x0") {
        return Err("a comma separates sizes, so write 4096 and not 4,096".into());
    }
    let size = |text| within::<0, { 1 << 40 }>(text).map(|size| size as usize);
    list.split(',').map(size).collect::<Result<_, _>>().map(Sizes)
}

fn timeout(text: &str) -> Result<Duration, String> {
    let time = Duration::parse(text)?;
    if time.is_zero() { Err("it must be more than zero".into()) } else { Ok(time) }
}

fn cores(text: &str) -> Result<Cores, String> {
    let limit = rustix::thread::CpuSet::MAX_CPU;
    let core = |text: &str| text.trim().parse::<usize>().ok().filter(|core| *core < limit);
    let mut cores = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let range = core(first).zip(core(last)).filter(|(first, last)| first <= last);
        let (first, last) =
            range.ok_or(format!("{part:?} is not a core below {limit}, or a range such as 0-3"))?;
        cores.extend(first..=last);
    }
    Ok(Cores(cores))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(line: &str) -> Options {
        Args::parse_from(["fabtest", "test"].into_iter().chain(line.split_whitespace())).options(true)
    }

    #[test]
    fn the_printed_flags_give_the_same_options() {
        let typed = options(
            "-S 8,4K,1mib -I 1k -w 0 -W 3 -n 5 -o Write-Data --seed 0x10 -v --no-tx-shared-ctx \
             --no-rx-shared-ctx --owned-buffers --percentiles --traffic RPC",
        );
        assert_eq!((&typed.sizes[..], typed.iterations), (&[8, 4096, 1 << 20][..], Some(1024)));
        assert_eq!(options(&flags(&typed).join(" ")), typed);
        assert!(flags(&options("")).is_empty());
    }

    #[test]
    fn lists_are_read_as_typed() {
        assert_eq!(sizes("l:0, 100,4 KiB,").unwrap().0, [0, 100, 4096]);
        assert_eq!(sizes("ALL").unwrap().0[..7], [0, 1, 2, 3, 4, 6, 8]);
        assert!(sizes("4,096").unwrap_err().contains("comma"));
        assert_eq!(cores("0, 2-4").unwrap().0, [0, 2, 3, 4]);
        for bad in ["", "3-1", "x", "99999"] {
            assert!(cores(bad).is_err(), "{bad:?}");
        }
    }
}
