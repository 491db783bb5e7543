//! One transfer each way at a time. What fits an inject is injected.

use std::mem;
use std::sync::Arc;

use ferrofab_core::{
    Access, Counted, Counter, Endpoint, Memory, Operation, RmaOptions, Window, WindowConfig,
};

use super::buffers;
use super::driver::{self, Exercise, Plan};
use super::poller::Poller;
use super::traffic::{Posts, Tags};
use crate::{Link, Outcome, Pattern, Side};

/// Above this size each side has one buffer and not two, and the server sends back what it got.
const HUGE: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Untagged,
    Tagged,
    /// Untagged messages, awaited on a counter. The queue then only brings the buffers back.
    Counted,
    /// RMA writes with remote completion data.
    Write,
}

pub fn run(side: &Side, style: Style) -> Outcome {
    let counter = (style == Style::Counted).then(|| side.domain.counter()).transpose()?;
    let link = side.link_with(|config| match &counter {
        Some(counter) => config.counter(Counted::SEND | Counted::RECV, counter),
        None => config,
    })?;
    link.establish()?;
    driver::each_size(side, |size| {
        let mut rally = Rally::new(side, &link, style, counter.as_deref(), size)?;
        Plan::round_trips(side, size).run(side, &mut rally)
    })
}

struct Rally<'a> {
    side: &'a Side,
    endpoint: &'a dyn Endpoint,
    poller: Poller<'a>,
    size: usize,
    injects: bool,
    echoes: bool,
    outgoing: Memory,
    incoming: Memory,
    posts: Posts,
    /// This side's window, and the way to the other's.
    rma: Option<(Arc<dyn Window>, RmaOptions)>,
    /// The counter, and what it will have reached once all that is posted has completed.
    counter: Option<(&'a dyn Counter, u64)>,
    /// The completions that this side's transfers owe.
    owed: isize,
    /// The transfers that have arrived, less those awaited. A write can arrive before it is awaited.
    arrivals: isize,
}

impl<'a> Rally<'a> {
    fn new(
        side: &'a Side,
        link: &'a Link<'_>,
        style: Style,
        counter: Option<&'a dyn Counter>,
        size: usize,
    ) -> Outcome<Self> {
        let echoes = size > HUGE && style != Style::Write;
        let buffer = |size| Outcome::Ok(Memory::from(buffers::one(&*side.domain, size)?));
        let (mut incoming, mut rma) = (Memory::empty(), None);
        if style == Style::Write {
            let window = side.domain.window(buffer(size.max(1))?, &WindowConfig::new(Access::WRITE))?;
            let target = link.at(&side.swap_window(&window.descriptor())?, 0).data(1);
            rma = Some((window, target));
        } else if !echoes {
            incoming = buffer(size)?;
        }
        let tags = (style == Style::Tagged).then_some(Tags { outgoing: 1, incoming: 1 });
        Ok(Self {
            side,
            endpoint: &*link.endpoint,
            poller: Poller::new(side, link, 2),
            size,
            injects: size <= side.info.attributes.max_inject,
            echoes,
            outgoing: buffer(size)?,
            incoming,
            posts: Posts::on(link, tags),
            rma,
            counter: counter.map(|counter| (counter, counter.read())),
            owed: 0,
            arrivals: 0,
        })
    }

    #[inline(always)]
    fn transmit(&mut self) -> Outcome {
        let Self { endpoint, posts, rma, poller, outgoing, .. } = self;
        let send = posts.next_send();
        if let Some((_, due)) = &mut self.counter {
            *due += 1;
        }
        if self.injects {
            let bytes = outgoing.as_slice().unwrap_or_default();
            return match rma {
                None => poller.inject(|| endpoint.inject(bytes, send)),
                Some((_, target)) => poller.inject(|| endpoint.inject_write(bytes, target)),
            };
        }
        self.owed += 1;
        match rma {
            None => poller.post(mem::take(outgoing), |memory| endpoint.send(memory, send)),
            Some((_, target)) => poller.post(mem::take(outgoing), |memory| endpoint.write(memory, target)),
        }
    }

    #[inline(always)]
    fn receive(&mut self) -> Outcome {
        self.arrivals -= 1;
        if let Some((_, due)) = &mut self.counter {
            *due += 1;
        }
        if self.rma.is_none() {
            let recv = self.posts.next_recv(0);
            self.poller.post(mem::take(&mut self.incoming), |memory| self.endpoint.recv(memory, recv))?;
        }
        self.settle()
    }

    /// Waits for everything that is owed, and takes the buffers back.
    #[inline(always)]
    fn settle(&mut self) -> Outcome {
        if let Some((counter, due)) = self.counter {
            self.poller.count(counter, due)?;
        }
        while self.owed > 0 || self.arrivals < 0 {
            self.poller.fill(1)?;
            while let Some(done) = self.poller.done.pop() {
                done.status?;
                match done.operation {
                    Operation::Recv => {
                        self.incoming = done.memory;
                        self.arrivals += 1;
                    }
                    Operation::RemoteWrite => self.arrivals += 1,
                    _ => {
                        self.outgoing = done.memory;
                        self.owed -= 1;
                    }
                }
            }
        }
        Ok(())
    }

    /// A round trip with one buffer, which is `outgoing` between rounds.
    fn echo(&mut self) -> Outcome {
        for sends in [self.side.is_client(), self.side.is_server()] {
            if sends {
                self.transmit()?;
                self.settle()?;
                continue;
            }
            if driver::verifies(self.side) {
                buffers::restamp(&mut self.outgoing, Pattern::new(0))?;
            }
            self.incoming = mem::take(&mut self.outgoing);
            self.receive()?;
            self.outgoing = mem::take(&mut self.incoming);
        }
        Ok(())
    }
}

impl Exercise for Rally<'_> {
    fn stamp(&mut self, id: u64) -> Outcome {
        buffers::restamp(&mut self.outgoing, self.side.outgoing(id))?;
        // No receive holds a write back, so it must wait until the last has been checked.
        if self.rma.is_some() { self.side.barrier() } else { Ok(()) }
    }

    #[inline(never)]
    fn rounds(&mut self, count: u64) -> Outcome {
        if self.echoes {
            return (0..count).try_for_each(|_| self.echo());
        }
        if self.side.is_client() {
            for _ in 0..count {
                self.transmit()?;
                self.receive()?;
            }
        } else {
            for _ in 0..count {
                self.receive()?;
                self.transmit()?;
            }
        }
        self.settle()
    }

    fn check(&mut self, id: u64) -> Outcome {
        if let Some((counter, due)) = self.counter {
            ensure_eq!((counter.read(), counter.errors()), (due, 0), "the count, with its errors,");
        }
        let echoed = self.echoes && self.side.is_client();
        let expected = if echoed { self.side.outgoing(id) } else { self.side.incoming(id) };
        let received = if self.echoes { &self.outgoing } else { &self.incoming };
        match &self.rma {
            Some((window, _)) => expected.check_window(&**window, 0, self.size),
            None => expected.check(received.as_slice().unwrap_or_default(), self.size),
        }
    }
}
