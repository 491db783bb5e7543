//! MSG connections: addresses, private data, and an event loop.

use std::mem::MaybeUninit;
use std::sync::Arc;

use ferrofab_core::{
    Address, ConnectionRequest, Endpoint, EndpointConfig, ErrorKind, Event, EventQueue, Operation,
    PassiveEndpoint, RecvOptions, SendOptions,
};
use rustix::event::{Timespec, epoll};

use super::support::{eager_and_rendezvous, iterations, least};
use crate::{Failure, Outcome, Queue, Side};

/// What a case needs to make connections by hand.
struct Office<'a> {
    side: &'a Side,
    events: Arc<dyn EventQueue>,
    queue: Queue<'a>,
}

impl<'a> Office<'a> {
    fn open(side: &'a Side) -> Outcome<Self> {
        Ok(Self { side, events: side.fabric.event_queue()?, queue: side.queue()? })
    }

    fn endpoint(&self) -> Outcome<Arc<dyn Endpoint>> {
        let endpoint = self.side.domain.endpoint(&EndpointConfig::msg(&self.events, &self.queue.raw))?;
        self.side.keep(Arc::clone(&endpoint));
        Ok(endpoint)
    }

    fn listen(&self) -> Outcome<Arc<dyn PassiveEndpoint>> {
        Ok(self.side.fabric.listen(None, &self.events)?)
    }

    fn request(&self) -> Outcome<ConnectionRequest> {
        match self.side.event(&self.events)? {
            Event::ConnectionRequest(request) => Ok(request),
            other => Err(Failure::new(format!("expected a connection request, and got {other:?}"))),
        }
    }

    /// Returns the private data.
    fn connected(&self, which: &dyn Endpoint) -> Outcome<Vec<u8>> {
        match self.side.event(&self.events)? {
            Event::Connected { endpoint, data, .. } if endpoint == which.id() => Ok(data),
            other => Err(Failure::new(format!("expected {:?} to connect, and got {other:?}", which.id()))),
        }
    }
}

/// Waits for the orderly end of a connection.
pub(super) fn await_shutdown(side: &Side, events: &Arc<dyn EventQueue>, which: &dyn Endpoint) -> Outcome {
    let event = side.event(events)?;
    let orderly = matches!(event, Event::Shutdown { endpoint, fault: None, .. } if endpoint == which.id());
    ensure!(orderly, "expected an orderly shutdown of {:?}, and got {event:?}", which.id());
    Ok(())
}

pub fn sockets(side: &Side) -> Outcome {
    let office = Office::open(side)?;
    let endpoint = office.endpoint()?;
    ensure_err!(endpoint.send(vec![1].into(), &SendOptions::new()), ErrorKind::WrongState);
    // A receive may be posted before there is a connection.
    endpoint.recv(Vec::with_capacity(100).into(), &RecvOptions::new().context(0))?;
    if side.is_server() {
        let listener = side.fabric.listen(Some(&side.info.address), &office.events)?;
        let host = |address: &Address| address.socket().map(|socket| socket.ip());
        ensure_eq!(host(&listener.address()), host(&side.info.address));
        side.tell(&listener.address().to_bytes())?;
        let request = office.request()?;
        ensure_eq!(request.listener, listener.id());
        let from = request.peer_address.clone();
        endpoint.accept(request, &[])?;
        office.connected(&*endpoint)?;
        ensure_eq!(endpoint.peer_address()?, from);
    } else {
        let told = Address::from_bytes(&side.hear()?)?;
        if told.socket().is_some() {
            ensure!(
                Address::resolve(&told.to_string())?.contains(&told),
                "{told} does not read back from text"
            );
        }
        endpoint.connect(&told, &[])?;
        office.connected(&*endpoint)?;
        ensure_eq!(endpoint.peer_address()?, told);
        ensure_err!(endpoint.connect(&told, &[]), ErrorKind::WrongState);
    }
    let theirs = side.swap_address(&endpoint.address()?)?;
    ensure_eq!(endpoint.peer_address()?, theirs);

    // The server's listener has closed, and the connection outlives it.
    endpoint.send(side.outgoing(0).bytes(100).into(), &SendOptions::new().context(1))?;
    side.incoming(0).check(office.queue.numbered(2)?[0].bytes(), 100)
}

