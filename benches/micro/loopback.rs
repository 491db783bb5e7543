//! A transport that joins the endpoints of one domain through vectors, so that only the engine costs time.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use ferrofab::settings::Settings;
use ferrofab::{Address, Error, ErrorKind, Fault, Info, Result};
use ferrofab_engine::{LinkId, ListenerId, Path, Profile, Sink, Transport};
use ferrofab_os::{Bell, Table};

/// An offer whose links hand over their bytes in pieces of `piece` at most.
pub fn offer(piece: usize) -> Result<Info> {
    let open = move || {
        let bell = Bell::new().map_err(|error| Error::os("making a descriptor", error))?;
        Ok(Loopback { piece, bell, dials: VecDeque::new(), ends: Table::default() })
    };
    ferrofab_engine::offer(
        "loopback",
        "none",
        Address::opaque(b"")?,
        Profile::default(),
        &Settings::default(),
        open,
    )
}

struct Loopback {
    piece: usize,
    /// Never rung, since `arm` lets nobody sleep.
    bell: Bell,
    dials: VecDeque<(LinkId, ListenerId, Vec<u8>)>,
    ends: Table<End>,
}

#[derive(Default)]
struct End {
    other: Option<LinkId>,
    arrived: Vec<u8>,
    closed: bool,
}

impl Loopback {
    fn join(&mut self, link: LinkId, dialler: LinkId) {
        let closed = self.ends.get_mut(dialler.0).map(|end| end.other = Some(link)).is_none();
        self.ends.insert(link.0, End { other: (!closed).then_some(dialler), arrived: Vec::new(), closed });
    }
}

// SAFETY: it has no one-sided access, and `bell` lives as long as it does.
unsafe impl Transport for Loopback {
    type Pending = LinkId;

    fn listen(&mut self, listener: ListenerId, _: &Address) -> Result<Address> {
        Address::opaque(&listener.0.to_le_bytes())
    }

    fn unlisten(&mut self, _: ListenerId) {}

    fn connect(
        &mut self,
        link: LinkId,
        _: Option<&Address>,
        to: &Address,
        greeting: &[u8],
    ) -> Result<(), Fault> {
        let listener = to.as_opaque().and_then(|bytes| bytes.try_into().ok()).map(u32::from_le_bytes);
        let listener = listener.ok_or(Fault::new(ErrorKind::Unreachable, &"not a loopback address"))?;
        self.ends.insert(link.0, End::default());
        self.dials.push_back((link, ListenerId(listener), greeting.to_vec()));
        Ok(())
    }

    fn detach(&mut self, link: LinkId) -> Option<LinkId> {
        self.ends.remove(link.0)?.other
    }

    fn accept(&mut self, link: LinkId, dialler: LinkId) -> Result<(), Fault> {
        self.join(link, dialler);
        Ok(())
    }

    fn reject(&mut self, link: LinkId, parting: &[u8]) {
        self.send(link, &[], parting);
    }

    fn close(&mut self, link: LinkId) -> bool {
        if let Some(other) = self.detach(link).and_then(|other| self.ends.get_mut(other.0)) {
            other.other = None;
            other.closed = true;
        }
        true
    }

    fn path(&self, _: LinkId) -> Path {
        Path::new("loopback")
    }

    #[inline]
    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        let other = self.ends.get(link.0)?.other?;
        let arrived = &mut self.ends.get_mut(other.0)?.arrived;
        arrived.extend_from_slice(head);
        arrived.extend_from_slice(body);
        Some(body.len())
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        while let Some((dialler, listener, greeting)) = self.dials.pop_front() {
            let link = sink.incoming(listener, Address::opaque(b"").expect("a short address"));
            self.join(link, dialler);
            sink.received(link, &greeting);
        }
        for (link, end) in self.ends.iter_mut() {
            end.arrived.chunks(self.piece).for_each(|piece| sink.received(LinkId(link), piece));
            end.arrived.clear();
            if std::mem::take(&mut end.closed) {
                sink.closed(LinkId(link), Fault::new(ErrorKind::PeerLost, &"the other end was closed"));
            }
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn arm(&mut self) -> bool {
        false
    }
}
