//! What the command line comes to: which cases, on which providers, and where the other side is.

use std::net::IpAddr;
use std::sync::Arc;

use ferrofab_core::{EndpointType, Hints, Provider};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::{Deserialize, Serialize};

use super::Stop;
use super::args::{self, Args};
use crate::harness::canonical;
use crate::{Case, Options, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place<'a> {
    /// The client of a local run, which starts its own server.
    Parent,
    Child,
    Client {
        host: &'a str,
    },
    Server,
}

/// What the client asks the server to run next.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub test: String,
    pub provider: String,
    pub endpoint: String,
    pub options: Options,
}

pub struct Plan<'a> {
    pub args: &'a Args,
    pub place: Place<'a>,
    /// Whether this is `fabtest run`.
    pub suite: bool,
    pub runs: Vec<(Case, EndpointType)>,
    pub providers: Vec<Arc<dyn Provider>>,
    pub hints: Hints,
    pub options: Options,
}

impl<'a> Plan<'a> {
    pub fn new(args: &'a Args, providers: &[Arc<dyn Provider>]) -> Result<Self, Stop> {
        let suite = canonical(&args.test) == "run";
        let operands: Vec<&str> = args.operands.iter().map(|each| each.trim()).collect();
        let (cases, host) = match (suite, &operands[..]) {
            (true, &[host]) if host.contains(['.', ':']) || host.eq_ignore_ascii_case("localhost") => {
                (crate::cases(), Some(host))
            }
            (true, [] | [_] | [_, _]) => {
                (select(operands.first().copied(), args.exact)?, operands.get(1).copied())
            }
            (false, [] | [_]) => (vec![named(&args.test)?], operands.first().copied()),
            (_, [.., extra]) => return Err(Stop::usage(format!("unexpected argument {extra:?}"))),
        };
        let place = match host {
            _ if args.child => Place::Child,
            Some(host) if args.server => {
                return Err(Stop::usage(format!("--server takes no host, such as {host:?}")));
            }
            Some(host) => Place::Client { host },
            None if args.server || args.source.is_some() || args.source_port.is_some() => Place::Server,
            None if args.port.is_some() => {
                return Err(Stop::usage("-P is the server's port, so it needs a host"));
            }
            None => Place::Parent,
        };

        let mut runs = Vec::new();
        for case in &cases {
            let on_request = case.takes_datagrams && args.endpoint == Some(EndpointType::Dgram);
            let types = if on_request { &[EndpointType::Dgram] } else { case.endpoint_types() };
            let types = types.iter().filter(|each| args.endpoint.is_none_or(|it| it == **each));
            runs.extend(types.take(if suite { usize::MAX } else { 1 }).map(|each| (case.clone(), *each)));
        }
        if let (None, Some(wanted)) = (runs.first(), args.endpoint) {
            let names: Vec<_> = cases.iter().map(Case::name).collect();
            return Err(Stop::usage(format!("{} cannot run on {wanted} endpoints", names.join(", "))));
        }
        let timed = |case: &Case| crate::bench::cases().iter().any(|each| each.name() == case.name());
        let (hints, options) = (args.hints(), args.options(!suite && cases.iter().all(timed)));
        Ok(Self { args, place, suite, runs, providers: choose(providers, &hints)?, hints, options })
    }

    /// Pins this process to its half of the cores.
    pub fn pin(&self) -> Result<(), Stop> {
        let Some(args::Cores(cores)) = &self.args.pin_core else { return Ok(()) };
        let (client, server) =
            if cores.len() == 1 { (&cores[..], &cores[..]) } else { cores.split_at(cores.len() / 2) };
        match self.place {
            // Trying the child's cores here makes a bad one a usage error, before anything has started.
            Place::Parent => pin(server).and_then(|()| pin(client)),
            Place::Client { .. } => pin(client),
            Place::Child | Place::Server => pin(server),
        }
    }

    /// `provider`, at the address that this side's channel has if the provider offers that.
    pub fn target(&self, provider: &Arc<dyn Provider>, channel_address: Option<IpAddr>) -> Target {
        let (provider, hints) = (Arc::clone(provider), self.hints.clone());
        let Some(address) = channel_address.map(|address| address.to_string()) else {
            return Target::local(provider, hints);
        };
        match self.args.source {
            Some(_) => Target { provider, hints: hints.source(address) },
            None => Target::near(provider, hints, &address),
        }
    }