pub fn private_data(side: &Side) -> Outcome {
    let office = Office::open(side)?;
    let longest = least(side, side.info.attributes.max_private_data)?;
    let too_long = vec![0; side.info.attributes.max_private_data + 1];
    let listener = office.listen()?;
    let address = side.swap_address(&listener.address())?;
    let rounds = [0, longest.min(1), longest].into_iter().flat_map(|size| [(size, false), (size, true)]);
    for (id, (size, accept)) in (0..).zip(rounds) {
        let (endpoint, data) = (office.endpoint()?, side.outgoing(id).bytes(size));
        if side.is_server() {
            let request = office.request()?;
            side.incoming(id).check(&request.data, size)?;
            if accept {
                endpoint.accept(request, &data)?;
                office.connected(&*endpoint)?;
            } else {
                request.reject(&data)?;
            }
        } else {
            ensure_err!(endpoint.connect(&address, &too_long), ErrorKind::TooLarge);
            endpoint.connect(&address, &data)?;
            let answer = match side.event(&office.events)? {
                Event::Connected { data, .. } if accept => data,
                Event::Failed { fault, data, .. } if !accept && fault.kind() == ErrorKind::Rejected => data,
                other => return Err(Failure::new(format!("with accept = {accept}, the event is {other:?}"))),
            };
            side.incoming(id).check(&answer, size)?;
        }
        side.barrier()?;
    }
    side.expect_no_event(&office.events)
}

pub fn shutdown(side: &Side) -> Outcome {
    let [size, _] = eager_and_rendezvous(side)?;
    let link = side.link()?;
    let events = link.events.clone().ok_or(Failure::new("a MSG endpoint has an event queue"))?;
    link.recv_numbered(99, size, link.any().tag(1))?;
    side.barrier()?;
    if side.is_client() {
        (0..8).try_for_each(|id| link.deliver(id, size, link.to()))?;
        link.endpoint.shutdown()?;
    }
    await_shutdown(side, &events, &*link.endpoint)?;
    let unmatched = link.queue.next()?;
    ensure!(unmatched.context == 99 && unmatched.status.is_err(), "the posted receive gave {unmatched:?}");
    ensure!(link.endpoint.send(vec![1].into(), &link.to()).is_err(), "a send was accepted after shutdown");
    if side.is_server() {
        (0..8).try_for_each(|id| link.collect(id, size, link.any()).map(drop))?;
    }
    side.expect_no_event(&events)
}

/// Nothing but the descriptors drives progress here, so a lost wake-up runs into the deadline.
pub fn event_loop(side: &Side) -> Outcome {
    let sizes = eager_and_rendezvous(side)?;
    let receives = side.queue()?;
    let link = side.link_with(|config| config.receive_queue(&receives.raw))?;
    let queues = [&link.queue.raw, &receives.raw];
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for queue in queues {
        epoll::add(&set, queue.descriptor()?, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    }
    let next = |from: &Queue<'_>| -> Outcome<_> {
        let (mut deadline, mut found) = (side.deadline(), Vec::new());
        while from.raw.read(&mut found, 1) == 0 {
            deadline.check("a completion")?;
            let mut asleep = queues[0].arm()? && queues[1].arm()?;
            while asleep {
                let slice = Timespec::try_from(deadline.check("epoll to wake")?).map_err(Failure::new)?;
                asleep = match epoll::wait(&set, &mut [MaybeUninit::uninit(); 2], Some(&slice)) {
                    Err(rustix::io::Errno::INTR) => true,
                    woken => woken?.0.is_empty(),
                };
            }
        }
        side.advance();
        Ok(found.remove(0))
    };
    for (id, size) in (0..iterations(side, 24)).zip(sizes.into_iter().flat_map(|size| [size; 2]).cycle()) {
        if side.is_client() == (id % 2 == 0) {
            link.send_numbered(id, size, link.to())?;
            let sent = next(&link.queue)?;
            ensure_eq!((sent.operation, sent.context, sent.status), (Operation::Send, id, Ok(())));
        } else {
            link.recv_numbered(id, size, link.any())?;
            link.check_numbered(&next(&receives)?, id, size)?;
        }
    }
    receives.ensure_empty()?;
    link.queue.ensure_empty()
}

/// Connects two endpoints of this side to each other.
pub(super) fn pair_up(side: &Side) -> Outcome<([Arc<dyn Endpoint>; 2], Queue<'_>)> {
    let office = Office::open(side)?;
    let (listener, pair) = (office.listen()?, [office.endpoint()?, office.endpoint()?]);
    pair[0].connect(&listener.address(), &[])?;
    pair[1].accept(office.request()?, &[])?;
    for _ in &pair {
        let event = side.event(&office.events)?;
        ensure!(matches!(event, Event::Connected { .. }), "while connecting: {event:?}");
    }
    Ok((pair, office.queue))
}
