//! The services, on `FERROFAB_PROVIDER` or else on tcp and shm.

mod collectives;
#[path = "../../examples/rpc/crowd.rs"]
mod crowd;
mod join;
mod messages;
mod published;
#[path = "../../examples/rpc/server.rs"]
mod server;
mod simulated;
mod stream;
mod windows;
#[path = "../../examples/rpc/wire.rs"]
mod wire;

use ferrofab::Hints;

/// Each provider's hints, and the host to listen at: loopback if it has that.
fn providers() -> Vec<(Hints, String)> {
    let names = std::env::var("FERROFAB_PROVIDER").unwrap_or("tcp shm".into());
    let each = |name| {
        let hints = Hints::new().provider(name);
        let offers =
            ferrofab::discover(&hints.clone().source("127.0.0.1")).or_else(|_| ferrofab::discover(&hints));
        (hints, offers.unwrap()[0].address.socket().unwrap().ip().to_string())
    };
    names.split(' ').map(each).collect()
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

#[test]
fn rpc_serves_256_clients_beside_a_slow_a_greedy_and_a_vanished_one() {
    for (hints, host) in providers() {
        let tally = crowd::run(&ferrofab::open(&hints.source(host)).unwrap(), 256).unwrap();
        assert!(
            tally.clients_at_most > 256 && tally.calls >= 256 * crowd::CALLS + 2 * server::BACKLOG,
            "{tally:?}"
        );
        assert_eq!(tally.longest_backlog, server::BACKLOG + 1);
    }
}

#[test]
fn an_rpc_message_that_is_cut_anywhere_is_refused() {
    let message = wire::encode(7, vec![pattern(3).into(), pattern(5).into()]);
    let bytes: Vec<u8> = message.parts().iter().flat_map(|part| part.as_slice().unwrap()).copied().collect();
    assert_eq!(wire::decode(&bytes.clone().into()).unwrap().1[1][..], pattern(5));
    assert!((0..bytes.len()).all(|len| wire::decode(&bytes[..len].to_vec().into()).is_none()));
}
