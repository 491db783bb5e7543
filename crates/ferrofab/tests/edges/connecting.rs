//! The order of connection events, and what the job key vouches for.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use ferrofab::{EndpointConfig, ErrorKind, Event};

use crate::node::{PROVIDERS, hints, until};

#[test]
fn a_connection_is_reported_before_the_request_that_followed_it() {
    for provider in PROVIDERS {
        let fabric = ferrofab::open(&hints(provider)).unwrap();
        let [(server_events, server), (client_events, client)] = [(); 2].map(|()| {
            let (events, domain) = (fabric.event_queue().unwrap(), fabric.domain().unwrap());
            let config = EndpointConfig::msg(&events, &domain.completion_queue().unwrap());
            (events, [(); 2].map(|()| domain.endpoint(&config).unwrap()))
        });
        let listener = fabric.listen(None, &server_events).unwrap();
        client[0].connect(&listener.address(), &[]).unwrap();
        until(|| {
            if let Some(Event::ConnectionRequest(request)) = server_events.read() {
                server[0].accept(request, &[]).unwrap();
            }
            client_events.read()
        });
        client[1].connect(&listener.address(), &[]).unwrap();
        // Only the client moves, so the end of one handshake and the start of the next both wait for the server.
        assert!(client_events.wait(Some(std::time::Duration::from_millis(20))).unwrap().is_none());
        let order = [(); 2].map(|()| until(|| server_events.read()));
        assert!(
            matches!(order, [Event::Connected { .. }, Event::ConnectionRequest(_)]),
            "{provider}: {order:?}"
        );
    }
}

#[test]
fn a_request_whose_data_was_changed_on_the_way_does_not_connect() {
    for change in [0, 1] {
        let fabric = ferrofab::open(&hints("tcp").set("job_key", "secret")).unwrap();
        let (events, domain) = (fabric.event_queue().unwrap(), fabric.domain().unwrap());
        let config = EndpointConfig::msg(&events, &domain.completion_queue().unwrap());
        let [server, client] = [(); 2].map(|()| domain.endpoint(&config).unwrap());
        let (listener, relay) =
            (fabric.listen(None, &events).unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        client.connect(&relay.local_addr().unwrap().into(), b"rank 4").unwrap();
        let ends =
            [relay.accept().unwrap().0, TcpStream::connect(listener.address().socket().unwrap()).unwrap()];
        ends.iter().for_each(|end| end.set_nonblocking(true).unwrap());
        let outcome = until(|| {
            for (mut from, mut to) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
                let mut bytes = [0; 512];
                let len = from.read(&mut bytes).unwrap_or(0);
                if bytes[..len].ends_with(b"rank 4") {
                    bytes[len - 1] += change;
                }
                to.write_all(&bytes[..len]).unwrap();
            }
            match events.read()? {
                Event::ConnectionRequest(request) => {
                    server.accept(request, &[]).err().map(|error| Err(error.kind()))
                }
                Event::Failed { fault, .. } => Some(Err(fault.kind())),
                _ => Some(Ok(())),
            }
        });
        assert_eq!(outcome, if change == 0 { Ok(()) } else { Err(ErrorKind::Unauthorised) });
    }
}
