//! When discovery uses libfabric, and what it says when it cannot.

use ferrofab::{Capabilities, EndpointType, ErrorKind, Hints, discover};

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
