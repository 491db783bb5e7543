//! Event queues.

use std::sync::Arc;

use ferrofab_core::{Address, EndpointConfig, ErrorKind, Event};

use super::threads::Sleeper;
use crate::{Failure, Outcome, Side};

pub fn user_events(side: &Side) -> Outcome {
    const COUNT: u64 = 5000;
    let (events, other) = (side.fabric.event_queue()?, side.fabric.event_queue()?);
    ensure!(events.read().is_none(), "a new queue has an event");
    let len = |id: u64| id as usize % 300;
    for id in 0..COUNT {
        events.write(id, &side.pattern(id).bytes(len(id)));
    }
    for id in 0..COUNT {
        let event = if id % 2 == 0 { events.read() } else { Some(side.event(&events)?) };
        let Some(Event::User { context, data, .. }) = event else {
            return Err(Failure::new(format!("event {id} is {event:?}")));
        };
        ensure_eq!(context, id);
        side.pattern(id).check(&data, len(id))?;
    }
    ensure!(other.read().is_none(), "an event went to another queue");
    side.expect_no_event(&events)
}

pub fn listeners(side: &Side) -> Outcome {
    let events = side.fabric.event_queue()?;
    let mut listeners = Vec::new();
    for _ in 0..2 {
        if side.is_client() {
            let endpoint = side.domain.endpoint(&EndpointConfig::msg(&events, &side.queue()?.raw))?;
            endpoint.connect(&Address::from_bytes(&side.hear()?)?, b"hello")?;
            let event = side.event(&events)?;
            let Event::Failed { endpoint: id, fault, .. } = event else {
                return Err(Failure::new(format!("a request that was dropped gave {event:?}")));
            };
            ensure_eq!((id, fault.kind()), (endpoint.id(), ErrorKind::Rejected));
            continue;
        }
        // The waiter is asleep before the listener exists, and must come to serve it all the same.
        let queue = Arc::clone(&events);
        let sleeper = Sleeper::start(side, move || queue.wait(None))?;
        let listener = side.fabric.listen(None, &events)?;
        ensure_err!(side.fabric.listen(Some(&listener.address()), &events), ErrorKind::InUse);
        side.tell(&listener.address().to_bytes())?;
        let event = sleeper.woken_by(side, "a connection request")??;
        let Some(Event::ConnectionRequest(request)) = event else {
            return Err(Failure::new(format!("in place of a request: {event:?}")));
        };
        ensure_eq!((request.listener, &request.data[..]), (listener.id(), &b"hello"[..]));
        listeners.push(listener);
    }
    if let [first, second] = &listeners[..] {
        ensure!(first.id() != second.id(), "two listeners are both {:?}", first.id());
    }
    side.expect_no_event(&events)?;
    side.keep((listeners, events));
    Ok(())
}
