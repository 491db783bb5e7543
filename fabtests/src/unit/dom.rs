//! Domains, and the lifetimes of what they make.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{
    Access, Capabilities as Can, CompletionLevel, Counted, Domain, DomainConfig, EndpointConfig, EndpointId,
    EndpointType, ErrorKind, Event, Memory, Pool, RecvOptions, SendOptions, WindowConfig,
};

use super::threads::{Task, expect_idle};
use crate::{Failure, Link, Outcome, Side};

fn rdm(domain: &Arc<dyn Domain>) -> Outcome<EndpointConfig> {
    Ok(EndpointConfig::rdm(&domain.address_vector()?, &domain.completion_queue()?))
}

pub fn several(side: &Side) -> Outcome {
    // Two verbs domains are as many as fit the usual limit on locked memory.
    let mut links = vec![side.link()?];
    links.extend(side.links_in(&side.open_domain(&DomainConfig::new())?, 1, |_, config| config)?);
    links.push(side.link()?);
    let ids = BTreeSet::from_iter(links.iter().map(|link| link.endpoint.id()));
    ensure!(ids.len() == links.len() && !ids.contains(&EndpointId::NONE), "the endpoints' ids are {ids:?}");

    let exchange = |id, link: &Link<'_>| {
        link.recv(Vec::with_capacity(100), &link.any().context(1))?;
        link.send(side.outgoing(id).bytes(100), &link.to().context(2))?;
        let [received, sent] = link.queue.successes_by_context()?;
        ensure_eq!([received.endpoint, sent.endpoint], [link.endpoint.id(); 2]);
        side.incoming(id).check(received.bytes(), 100)
    };
    (0..).zip(&links).try_for_each(|(id, link)| exchange(id, link))?;
    side.barrier()?;
    links[1].endpoint.close()?;
    exchange(3, &links[0])?;
    exchange(4, &links[2])
}

pub fn foreign_handles(side: &Side) -> Outcome {
    let own = rdm(&side.domain)?;
    for other in [side.fabric.domain()?, side.info.open()?.domain()?] {
        let (queue, peers) = (other.completion_queue()?, other.address_vector()?);
        let mut mixed = vec![
            EndpointConfig::rdm(&peers, &own.transmit_queue),
            own.clone().receive_queue(&queue),
            EndpointConfig::rdm(&side.domain.address_vector()?, &queue).receive_queue(&own.receive_queue),
        ];
        if side.claims(Can::COUNTERS) {
            mixed.push(own.clone().counter(Counted::SEND, &other.counter()?));
        }
        if side.claims(Can::SHARED_TRANSMIT) {
            mixed.push(own.clone().shared_transmit(&other.shared_transmit_context(8)?));
        }
        if side.claims(Can::SHARED_RECEIVE) {
            mixed.push(own.clone().shared_receive(&other.shared_receive_context(&queue)?));
            ensure_err!(side.domain.shared_receive_context(&queue), ErrorKind::InvalidArgument);
        }
        for (index, config) in mixed.iter().enumerate() {
            let call = format!("an endpoint with foreign handle {index}");
            Failure::expected(side.domain.endpoint(config), ErrorKind::InvalidArgument, &call)?;
        }
        if side.claims(Can::RMA_EVENT) {
            let config = WindowConfig::new(Access::WRITE).counter(&other.counter()?);
            let refused =
                ensure_err!(side.domain.window(vec![7].into(), &config), ErrorKind::InvalidArgument);
            ensure_eq!(refused.memory.as_slice(), Some(&[7][..]));
        }
    }
    let mut incomplete = own.clone();
    incomplete.address_vector = None;
    ensure_err!(side.domain.endpoint(&incomplete), ErrorKind::InvalidArgument);
    side.domain.endpoint(&own)?;
    Ok(())
}

