//! A transport for the owners' own tests. It has one link, whose bytes the test carries.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use ferrofab_core::settings::Settings;
use ferrofab_core::{Address, Fault, Result};

use crate::bindings::{Bindings, TransmitContext};
use crate::completions::Outlet;
use crate::names::MatcherKey;
use crate::settings::Config;
use crate::slab::Id;
use crate::{LinkId, ListenerId, Path, Profile, Sink, Transport};

pub(crate) fn config() -> Config {
    Config::read(&Settings::default(), Profile::default()).unwrap()
}

pub(crate) fn address(port: u16) -> Address {
    std::net::SocketAddr::from(([127, 0, 0, 1], port)).into()
}

pub(crate) fn bindings(transmit: Id<TransmitContext>, matcher: MatcherKey, sends: Outlet) -> Bindings {
    let (reads, writes, remote_reads, remote_writes) = Default::default();
    Bindings { transmit, matcher, sends, receives: sends, reads, writes, remote_reads, remote_writes }
}

#[derive(Default)]
pub(crate) struct Pipe {
    pub(crate) link: Option<LinkId>,
    pub(crate) held: Vec<u8>,
    pub(crate) flushed: Vec<u8>,
    /// The most bytes of a body that one `send` takes, if there is a limit.
    pub(crate) bite: Option<usize>,
    pub(crate) gathers: bool,
    pub(crate) now: Duration,
}

// SAFETY: it has no one-sided access, and nothing asks for its descriptor.
unsafe impl Transport for Pipe {
    type Pending = ();

    fn listen(&mut self, _: ListenerId, address: &Address) -> Result<Address> {
        Ok(address.clone())
    }

    fn unlisten(&mut self, _: ListenerId) {}

    fn connect(
        &mut self,
        link: LinkId,
        _: Option<&Address>,
        _: &Address,
        greeting: &[u8],
    ) -> Result<(), Fault> {
        self.flushed.extend(greeting);
        self.accept(link, ())
    }

    fn detach(&mut self, _: LinkId) -> Option<()> {
        Some(())
    }

    fn accept(&mut self, link: LinkId, (): ()) -> Result<(), Fault> {
        self.link = Some(link);
        Ok(())
    }

    fn reject(&mut self, _: LinkId, parting: &[u8]) {
        self.flushed.extend(parting);
    }

    fn close(&mut self, _: LinkId) -> bool {
        true
    }

    fn path(&self, _: LinkId) -> Path {
        Path { gathers: self.gathers, eager_limit: Some(100), chunk: 64, ..Path::new("pipe") }
    }

    fn send(&mut self, _: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        let taken = body.len().min(self.bite.unwrap_or(usize::MAX));
        self.held.extend([head, &body[..taken]].concat());
        Some(taken)
    }

    fn flush(&mut self, _: LinkId) {
        self.flushed.append(&mut self.held);
    }

    fn held(&self, _: LinkId) -> usize {
        self.held.len()
    }

    fn poll(&mut self, _: &mut impl Sink) {}

    fn descriptor(&self) -> BorrowedFd<'_> {
        unreachable!("nothing sleeps")
    }

    fn is_short_of_descriptors(&self) -> bool {
        false
    }

    fn now(&self) -> Duration {
        self.now
    }
}
