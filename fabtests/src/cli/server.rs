//! The side that runs what its client asks for, if its own command line says the same.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use super::args::flags;
use super::meeting::Partner;
use super::plan::{Plan, Request};
use super::report::Report;
use super::{Status, Stop};
use crate::harness::channel::{Kind, readable};
use crate::harness::failure::Weight;
use crate::harness::supervisor::{Ending, Job, Observer, Role, decline, supervise};
use crate::{Failure, Options, Outcome, Target};

pub fn serve_client(plan: &Plan<'_>, report: &mut Report<'_>) -> Result<(), Stop> {
    let mut server = Server { plan, partner: Partner::client(plan)?, targets: HashMap::new() };
    loop {
        let request = match server.next() {
            Ok(Some(request)) => request,
            Ok(None) => return Ok(()),
            Err(error) => return Err(Stop::failed(server.partner.lose(&error))),
        };
        report.begin(&request.test, &request.provider, &request.endpoint);
        let mut ending = server.answer(&request, &mut |each| report.measured(&each));
        if let Err(error) = &ending.other {
            ending.other = Err(io::Error::other(server.partner.lose(error)));
            return Ok(report.end(ending.verdict(Role::Server))?);
        }
        report.end(ending.verdict(Role::Server))?;
    }
}

/// The parent reports for both sides.
pub fn serve_parent(plan: &Plan<'_>) -> Result<Status, Stop> {
    let mut server = Server { plan, partner: Partner::parent(plan)?, targets: HashMap::new() };
    loop {
        // The parent may be held up for long by whatever reads its output.
        while !readable(&[server.partner.channel.as_fd()], Duration::from_secs(3600)) {}
        match server.next() {
            Ok(Some(request)) if server.answer(&request, &mut |_| true).other.is_ok() => {}
            Ok(None) => return Ok(Status::Passed),
            _ => return Ok(Status::Failed),
        }
    }
}

struct Server<'a> {
    plan: &'a Plan<'a>,
    partner: Partner,
    /// Each provider that has been asked for, or why it is unusable.
    targets: HashMap<String, Outcome<Target>>,
}

impl Server<'_> {
    fn next(&self) -> io::Result<Option<Request>> {
        match self.partner.channel.receive()? {
            (Kind::Begin, body) => Ok(Some(serde_json::from_slice(&body)?)),
            (Kind::Goodbye, _) => Ok(None),
            (kind, _) => Err(io::Error::other(format!("it sent {kind:?} between cases"))),
        }
    }

    fn answer(&mut self, request: &Request, measured: Observer<'_>) -> Ending {
        match self.job(request) {
            Ok(job) => supervise(&job, Role::Server, &self.partner.channel, measured),
            Err(why) => decline(&self.partner.channel, why),
        }
    }

    /// A client cannot make the server run or allocate anything that the server was not started for.
    fn job(&mut self, request: &Request) -> Outcome<Job> {
        let plan = self.plan;
        let differs = |own: &str, asked: &str| {
            let message =
                format!("it was started with `{own}` and the client with `{asked}`; give both the same");
            Failure::plain(Weight::Cause, message)
        };
        let mut named = plan.runs.iter().filter(|(case, _)| case.name() == request.test).peekable();
        let Some((_, usual_type)) = named.peek().filter(|_| request.options.measure == plan.options.measure)
        else {
            let own = [&plan.args.test].into_iter().chain(&plan.args.operands).cloned().collect::<Vec<_>>();
            let run = if plan.options.measure && !request.options.measure { "run " } else { "" };
            return Err(differs(&own.join(" "), &format!("{run}{}", request.test)));
        };
        let other_type = differs(&format!("-e {usual_type}"), &format!("-e {}", request.endpoint));
        let (case, endpoint_type) =
            named.find(|(_, it)| it.to_string() == request.endpoint).ok_or(other_type)?.clone();
        // The client chooses the traffic, since an older one can post only one kind.
        let options = Options { traffic: request.options.traffic, ..plan.options.clone() };
        if options != (Options { timeout: options.timeout, ..request.options.clone() }) {
            let typed = |options| [vec![case.name().to_owned()], flags(options)].concat().join(" ");
            return Err(differs(&typed(&options), &typed(&request.options)));
        }

        let unsupported = |why: String| Failure::plain(Weight::Unclaimed, why);
        let Some(provider) = plan.providers.iter().find(|each| plan.label(&***each) == request.provider)
        else {
            let names: Vec<_> = plan.providers.iter().map(|each| plan.label(&**each)).collect();
            return Err(unsupported(format!("it runs only on {}", names.join(", "))));
        };
        let target = self.targets.entry(request.provider.clone()).or_insert_with(|| {
            let target = plan.target(provider, self.partner.addresses.map(|(own, _)| own));
            match target.hints.ask(&**provider) {
                Ok(_) => Ok(target),
                Err(error) if error.kind() == ferrofab_core::ErrorKind::InvalidArgument => {
                    Err(Failure::plain(Weight::Cause, error))
                }
                Err(error) => Err(unsupported(error.message().into())),
            }
        });
        Ok(Job { case, target: target.clone()?, endpoint_type, options })
    }
}
