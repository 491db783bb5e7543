//! Many endpoints on one transmit context and one receive context.
//!
//! RDM sides swap all their addresses. MSG sides make their connections through one listener and one event queue.

use std::sync::Arc;

use ferrofab_core::{
    Capabilities as Can, CompletionLevel, EndpointType, ErrorKind, Operation, RecvOptions,
    SharedReceiveContext, SharedTransmitContext,
};

use crate::{Case, Failure, Link, Outcome, Pattern, Queue, Side};

cases! { __shared_ctx;
    /// Endpoints exchange messages through one shared transmit and one shared receive context.
    shared_ctx: lowered(Case::new(as_asked).dgram_on_request());
    /// `shared_ctx` with both contexts shared, each alone and neither, on 1, 8 and 64 endpoints.
    shared_ctx_matrix: lowered(Case::new(matrix)).needs(Can::SHARED_TRANSMIT | Can::SHARED_RECEIVE);
    /// `shared_ctx_matrix` on datagram endpoints, of which there are 1 and 8.
    shared_ctx_dgram: lowered(Case::new(matrix)).dgram().needs(Can::SHARED_TRANSMIT | Can::SHARED_RECEIVE);
}

/// No number of endpoints has own depths that add up to the shared one, and [`SIZES`] straddle the eager limit.
fn lowered(case: Case) -> Case {
    case.needs(Can::MSG).set("transmit_depth", "10").set("eager_limit", "4k")
}

const SIZES: [usize; 2] = [1000, 20_001];
/// These fit the smallest MTU that RDMA ports run at.
const DATAGRAM_SIZES: [usize; 2] = [1, 900];
/// So many datagrams wait for one endpoint on any provider, and none is dropped.
const DATAGRAM_BURST: usize = 8;
const SHARED_DEPTH: usize = 16;
/// Small enough to go at once, since a send that waits for its match leaves the budget.
const SMALL: usize = 24;
/// The context of a receive that no message should reach.
const SPARE: u64 = u64::MAX;

fn is_dgram(side: &Side) -> bool {
    side.endpoint_type == EndpointType::Dgram
}

fn as_asked(side: &Side) -> Outcome {
    let options = &side.options;
    scenario(side, options.endpoints.unwrap_or(4), options.shared_transmit, options.shared_receive)
}

fn matrix(side: &Side) -> Outcome {
    for count in [1, 8, 64].into_iter().filter(|count| *count <= DATAGRAM_BURST || !is_dgram(side)) {
        for (transmit, receive) in [(true, true), (true, false), (false, true), (false, false)] {
            let flag = |shared, flag| if shared { "" } else { flag };
            let flags =
                [flag(transmit, " --no-tx-shared-ctx"), flag(receive, " --no-rx-shared-ctx")].concat();
            scenario(side, count, transmit, receive)
                .map_err(|failure| failure.during(format_args!("shared_ctx --ep-count {count}{flags}")))?;
        }
    }
    Ok(())
}

fn scenario(side: &Side, count: usize, share_transmit: bool, share_receive: bool) -> Outcome {
    let mut group = Group::open(side, count, share_transmit, share_receive)?;
    let usual = if is_dgram(side) { DATAGRAM_SIZES } else { SIZES };
    let sizes = if side.options.sizes.is_empty() { &usual[..] } else { &side.options.sizes };
    for _ in 0..side.options.iterations.unwrap_or(1) {
        for &size in sizes {
            group.exchange(&vec![1; count], size).map_err(|failure| failure.during("one message a pair"))?;
        }
    }
    group.funnel().map_err(|failure| failure.during("all messages through one endpoint"))?;
    // A datagram has left when its post returns, so it takes up no depth.
    for burst in [1, usize::MAX].into_iter().filter(|_| !is_dgram(side)) {
        group.exhaust_depth(burst).map_err(|failure| failure.during("filling the transmit depth"))?;
    }
    group.close()
}