/// One of every handle in a fabric of its own, with buffers of the pool posted, parked, completed and exposed.
fn busy_handles(side: &Side) -> Outcome<(Pool, Vec<Box<dyn Any>>)> {
    let fabric = side.info.open()?;
    let domain = fabric.domain()?;
    let pool = domain.pool(64, 5)?;
    let buffer = || {
        let mut buffer = pool.take().ok_or(Failure::new("the pool ran out"))?;
        buffer.resize(64);
        Outcome::Ok(Memory::from(buffer))
    };
    let (peers, queue, receives) =
        (domain.address_vector()?, domain.completion_queue()?, domain.completion_queue()?);
    let mut config = EndpointConfig::rdm(&peers, &queue).receive_queue(&receives);
    let mut handles: Vec<Box<dyn Any>> = Vec::new();
    if side.claims(Can::COUNTERS) {
        let counter = domain.counter()?;
        let remote = Counted::REMOTE_READ | Counted::REMOTE_WRITE;
        config = config.counter(if side.claims(Can::RMA_EVENT) { Counted::all() } else { !remote }, &counter);
        handles.push(Box::new(counter));
    }
    if side.claims(Can::SHARED_TRANSMIT | Can::SHARED_RECEIVE) {
        let contexts = (domain.shared_transmit_context(8)?, domain.shared_receive_context(&receives)?);
        config = config.shared_transmit(&contexts.0).shared_receive(&contexts.1);
        handles.extend([Box::new(contexts.0) as Box<dyn Any>, Box::new(contexts.1)]);
    }
    if side.claims(Can::RMA) {
        handles.push(Box::new(domain.window(buffer()?, &WindowConfig::new(Access::WRITE))?));
    }

    let (sender, receiver) = (domain.endpoint(&config)?, domain.endpoint(&config)?);
    let to = SendOptions::to(peers.insert(&receiver.address()?)?);
    receiver.recv(buffer()?, &RecvOptions::new().tag(1))?;
    receiver.recv(buffer()?, &RecvOptions::new().tag(2))?;
    let unmatched =
        if side.claims(Can::MATCH_COMPLETE) { CompletionLevel::Matched } else { CompletionLevel::Reusable };
    for (tag, level) in [(3, unmatched), (1, side.surest_level())] {
        let send = |memory| sender.send(memory, &to.tag(tag).level(level)).inspect_err(|_| domain.progress());
        side.post(buffer()?, send)??;
    }
    side.watch(&queue).success()?;
    if side.claims(Can::WAIT_DESCRIPTOR) {
        queue.arm()?;
    }

    if side.info.endpoint_types.contains(&EndpointType::Msg) {
        let events = fabric.event_queue()?;
        let listener = fabric.listen(None, &events)?;
        let caller = domain.endpoint(&EndpointConfig::msg(&events, &queue))?;
        caller.connect(&listener.address(), &[])?;
        let request = side.event(&events)?;
        ensure!(matches!(request, Event::ConnectionRequest(_)), "in place of a request: {request:?}");
        handles.extend([
            Box::new(request) as Box<dyn Any>,
            Box::new(caller),
            Box::new(listener),
            Box::new(events),
        ]);
    }
    handles.extend([Box::new(fabric) as Box<dyn Any>, Box::new(domain), Box::new(peers), Box::new(queue)]);
    handles.extend([Box::new(receives) as Box<dyn Any>, Box::new(sender), Box::new(receiver)]);
    Ok((pool, handles))
}

pub fn drop_order(side: &Side) -> Outcome {
    for round in 0..side.options.iterations.unwrap_or(4) {
        let (pool, mut handles) = busy_handles(side)?;
        while !handles.is_empty() {
            let left = handles.len() as u64;
            drop(handles.swap_remove((side.outgoing(round).and(left).number() % left) as usize));
        }
        ensure_eq!(pool.available(), 5, "in round {round}, the number of buffers that came home");
    }
    Ok(())
}

