//! Settings made in code. A provider is held to those that it declares.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::settings::Value;
use ferrofab_core::{Attributes, DomainConfig, ErrorKind, Info, Memory, Result};

use super::threads::Sleeper;
use crate::{Failure, Outcome, Side};

fn declares(side: &Side, name: &str) -> bool {
    side.provider.settings().iter().any(|setting| setting.name == name)
}

fn offer_with(side: &Side, name: &str, value: &str) -> Result<Info> {
    Ok(side.hints.clone().set(name, value).ask(&*side.provider)?.remove(0))
}

#[track_caller]
fn expect_refusal(side: &Side, name: &str, value: &str) -> Outcome {
    let call = format!("{name} = {value}");
    let error = Failure::expected(offer_with(side, name, value), ErrorKind::InvalidArgument, &call)?;
    ensure!(error.message().contains(name), "{error} does not name {name}");
    Ok(())
}

pub fn declarations(side: &Side) -> Outcome {
    let mut names = BTreeSet::new();
    for setting in side.provider.settings() {
        let (name, default) = (setting.name, setting.default);
        ensure!(names.insert(name), "{name} is declared twice");
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        ensure!(name.chars().all(plain), "{name:?} can be neither set in code nor a variable");
        ensure!(!setting.help.is_empty(), "{name} has no help");
        // A default may not suit the source that was chosen under another value.
        if !default.is_empty()
            && let Err(error) = offer_with(side, name, default)
        {
            ensure!(error.kind() == ErrorKind::Unsupported, "{name} refuses its own default: {error}");
        }
        if u64::parse(default).is_ok() || Duration::parse(default).is_ok() || bool::parse(default).is_ok() {
            for nonsense in ["plenty", "-1", "4 parsecs", "99999999999999999999999"] {
                expect_refusal(side, name, nonsense)?;
            }
        }
        if setting.secret {
            let hints = side.hints.clone().set(name, "open sesame");
            let shown = format!("{hints:?} {:?}", hints.ask(&*side.provider));
            ensure!(!shown.contains("sesame"), "the value of {name} shows in {shown}");
        }
    }
    Ok(())
}

pub fn units(side: &Side) -> Outcome {
    type Limit = fn(&Attributes) -> usize;
    let limits: [(_, Limit); 3] = [
        ("eager_limit", |limits| limits.max_eager),
        ("transmit_depth", |limits| limits.transmit_depth),
        ("receive_depth", |limits| limits.receive_depth),
    ];
    for (name, limit) in limits.into_iter().filter(|(name, _)| declares(side, name)) {
        let spellings =
            [name.to_owned(), name.replace('_', "-"), format!("FERROFAB_{}", name.to_uppercase())];
        let values = [("1000", 1000), ("2k", 2048), (" 1.5 KiB\r\n", 1536), ("0x200", 512), ("3KB", 3072)];
        for (typed, (value, meant)) in spellings.iter().cycle().zip(values) {
            ensure_eq!(
                limit(&offer_with(side, typed, value)?.attributes),
                meant,
                "with {typed} = {value:?}, it"
            );
        }
        expect_refusal(side, name, "10ms")?;
        expect_refusal(side, name, "1000T")?;
    }
    for (name, good, bad) in [
        ("transmit_depth", "1", "0"),
        ("receive_depth", "1", "0"),
        ("connect_timeout", "1500 MS", "4KiB"),
        ("peer_timeout", "2min", "0"),
    ] {
        if declares(side, name) {
            offer_with(side, name, good)?;
            expect_refusal(side, name, bad)?;
        }
    }
    Ok(())
}

pub fn eager_limit(side: &Side) -> Outcome {
    let limit = side.info.attributes.max_eager;
    ensure!(limit == 1024 || !declares(side, "eager_limit"), "the limit is {limit}");
    let link = side.link()?;
    link.establish()?;
    for (size, way) in [(limit, "eager_sends"), (limit + 1, "rendezvous_sends")] {
        let before = side.domain.statistics().get(way);
        link.recv(Vec::with_capacity(size), &link.any().context(1))?;
        link.send(side.outgoing(1).bytes(size), &link.to().context(2))?;
        let [received, _] = link.queue.successes_by_context()?;
        side.incoming(1).check(received.bytes(), size)?;
        ensure_eq!(
            side.domain.statistics().get(way),
            before.map(|count| count + 1),
            "after {size} bytes, {way}"
        );
    }
    Ok(())
}

pub fn depths(side: &Side) -> Outcome {
    const PLENTY: usize = 16;
    let link = side.link()?;
    let post = || {
        let posted = match side.is_client() {
            true => link.endpoint.send(Memory::empty(), &link.to()),
            false => link.endpoint.recv(Memory::empty(), &link.any()),
        };
        match posted {
            Err(refused) if refused.fault.would_block() => Ok(false),
            other => other.map(|()| true),
        }
    };
    // No link can be made while the server does not progress, so nothing completes.
    side.barrier_without_progress()?;
    let mut taken = 0;
    while taken < PLENTY && post()? {
        taken += 1;
    }
    side.barrier_without_progress()?;
    if side.is_server() && declares(side, "receive_depth") {
        ensure_eq!(taken, 5, "the number of receives that were taken");
    } else if side.is_client() && declares(side, "transmit_depth") {
        // A provider may keep some of the depth for other peers.
        ensure!((1..=4).contains(&taken), "a transmit depth of 4 took {taken} sends");
    }

    // What has completed has given its place back.
    for _ in taken..PLENTY {
        side.until("room to post", || Ok(post()?.then_some(())))?;
    }
    link.queue.successes(PLENTY).map(drop)
}

pub fn spin_time(side: &Side) -> Outcome {
    if side.is_client() {
        return Ok(());
    }
    let queue = side.queue()?.raw;
    ensure!(queue.next(Some(Duration::from_millis(1)))?.is_none(), "a completion that nothing caused");
    let waited = Arc::clone(&queue);
    let sleeper = Sleeper::start(side, move || waited.next(None))?;
    queue.signal();
    ensure!(sleeper.woken_by(side, "a signal")??.is_none(), "a signal made a completion");
    Ok(())
}

pub fn job_key(side: &Side) -> Outcome {
    for (client, server) in [("one", "one"), ("one", "another")] {
        let key = if side.is_client() { client } else { server };
        let hints = side.hints.clone().set("job_key_file", "").set("job_key", key);
        let domain =
            hints.ask(&*side.provider)?[0].open()?.domain_with(&DomainConfig::new().auto_progress())?;
        let link = side.links_in(&domain, 1, |_, config| config)?.remove(0);
        if client == server || !declares(side, "job_key") {
            link.establish()?;
        } else if side.is_client() {
            link.send(Memory::empty(), &link.to())?;
            link.queue.failure(ErrorKind::Unauthorised)?;
        }
    }
    Ok(())
}
