//! Two endpoints, and one tagged message between them.
#![forbid(unsafe_code)]
use ferrofab::{EndpointConfig, Hints, RecvOptions, Result, SendOptions};

fn main() -> Result<()> {
    let domain = ferrofab::open(&Hints::new().source("127.0.0.1"))?.domain()?;
    let (peers, queue) = (domain.address_vector()?, domain.completion_queue()?);
    let sender = domain.endpoint(&EndpointConfig::rdm(&peers, &queue))?;
    let receiver = domain.endpoint(&EndpointConfig::rdm(&peers, &queue))?;
    let peer = peers.insert(&receiver.address()?)?;

    receiver.recv(Vec::with_capacity(64).into(), &RecvOptions::new().tag(7))?;
    sender.send(b"hello".to_vec().into(), &SendOptions::to(peer).tag(7))?;

    for _ in 0..2 {
        let done = queue.next_success()?;
        assert_eq!(done.bytes(), b"hello");
        println!("{:?} of {} bytes with tag {}", done.operation, done.len, done.tag);
    }
    Ok(())
}