pub fn outliving(side: &Side) -> Outcome {
    let (endpoint, queue, peer) = {
        let domain = side.info.open()?.domain()?;
        let (peers, queue) = (domain.address_vector()?, domain.completion_queue()?);
        let endpoint = domain.endpoint(&EndpointConfig::rdm(&peers, &queue))?;
        let peer = peers.insert(&endpoint.address()?)?;
        (endpoint, side.watch(&queue), peer)
    };
    endpoint.recv(Vec::with_capacity(100).into(), &RecvOptions::new().context(1))?;
    let to_itself = SendOptions::to(peer).context(2);
    side.post(side.pattern(1).bytes(100), |memory| endpoint.send(memory, &to_itself))??;
    let [received, _] = queue.successes_by_context()?;
    side.pattern(1).check(received.bytes(), 100)?;

    endpoint.recv(Vec::with_capacity(100).into(), &RecvOptions::new().context(3))?;
    drop(endpoint);
    let cancelled = queue.failure(ErrorKind::Cancelled)?;
    ensure_eq!((cancelled.context, cancelled.memory.capacity()), (3, 100));
    queue.expect_silence()
}

pub fn closing_unread(side: &Side) -> Outcome {
    /// More than a poll or two takes in, and fewer than a link usually holds.
    const UNREAD: usize = 120;
    // No wait of the side's progresses this domain.
    let away = side.fabric.domain()?;
    let config = rdm(&away)?;
    let (receiver, receives) = (away.endpoint(&config)?, config.receive_queue);
    let (sends, peers) = (side.queue()?, side.domain.address_vector()?);
    let sender = side.domain.endpoint(&EndpointConfig::rdm(&peers, &sends.raw))?;
    let to = SendOptions::to(peers.insert(&receiver.address()?)?);
    for tag in [1, 2] {
        receiver.recv(Vec::with_capacity(8).into(), &RecvOptions::new().tag(tag).context(tag))?;
    }
    side.post(vec![1], |memory| sender.send(memory, &to.tag(1)).inspect_err(|_| away.progress()))??;
    side.until("the first message", || Ok(receives.next(Some(Duration::ZERO))?))?.status?;
    sends.success()?;

    let mut owed = (0..UNREAD).take_while(|_| sender.send(vec![3].into(), &to.tag(3)).is_ok()).count();
    ensure!(owed > 0, "the link took no second message");
    while owed > 0 && sends.raw.next(Some(Duration::from_millis(200)))?.is_some() {
        owed -= 1;
    }
    receiver.close()?;
    ensure_eq!(side.watch(&receives).failure(ErrorKind::Cancelled)?.context, 2);
    sender.close()?;
    (0..owed).try_for_each(|_| sends.next().map(drop))?;
    sends.expect_silence()
}

pub fn auto_progress(side: &Side) -> Outcome {
    // Another case's thread may start meanwhile. It idles or ends in time.
    let before = Task::all()?;
    let domain = side.fabric.domain_with(&DomainConfig::new().auto_progress())?;
    let started = Vec::from_iter(Task::all()?.difference(&before).cloned());

    let link = side.links_in(&domain, 1, |_, config| config)?.remove(0);
    let size = 300_001;
    for id in 0..2 {
        if side.is_server() {
            link.recv(Vec::with_capacity(size), &link.any())?;
        } else {
            link.send(side.pattern(id).bytes(size), &link.to().level(CompletionLevel::Matched))?;
            link.queue.success()?;
        }
        // The server calls nothing until its message has been matched.
        side.barrier_without_progress()?;
        if side.is_server() {
            let done = link.queue.raw.next(Some(Duration::ZERO))?;
            side.pattern(id)
                .check(done.ok_or(Failure::new("a matched receive is not complete"))?.bytes(), size)?;
        }
        if id == 0 {
            expect_idle(side, "the progress thread", &started)?;
            side.barrier()?;
        }
    }
    Ok(())
}
