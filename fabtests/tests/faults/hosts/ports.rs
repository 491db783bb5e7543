//! Which ports are taken, and when they are free again.

use std::any::Any;
use std::io::Read;

use ferrofab::{Address, CompletionLevel, ErrorKind, RecvOptions, Result, SendOptions};
use rustix::process::Signal;

use crate::host::{Host, PATIENCE, Service, is_rdm, next, parse_address, provider, success};
use crate::local::confine::is_isolated;
use crate::peers::{self, Clients, NEVER};
use crate::process::Process;

/// An RDM endpoint or a listener, and its address.
fn listen(host: &Host, address: Option<&Address>) -> Result<(Box<dyn Any>, Address)> {
    if is_rdm() {
        let mut config = host.config(&host.queue);
        config.address = address.cloned();
        let endpoint = host.domain.endpoint(&config)?;
        return endpoint.address().map(|address| (Box::new(endpoint) as _, address));
    }
    let listener = host.fabric.listen(address, &host.events)?;
    let address = listener.address();
    Ok((Box::new(listener), address))
}

/// Whether no other scenario can take this one's ports. Soft-RoCE crosses no namespace, but there the system hands out
/// only ports from 32768 up.
fn has_own_ports() -> bool {
    provider() == "verbs" || is_isolated()
}

/// The first of a few ports that the system does not hand out, and that differ between scenarios.
fn first_port(scenario: u16) -> u16 {
    12_000 + 20 * scenario + 10 * u16::from(is_rdm())
}

fn at_port(host: &Host, port: u16) -> Address {
    let mut socket = host.fabric.info().address.socket().unwrap();
    socket.set_port(port);
    socket.into()
}

pub fn range() {
    if !has_own_ports() {
        return;
    }
    let first = first_port(0);
    let range = format!("{first} - {}", first + 2);
    let settings = [("port_range", &*range)];
    let (mut service, host) = (Service::open(&settings), Host::open(&settings));
    let [one, other] = [(); 2].map(|()| listen(&host, None).unwrap());
    let mut ports = [&service.address, &one.1, &other.1].map(|address| address.socket().unwrap().port());
    ports.sort_unstable();
    assert_eq!(ports, [first, first + 1, first + 2]);
    Clients::start(&service, &[], 1, 1).serve(&mut service);

    let full = listen(&host, None).unwrap_err();
    assert!(full.kind() == ErrorKind::InUse && full.message().contains("port_range"), "{full}");
    let outside = at_port(&host, first + 5);
    assert_eq!(listen(&host, Some(&outside)).unwrap().1, outside);
    drop(one.0);
    assert_eq!(listen(&host, None).unwrap().1, one.1);
}

/// Forks a child that never calls the library, and lives until `input` ends.
fn fork_worker(mut input: impl Read, in_child: impl FnOnce()) {
    // SAFETY: the child takes no lock that a thread of the library could hold, and leaves without unwinding.
    unsafe {
        if libc::fork() == 0 {
            in_child();
            libc::_exit(input.read(&mut [0]).is_err().into());
        }
    }
}

pub fn closed_beside_a_worker() {
    if !has_own_ports() {
        return;
    }
    let host = Host::open(&[]);
    let address = at_port(&host, first_port(1));
    let (input, lifeline) = std::io::pipe().unwrap();
    let mut lifeline = Some(lifeline);
    // In some rounds the worker has not yet run.
    for _ in 0..10 {
        let listening = listen(&host, Some(&address)).unwrap();
        fork_worker(&input, || drop(lifeline.take()));
        assert_eq!(listen(&host, Some(&address)).unwrap_err().kind(), ErrorKind::InUse);
        drop(listening);
    }
}

/// Forks a worker once it has had a message. The worker lives until the standard input ends.
pub fn forking_server() {
    let mut service = Service::open(&[]);
    println!("{}", service.address);
    service.receiver.recv(Vec::new().into(), &RecvOptions::new()).unwrap();
    service.serve(PATIENCE).unwrap();
    fork_worker(std::io::stdin(), || println!("forked"));
    loop {
        service.serve(PATIENCE);
    }
}

pub fn killed_beside_a_worker() {
    if !has_own_ports() {
        return;
    }
    let (input, _lifeline) = std::io::pipe().unwrap();
    let mut command = peers::command(&[], "forking_server", &[("port_range", &first_port(2).to_string())]);
    let mut server = Process::start(command.stdin(input));
    let (host, address) = (Host::open(&[]), parse_address(&server.line()));
    let endpoint = host.endpoint();
    let to = SendOptions::to(host.dial(&endpoint, &address)).level(CompletionLevel::Matched);
    endpoint.send(Vec::new().into(), &to).unwrap();
    success(&host.queue);
    assert_eq!(server.line(), "forked");

    endpoint.send(Vec::new().into(), &to.tag(NEVER)).unwrap();
    server.signal(Signal::KILL);
    server.wait();
    assert_eq!(next(&host.queue).status.unwrap_err().kind(), ErrorKind::PeerLost);
    // The RDMA connection manager frees a dead process's port a little later.
    crate::local::wait_until("the port", || listen(&host, Some(&address)).is_ok());
}
