//! The order of connection events.

use ferrofab::{EndpointConfig, Event};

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
