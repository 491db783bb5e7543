//! Windows of messages, with one acknowledgement a window.

use std::{mem, thread};

use ferrofab_core::{Completion, Domain, DomainConfig, Endpoint, Operation};

use super::buffers::{self, Slots};
use super::driver::{self, Exercise, Plan};
use super::poller::Poller;
use super::traffic::{Posts, Tags};
use crate::harness::Traffic;
use crate::{Link, Outcome, Side};

const DATA: u64 = 1;
const ACKNOWLEDGEMENT: u64 = 2;

pub fn run(side: &Side, tagged: bool) -> Outcome {
    let link = side.link()?;
    link.establish()?;
    driver::each_size(side, |size| {
        let plan = Plan::windows(side, size, buffers::own_buffers(side, size));
        let mut stream = Stream::new(side, &*side.domain, &link, &plan, tagged)?;
        plan.run(side, &mut stream)?;
        stream.slots.release();
        Ok(())
    })
}

pub fn run_threads(side: &Side) -> Outcome {
    let mut lanes = Vec::new();
    for _ in 0..side.options.endpoints.unwrap_or(2) {
        let domain = side.open_domain(&DomainConfig::new())?;
        let link = side.links_in(&domain, 1, |_, config| config)?.remove(0);
        link.establish()?;
        lanes.push((domain, link));
    }
    driver::each_size(side, |size| {
        let plan = Plan::windows(side, size, buffers::own_buffers(side, size));
        let streams = lanes.iter().map(|(domain, link)| Stream::new(side, &**domain, link, &plan, false));
        let streams = streams.collect::<Outcome<Vec<_>>>()?;
        side.barrier()?;
        let lane = |mut stream: Stream<'_>| {
            let span = plan.time(side, &mut stream)?;
            stream.slots.release();
            Ok(span)
        };
        let spans = thread::scope(|scope| {
            let threads: Vec<_> = streams.into_iter().map(|stream| scope.spawn(|| lane(stream))).collect();
            let joined = threads.into_iter().map(|thread| thread.join());
            joined
                .map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect::<Outcome<Vec<_>>>()
        })?;
        let whole = spans.into_iter().reduce(|one, other| one.start.min(other.start)..one.end.max(other.end));
        whole.map_or(Ok(()), |whole| driver::report(side, plan.measurement(whole, lanes.len())))
    })
}

/// The client sends and the server receives. Each round posts the memory of the last round's completions.
struct Stream<'a> {
    side: &'a Side,
    endpoint: &'a dyn Endpoint,
    poller: Poller<'a>,
    slots: Slots,
    /// Empty between rounds. It changes places with the poller's list, so that neither is allocated again.
    spent: Vec<Completion>,
    /// The slots of a client that injects. They get no completion to live in.
    injected: Vec<Completion>,
    posts: Posts,
}

impl<'a> Stream<'a> {
    fn new(
        side: &'a Side,
        domain: &dyn Domain,
        link: &'a Link<'_>,
        plan: &Plan,
        tagged: bool,
    ) -> Outcome<Self> {
        let mut poller = Poller::new(side, link, plan.window + 1);
        let mut injected = Vec::new();
        let (slots, tags) = if side.is_client() {
            poller.done.push(buffers::slot(Operation::Recv, buffers::one(domain, 1)?));
            let injects =
                side.options.traffic == Traffic::Mpi && plan.size <= side.info.attributes.max_inject;
            let home = if injects { &mut injected } else { &mut poller.done };
            let slots = Slots::outgoing(side, domain, plan.size, plan.window, home)?;
            (slots, Tags { outgoing: DATA, incoming: ACKNOWLEDGEMENT })
        } else {
            let slots = Slots::incoming(side, domain, plan.size, plan.window, &mut poller.done)?;
            (slots, Tags { outgoing: ACKNOWLEDGEMENT, incoming: DATA })
        };
        let posts = Posts::on(link, tagged.then_some(tags));
        let spent = Vec::with_capacity(plan.window + 1);
        Ok(Self { side, endpoint: &*link.endpoint, poller, slots, spent, injected, posts })
    }

    #[inline(never)]
    fn send_windows(&mut self, count: u64) -> Outcome {
        let Self { endpoint, poller, spent, injected, posts, .. } = self;
        let owed = poller.done.len();
        for _ in 0..count {
            mem::swap(spent, &mut poller.done);
            for last in &mut *spent {
                last.status?;
                if last.operation == Operation::Send {
                    let send = posts.next_send();
                    poller.post(mem::take(&mut last.memory), |memory| endpoint.send(memory, send))?;
                } else {
                    let recv = posts.next_recv(0);
                    poller.post(mem::take(&mut last.memory), |memory| endpoint.recv(memory, recv))?;
                }
            }
            spent.clear();
            for slot in &*injected {
                let bytes = slot.memory.as_slice().unwrap_or_default();
                let send = posts.next_send();
                poller.inject(|| endpoint.inject(bytes, send))?;
            }
            poller.fill(owed)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn receive_windows(&mut self, count: u64) -> Outcome {
        let Self { endpoint, poller, spent, posts, .. } = self;
        let owed = poller.done.len();
        for _ in 0..count {
            mem::swap(spent, &mut poller.done);
            for (nth, last) in (0..).zip(&mut *spent) {
                last.status?;
                let recv = posts.next_recv(nth);
                poller.post(mem::take(&mut last.memory), |memory| endpoint.recv(memory, recv))?;
            }
            spent.clear();
            poller.fill(owed)?;
            let send = posts.next_send();
            poller.inject(|| endpoint.inject(&[0], send))?;
        }
        Ok(())
    }
}

impl Exercise for Stream<'_> {
    fn stamp(&mut self, id: u64) -> Outcome {
        let slots = if self.injected.is_empty() { &mut self.poller.done } else { &mut self.injected };
        self.slots.stamp(self.side, id, slots)
    }

    fn rounds(&mut self, count: u64) -> Outcome {
        if self.side.is_client() { self.send_windows(count) } else { self.receive_windows(count) }
    }

    fn check(&mut self, id: u64) -> Outcome {
        if self.side.is_client() {
            return Ok(self.poller.done.iter().try_for_each(|done| done.status)?);
        }
        self.slots.check(self.side, id, &mut self.poller.done)?;
        self.posts.check(&self.poller.done)
    }
}
