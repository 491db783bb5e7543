//! Two channels, each in a domain with no lock, thread or socket.

use ferrofab_core::{
    Access, Completion, EndpointId, ErrorKind, Fault, RecvOptions, RmaOptions, SendOptions, WindowConfig,
};

use super::*;
use crate::completions::Outlet;
use crate::domain::{Domain, Poster};
use crate::endpoint::Role;
use crate::testing::{Pipe, address, bindings, config};
use crate::windows::Window;
use crate::{ListenerId, Sink};

struct Side {
    domain: Domain,
    pipe: Pipe,
    poster: Poster,
    outlet: Outlet,
    peer: Peer,
}

impl Side {
    fn new(port: u16, bite: Option<usize>) -> Self {
        let (mut domain, mut pipe) =
            (Domain::new(config(), [port as u8; 32]), Pipe { bite, ..Pipe::default() });
        let common = &mut domain.common;
        let outlet = Outlet {
            endpoint: EndpointId::from_raw(1),
            queue: common.completions.open_queue(),
            counter: None,
        };
        let matcher = common.matchers.insert(Matcher::new(outlet, &common.config));
        let transmit = common.transmit_contexts.insert(TransmitContext::new(64, false));
        let vector = common.vectors.insert(Vector::default());
        let role = Role::Rdm(bindings(transmit, matcher, outlet), vector, Default::default());
        let endpoint = domain.open_endpoint(&mut pipe, role, Some(address(port))).ok();
        let peer = domain.insert_address(vector, &address(3 - port)).unwrap();
        Self { domain, pipe, poster: Poster { matcher, endpoint }, outlet, peer }
    }

    fn send(&mut self, bytes: Vec<u8>, options: SendOptions) {
        let (key, options, memory) =
            (self.poster.endpoint.unwrap(), options.peer(self.peer), &mut bytes.into());
        self.domain.send(&mut self.pipe, key, Contents::Lent(memory), &options).unwrap();
    }

    fn request(&mut self, request: Request<'_>, options: RmaOptions) {
        self.domain
            .request(&mut self.pipe, self.poster.endpoint.unwrap(), request, &options.peer(self.peer))
            .unwrap();
    }

    fn tell(&mut self, other: &mut Self) {
        self.domain.progress(&mut self.pipe);
        for piece in std::mem::take(&mut self.pipe.flushed).chunks(self.pipe.bite.unwrap_or(usize::MAX)) {
            let link =
                *other.pipe.link.get_or_insert_with(|| other.domain.incoming(ListenerId(1), address(9)));
            other.domain.received(link, piece);
        }
    }

    /// Runs both sides until they are quiet, and returns what completed on each.
    fn settle(&mut self, other: &mut Self) -> [Vec<Completion>; 2] {
        for _ in 0..6 {
            self.tell(other);
            other.tell(self);
        }
        [self, other].map(|side| {
            let mut done = Vec::new();
            side.domain.common.completions.queue(side.outlet.queue).take(&mut done, usize::MAX);
            done
        })
    }
}

#[test]
fn messages_writes_and_reads_arrive_whole_however_their_bytes_are_cut() {
    for bite in [None, Some(7)] {
        let [mut a, mut b] = [1, 2].map(|port| Side::new(port, bite));
        let bytes = |len: u8| Vec::from_iter(0..len);
        for len in [0, 8, 100, 101, 250] {
            b.domain.recv(&mut b.pipe, b.poster, &mut vec![0; 255].into(), &RecvOptions::new()).unwrap();
            a.send(bytes(len), SendOptions::new());
            let [sent, received] = a.settle(&mut b);
            assert_eq!((sent[0].status, received[0].bytes()), (Ok(()), &bytes(len)[..]));
        }
        let window =
            Window::new(vec![0; 200].into(), &WindowConfig::new(Access::READ | Access::WRITE), None).unwrap();
        let (_, window) = b.domain.common.windows.open(window);
        a.request(Request::Write(Contents::Injected(&bytes(150))), RmaOptions::at(&window, 10));
        a.request(Request::Read(&mut vec![0; 150].into(), 150), RmaOptions::at(&window, 10));
        assert_eq!(a.settle(&mut b)[0][0].bytes(), bytes(150));
        let tally = [a, b].map(|side| side.domain.common.work.tally);
        assert_eq!((tally[0].fast_sends, tally[0].rendezvous_sends), (2, 2));
        // The first message comes in one piece with the end of the handshake.
        assert_eq!(tally[1].fast_arrivals, if bite.is_none() { 2 } else { 0 });
    }
}

#[test]
fn a_message_overtakes_only_unordered_writes() {
    for unordered in [false, true] {
        let [mut a, mut b] = [1, 2].map(|port| Side::new(port, None));
        a.domain.common.config.chunk_size = Some(64);
        let window = Window::new(vec![0; 600].into(), &WindowConfig::new(Access::WRITE), None).unwrap();
        let (_, window) = b.domain.common.windows.open(window);
        b.domain.recv(&mut b.pipe, b.poster, &mut vec![0].into(), &RecvOptions::new()).unwrap();
        for offset in [0, 300] {
            let mut at = RmaOptions::at(&window, offset).data(offset);
            at.unordered = unordered;
            a.request(Request::Write(Contents::Lent(&mut vec![1; 300].into())), at);
        }
        a.send(vec![0], SendOptions::new().data(7));
        let order = Vec::from_iter(a.settle(&mut b)[1].iter().flat_map(|done| done.data));
        assert_eq!(order, if unordered { [7, 0, 300] } else { [0, 300, 7] });
    }
}

#[test]
fn what_waits_behind_a_fence_can_be_cancelled_and_the_rest_fails_in_order_with_the_link() {
    let [mut a, mut b] = [1, 2].map(|port| Side::new(port, None));
    a.send(vec![0; 200], SendOptions::new().context(1));
    (2..5).for_each(|context| a.send(vec![0], SendOptions::new().context(context).fence()));
    assert!(a.settle(&mut b)[0].is_empty());
    assert_eq!(
        [9, 3, 3].map(|context| a.domain.cancel(&mut a.pipe, a.poster, context)),
        [false, true, false]
    );
    a.domain.closed(a.pipe.link.unwrap(), Fault::new(ErrorKind::PeerLost, &"cut"));
    let [done, _] = a.settle(&mut b);
    let ends =
        done.iter().map(|each| (each.context, each.status.unwrap_err().kind() == ErrorKind::Cancelled));
    assert!(ends.eq([(3, true), (1, false), (2, false), (4, false)]));
}