/// This side's endpoints. Even and odd ones have different queues, to show where completions go.
struct Group<'a> {
    side: &'a Side,
    links: Vec<Link<'a>>,
    transmit: Option<Arc<dyn SharedTransmitContext>>,
    receive: Option<Arc<dyn SharedReceiveContext>>,
    sent: [Queue<'a>; 2],
    received: [Queue<'a>; 2],
    unmatched: Queue<'a>,
    /// Counts the steps, so that no two messages have the same payload.
    step: u64,
}

impl<'a> Group<'a> {
    fn open(side: &'a Side, count: usize, share_transmit: bool, share_receive: bool) -> Outcome<Self> {
        let wanted = |shared, capability| if shared { capability } else { Can::empty() };
        side.require(
            wanted(share_transmit, Can::SHARED_TRANSMIT) | wanted(share_receive, Can::SHARED_RECEIVE),
        )?;
        let (sent, received) = ([side.queue()?, side.queue()?], [side.queue()?, side.queue()?]);
        let unmatched = side.queue()?;
        let transmit =
            share_transmit.then(|| side.domain.shared_transmit_context(SHARED_DEPTH)).transpose()?;
        let receive =
            share_receive.then(|| side.domain.shared_receive_context(&unmatched.raw)).transpose()?;
        let links = side.links(count, |index, mut config| {
            config.transmit_queue = Arc::clone(&sent[index % 2].raw);
            config.shared_transmit = transmit.clone();
            config.shared_receive = receive.clone();
            config.receive_queue(&received[index % 2].raw)
        })?;
        Ok(Self { side, links, transmit, receive, sent, received, unmatched, step: 0 })
    }

    /// Sends `counts[i]` messages each way through pair `i`, into receives that were posted first.
    fn exchange(&mut self, counts: &[usize], size: usize) -> Outcome {
        self.post_receives(counts, size)?;
        self.side.barrier()?;
        for (index, link) in self.links.iter().enumerate() {
            for nth in 0..counts[index] {
                link.send(payload(self.side.outgoing(self.step), index, nth).bytes(size), &link.to())?;
            }
        }
        self.settle(counts, counts, size)
    }

    /// A shared context's receives serve whichever endpoint has traffic. An endpoint's own serve no other.
    fn funnel(&mut self) -> Outcome {
        let mut counts = vec![0; self.links.len()];
        counts[self.links.len() - 1] =
            self.links.len().min(if is_dgram(self.side) { DATAGRAM_BURST } else { usize::MAX });
        let spare = RecvOptions::new().context(SPARE);
        let bystander = (self.receive.is_none() && self.links.len() > 1).then(|| self.links[0].clone());
        if let Some(link) = &bystander {
            link.recv(Vec::with_capacity(SMALL), &spare)?;
        }
        self.exchange(&counts, SMALL)?;
        if let Some(link) = bystander {
            ensure!(link.endpoint.cancel(SPARE), "the receive of an idle endpoint is gone");
            self.received[0].failure(ErrorKind::Cancelled)?;
        }
        if let Some(context) = &self.receive {
            context.recv(Vec::with_capacity(SMALL).into(), &spare)?;
            ensure!(context.cancel(SPARE), "a message too many was waiting in the context");
            self.unmatched.failure(ErrorKind::Cancelled)?;
        }
        self.side.barrier()
    }

    /// Posts on each endpoint in turn, `burst` sends at a time, until all of them would block.
    ///
    /// A send that promises delivery stays in flight until the domain is progressed, and a post does not
    /// progress it, so the number accepted is exactly the budget.
    fn exhaust_depth(&mut self, burst: usize) -> Outcome {
        let depth = self.transmit.as_ref().map_or(self.side.info.attributes.transmit_depth, |it| it.depth());
        let mut accepted = vec![0; self.links.len()];
        let mut total = None;
        while total != Some(accepted.iter().sum::<usize>()) {
            total = Some(accepted.iter().sum());
            for (index, link) in self.links.iter().enumerate() {
                for _ in 0..burst {
                    let bytes = payload(self.side.outgoing(self.step), index, accepted[index]).bytes(SMALL);
                    match link.endpoint.send(bytes.into(), &link.to().level(CompletionLevel::Delivered)) {
                        Err(refused) if refused.fault.would_block() => break,
                        result => result?,
                    }
                    accepted[index] += 1;
                    ensure!(
                        accepted[index] <= depth,
                        "endpoint {index} took more sends than a depth of {depth}"
                    );
                }
            }
        }
        if self.transmit.is_some() {
            ensure_eq!(depth, SHARED_DEPTH);
            ensure_eq!(accepted.iter().sum::<usize>(), depth, "the number of sends that all endpoints took");
        } else {
            ensure_eq!(
                accepted,
                vec![depth; self.links.len()],
                "the number of sends that each endpoint took"
            );
        }
        // The other host may have another depth.
        let limit = self.side.info.attributes.receive_depth;
        let mut coming = Vec::new();
        for &count in &accepted {
            coming.push(self.side.swap_number(count as u64)?.min(limit as u64) as usize);
        }
        ensure!(coming.iter().sum::<usize>() < limit, "the other side sent more than a receive depth");
        self.post_receives(&coming, SMALL)?;
        self.settle(&accepted, &coming, SMALL)
    }

    /// Posts a receive for each message to come, numbered from zero, to the shared context if there is one.
    fn post_receives(&self, counts: &[usize], size: usize) -> Outcome {
        let links = self.links.iter().zip(counts).flat_map(|(link, &count)| std::iter::repeat_n(link, count));
        for (number, link) in (0..).zip(links) {
            let (buffer, options) = (Vec::with_capacity(size), link.any().context(number));
            match &self.receive {
                Some(context) => self.side.post(buffer, |buffer| context.recv(buffer, &options))??,
                None => link.recv(buffer, &options)?,
            }
        }
        Ok(())
    }

    /// Checks that each send and each message completed once, on its endpoint's queue, with every byte right.
    fn settle(&mut self, sends: &[usize], messages: &[usize], size: usize) -> Outcome {
        let mut arrived = vec![0; self.links.len()];
        let mut completed = vec![0; self.links.len()];
        let mut numbers = Vec::new();
        for parity in 0..2 {
            let due = |counts: &[usize]| counts.iter().skip(parity).step_by(2).sum();
            let mut received = self.received[parity].successes(due(messages))?;
            // Receives match in the order posted, whatever the order of their completions.
            received.sort_by_key(|done| done.context);
            for done in received.into_iter().chain(self.sent[parity].successes(due(sends))?) {
                let index = self.links.iter().position(|link| link.endpoint.id() == done.endpoint);
                let Some(index) = index.filter(|index| index % 2 == parity) else {
                    return Err(Failure::new(format!("a completion on another endpoint's queue: {done:?}")));
                };
                if done.operation == Operation::Send {
                    completed[index] += 1;
                    continue;
                }
                let expected = payload(self.side.incoming(self.step), index, arrived[index]);
                expected
                    .check(done.bytes(), size)
                    .map_err(|it| it.during(format_args!("endpoint {index}")))?;
                arrived[index] += 1;
                numbers.push(done.context);
            }
        }
        ensure_eq!(completed, sends, "the number of sends that completed on each endpoint");
        ensure_eq!(arrived, messages, "the number of messages through each endpoint");
        numbers.sort_unstable();
        ensure!(numbers.iter().copied().eq(0..numbers.len() as u64), "receives completed: {numbers:?}");
        self.step += 1;
        // The next step's messages must not meet this step's receives.
        self.side.barrier()
    }

    fn close(self) -> Outcome {
        // A message that came twice would be waiting by now.
        for link in &self.links {
            link.recv(Vec::with_capacity(SMALL), &link.any().context(SPARE))?;
        }
        self.unmatched.expect_silence()?;
        let mut extra = Vec::new();
        for queue in self.sent.iter().chain(&self.received) {
            ensure!(queue.raw.read(&mut extra, 1) == 0, "a completion too many: {extra:?}");
        }
        self.side.barrier()?;
        self.links.iter().try_for_each(|link| Ok(link.endpoint.close()?))
    }
}

fn payload(step: Pattern, endpoint: usize, nth: usize) -> Pattern {
    step.and(endpoint as u64).and(nth as u64)
}
