//! What safe code must not get libfabric to do. These need the system's libfabric.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab_core::{
    Access, AddressVector, Capabilities, CompletionQueue, Domain, Endpoint, EndpointConfig, EndpointType,
    ErrorKind, Hints, Info, Memory, RecvOptions, RmaOptions, WindowConfig,
};
use ferrofab_ofi::Ofi;

fn offer(hints: Hints) -> Info {
    hints.endpoint_type(EndpointType::Rdm).ask(&Ofi).unwrap().remove(0)
}

fn on_loopback() -> Hints {
    Hints::new().provider("ofi:tcp").source("127.0.0.1")
}

struct Side {
    domain: Arc<dyn Domain>,
    peers: Arc<dyn AddressVector>,
    queue: Arc<dyn CompletionQueue>,
    endpoint: Arc<dyn Endpoint>,
}

impl Side {
    fn open(info: &Info) -> Self {
        let domain = info.open().unwrap().domain().unwrap();
        let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
        let endpoint = domain.endpoint(&EndpointConfig::rdm(&peers, &queue)).unwrap();
        Self { domain, peers, queue, endpoint }
    }
}

#[test]
fn editing_an_offer_does_not_lift_its_limits() {
    let offered = offer(on_loopback());
    let mut edited = offered.clone();
    edited.attributes.max_parts = 1000;
    edited.capabilities = Capabilities::all();
    let side = Side::open(&edited);
    assert_eq!(side.domain.info().capabilities, offered.capabilities);
    let list: Memory = (0..1000).map(|_| vec![0_u8; 8]).collect();
    assert_eq!(side.endpoint.recv(list, &RecvOptions::new()).unwrap_err().fault.kind(), ErrorKind::TooLarge);

    edited.address = "[::1]:0".parse::<std::net::SocketAddr>().unwrap().into();
    assert_eq!(edited.open().err().map(|error| error.kind()), Some(ErrorKind::InvalidArgument));
}

#[test]
fn closing_keeps_the_memory_of_a_read_that_the_peer_can_still_fill() {
    const LEN: usize = 1 << 20;
    let info = offer(Hints::new().provider("ofi:shm"));
    let (reader, owner) = (Side::open(&info), Side::open(&info));
    let window = owner.domain.window(vec![7; LEN].into(), &WindowConfig::new(Access::READ)).unwrap();
    let address = owner.endpoint.address().unwrap();
    let peer = reader.peers.insert(&address).unwrap();
    let (options, start) = (RmaOptions::at(&window.descriptor(), 0).peer(peer), Instant::now());
    while let Err(refused) = reader.endpoint.read(vec![0; LEN].into(), LEN, &options) {
        assert!(refused.fault.would_block() && start.elapsed() < Duration::from_secs(20), "{refused:?}");
        owner.domain.progress();
        reader.domain.progress();
    }
    reader.endpoint.close().unwrap();
    // libfabric 2.6 crashes if it serves a closed endpoint of its own process, so the owner is never run again.
    std::mem::forget(owner);
    let name = std::str::from_utf8(address.as_opaque().unwrap()).unwrap().trim_end_matches('\0');
    std::fs::remove_file(name.replace("fi_shm://", "/dev/shm/")).unwrap();

    let mut done = Vec::new();
    assert_eq!(reader.queue.read(&mut done, 1), 1);
    assert_eq!((done[0].status.unwrap_err().kind(), done[0].memory.capacity()), (ErrorKind::Cancelled, 0));
}
