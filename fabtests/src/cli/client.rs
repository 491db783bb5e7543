//! The side that chooses each case and asks the server to run it too.

use std::io;

use ferrofab_core::{Capabilities, ErrorKind};

use super::meeting::Partner;
use super::plan::{Place, Plan, Request};
use super::report::Report;
use super::{Status, Stop, note};
use crate::harness::channel::Kind;
use crate::harness::supervisor::{Ending, Job, Role, supervise};
use crate::{Target, Verdict};

pub fn lead(plan: &Plan<'_>, report: &mut Report<'_>) -> Result<(), Stop> {
    let mut partner = match plan.place {
        Place::Client { host } => Some(Partner::server(plan, host)?),
        _ => None,
    };
    let ended = usable(plan, partner.as_ref(), report).and_then(|targets| {
        report.expect(targets.len() * plan.runs.len());
        for target in &targets {
            for (case, endpoint_type) in plan.runs.iter().cloned() {
                let job = Job { case, target: target.clone(), endpoint_type, options: plan.options.clone() };
                run(plan, &job, &mut partner, report)?;
            }
        }
        Ok(())
    });
    if let Some(partner) = partner {
        partner.part();
    }
    ended
}

/// The providers that can run here. With none, the run is reported as unsupported on each.
fn usable(plan: &Plan<'_>, partner: Option<&Partner>, report: &mut Report<'_>) -> Result<Vec<Target>, Stop> {
    let addresses = partner.and_then(|partner| partner.addresses);
    let distant = addresses.is_some_and(|(own, other)| own != other && !other.is_loopback());
    let (mut targets, mut refusals) = (Vec::new(), Vec::new());
    for provider in &plan.providers {
        let target = plan.target(provider, addresses.map(|(own, _)| own));
        let reach = if distant { Capabilities::REMOTE_COMM } else { Capabilities::empty() };
        match target.hints.clone().capabilities(reach).ask(&**provider) {
            Ok(_) => targets.push(target),
            Err(error) if error.kind() == ErrorKind::InvalidArgument => {
                return Err(Stop::usage(error.message()));
            }
            Err(error) => refusals.push((plan.label(&**provider), error.message().to_owned())),
        }
    }
    if !targets.is_empty() {
        // A build that lacks a provider for hardware that is there should say so, though others work.
        let unbuilt = refusals.iter().filter(|(_, why)| why.contains("--features"));
        unbuilt.for_each(|(name, why)| note(&format!("{name}: {why}")));
        return Ok(targets);
    }
    if let [(case, endpoint_type)] = &plan.runs[..] {
        for (name, why) in refusals {
            report.begin(case.name(), &name, &endpoint_type.to_string());
            report.end(Verdict::Unsupported(why))?;
        }
        return Ok(targets);
    }
    let reasons: Vec<_> = refusals.iter().map(|(name, why)| format!("{name} is unusable: {why}")).collect();
    Err(Stop(Status::Unsupported, reasons.join("; ")))
}

fn run(plan: &Plan<'_>, job: &Job, slot: &mut Option<Partner>, report: &mut Report<'_>) -> Result<(), Stop> {
    // One child serves every case, and is replaced only if it is lost.
    let partner = match slot.take() {
        Some(partner) => partner,
        None if plan.place == Place::Parent => Partner::child(plan)?,
        None => return Err(Stop::failed("the server is lost, so the other cases were not run")),
    };
    let request = Request {
        test: job.case.name().into(),
        provider: plan.label(&*job.target.provider),
        endpoint: job.endpoint_type.to_string(),
        options: job.options.clone(),
    };
    report.begin(&request.test, &request.provider, &request.endpoint);
    let asked = serde_json::to_vec(&request).map_err(io::Error::from);
    let mut ending = match asked.and_then(|body| partner.channel.send(Kind::Begin, &body)) {
        Ok(()) => supervise(job, Role::Client, &partner.channel, &mut |each| report.measured(&each)),
        Err(error) => Ending { own: Ok(()), other: Err(error) },
    };
    match &ending.other {
        Ok(_) => *slot = Some(partner),
        Err(error) => ending.other = Err(io::Error::other(partner.lose(error))),
    }
    Ok(report.end(ending.verdict(Role::Client))?)
}
