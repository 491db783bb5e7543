//! When discovery uses libfabric, what it says when it cannot, and what the suite leaves untried there.

use std::time::Duration;

use ferrofab::{
    Access, Capabilities, EndpointConfig, EndpointType, ErrorKind, Hints, RmaOptions, WindowConfig, discover,
};

fn refusal(hints: Hints) -> String {
    let error = discover(&hints).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    error.message().into()
}

#[test]
fn it_is_named_as_people_type_and_claims_none_of_the_engines_guarantees() {
    let hints = Hints::new().provider(" OFI:Tcp\n").source("127.0.0.1").endpoint_type(EndpointType::Rdm);
    let offer = discover(&hints).unwrap().remove(0);
    assert!(offer.provider.starts_with("ofi:tcp") && offer.capabilities.contains(Capabilities::TAGGED));
    let guarantees = Capabilities::FAILURE_DETECTION | Capabilities::FLOW_CONTROL | Capabilities::JOB_KEY;
    assert!(!offer.capabilities.intersects(guarantees));
    assert_eq!(discover(&hints.provider(&offer.provider)).unwrap()[0].provider, offer.provider);
}

#[test]
fn without_libfabric_it_says_so_and_the_rest_works() {
    let hints = Hints::new().set("ofi_library", "libnone.so").source("127.0.0.1");
    assert!(refusal(hints.clone().provider("ofi")).contains("libfabric cannot be loaded: libnone.so"));
    assert!(discover(&hints).unwrap().iter().all(|offer| !offer.provider.starts_with("ofi")));
}

#[test]
fn a_job_key_is_never_ignored() {
    assert!(refusal(Hints::new().provider("ofi:tcp").set("job_key", "secret")).contains("a job key is set"));
}

#[test]
fn a_provider_that_libfabric_lacks_is_named() {
    assert!(refusal(Hints::new().provider("ofi:nonesuch")).contains("no usable provider \"nonesuch\""));
}

#[test]
fn a_read_that_its_window_closes_under_never_succeeds_with_other_bytes() {
    const SIZE: usize = 32 << 20;
    let fabric = ferrofab::open(&Hints::new().provider("ofi:tcp").source("127.0.0.1")).unwrap();
    let [(target, _, _, owner), (_, peers, queue, reader)] = [(); 2].map(|()| {
        let domain = fabric.domain().unwrap();
        let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
        let endpoint = domain.endpoint(&EndpointConfig::rdm(&peers, &queue)).unwrap();
        (domain, peers, queue, endpoint)
    });
    let window = target.window(vec![7; SIZE].into(), &WindowConfig::new(Access::READ)).unwrap();
    let at = RmaOptions::at(&window.descriptor(), 0).peer(peers.insert(&owner.address().unwrap()).unwrap());
    let turn = || {
        target.progress();
        queue.next(Some(Duration::from_millis(1))).unwrap()
    };
    while let Err(refused) = reader.read(Vec::with_capacity(SIZE).into(), SIZE, &at) {
        assert!(refused.fault.would_block() && turn().is_none());
    }
    // The target sends what the socket holds, and the reader takes none of it yet.
    for _ in 0..20 {
        target.progress();
        std::thread::sleep(Duration::from_millis(1));
    }
    drop(window);
    let done = std::iter::repeat_with(turn).take(60_000).flatten().next().unwrap();
    assert!(done.status.is_err() || done.bytes() == vec![7; SIZE]);
}