    /// The name that reports give `provider`: what was typed may say more, as in `ofi:tcp`.
    pub fn label(&self, provider: &dyn Provider) -> String {
        self.hints.provider.clone().unwrap_or_else(|| provider.name().to_owned())
    }

    /// The command that runs one case again.
    pub fn command(&self, test: &str, provider: &str, endpoint: &str) -> String {
        let Args { device, fabric, source, source_port, port, timeout, .. } = self.args;
        let mut words: Vec<String> = vec!["fabtest".into()];
        words.extend(self.suite.then(|| ["run".into(), "--exact".into()]).into_iter().flatten());
        words.push(test.into());
        match self.place {
            Place::Client { host } => words.push(host.into()),
            Place::Server => words.push("--server".into()),
            Place::Parent | Place::Child => {}
        }
        let cores =
            self.args.pin_core.as_ref().map(|it| it.0.iter().map(usize::to_string).collect::<Vec<_>>());
        for (flag, value) in [
            ("-p", Some(provider.to_owned())),
            ("-e", Some(endpoint.to_owned())),
            ("-d", device.clone()),
            ("-f", fabric.clone()),
            ("-s", source.clone()),
            ("-B", source_port.map(|port| port.to_string())),
            ("-P", port.map(|port| port.to_string())),
            ("--timeout", timeout.map(|time| format!("{time:?}"))),
            ("--pin-core", cores.map(|cores| cores.join(","))),
        ] {
            words.extend(value.into_iter().flat_map(|value| [flag.to_owned(), value]));
        }
        words.extend(args::flags(&self.options));
        words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ")
    }
}

fn quoted(word: &str) -> String {
    let plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_.,:/%".contains(c));
    if plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

fn pin(cores: &[usize]) -> Result<(), Stop> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|core| set.set(*core));
    sched_setaffinity(None, &set)
        .map_err(|error| Stop::usage(format!("--pin-core: this process may not run on {cores:?}: {error}")))
}

fn named(typed: &str) -> Result<Case, Stop> {
    crate::case(typed).ok_or_else(|| {
        let likeness = |case: &Case| strsim::jaro(&canonical(typed), case.name());
        let nearest =
            crate::cases().into_iter().max_by(|one, other| likeness(one).total_cmp(&likeness(other)));
        let guess =
            nearest.filter(|case| likeness(case) > 0.7).map(|case| format!(" (is it {}?)", case.name()));
        Stop::usage(format!(
            "no test is named {typed:?}{}; `fabtest list` shows them",
            guess.unwrap_or_default()
        ))
    })
}

/// The cases that `filter` names.
pub fn select(filter: Option<&str>, exact: bool) -> Result<Vec<Case>, Stop> {
    let mut cases = crate::cases();
    narrow(&mut cases, |case| case.name().to_owned(), filter, exact).map_err(|part| {
        let advice = "`fabtest list` shows them, and `fabtest run all HOST` names a server";
        Stop::usage(format!("no test matches {part:?}; {advice}"))
    })?;
    Ok(cases)
}

/// Keeps the tests whose names contain one of the comma-separated parts of `filter`. A `*` is any text.
/// If a part matches nothing, it keeps them all and returns that part.
pub fn narrow<T>(
    tests: &mut Vec<T>,
    name: impl Fn(&T) -> String,
    filter: Option<&str>,
    exact: bool,
) -> Result<(), String> {
    let fits = |part: &str, test: &T| {
        let name = name(test);
        if exact {
            return name == part;
        }
        part == "all"
            || part.split('*').try_fold(&*name, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
    };
    let Some(filter) = filter else { return Ok(()) };
    let parts: Vec<_> = filter.trim_end_matches(',').split(',').map(canonical).collect();
    if let Some(part) = parts.iter().find(|part| !tests.iter().any(|test| fits(part, test))) {
        return Err(part.clone());
    }
    tests.retain(|test| parts.iter().any(|part| fits(part, test)));
    Ok(())
}

/// The provider that the hints name, or else all of them.
pub fn choose(providers: &[Arc<dyn Provider>], hints: &Hints) -> Result<Vec<Arc<dyn Provider>>, Stop> {
    let Some(typed) = &hints.provider else { return Ok(providers.to_vec()) };
    providers.iter().find(|each| each.answers_to(typed)).map(|found| vec![Arc::clone(found)]).ok_or_else(
        || {
            let names: Vec<_> = providers.iter().map(|each| each.name()).collect();
            Stop::usage(format!("no provider is named {typed:?}; there are: {}", names.join(", ")))
        },
    )
}
