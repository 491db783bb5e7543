//! Connections to a listener from programs that are not its peers.

use std::io::{self, Read};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ferrofab::{Address, RecvOptions};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::host::{Service, Settings, is_rdm, parse_address, provider};
use crate::peers::{self, Clients, argument};
use crate::process::{Process, descriptors};
use crate::resources::take_descriptors;

/// A kind of socket that a provider listens on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Door {
    Tcp,
    Unix,
}

impl Door {
    fn all() -> &'static [Self] {
        match &*provider() {
            "shm" => &[Self::Unix],
            "auto" => &[Self::Tcp, Self::Unix],
            _ => &[Self::Tcp],
        }
    }

    fn knock(self, address: &Address, words: &[u8]) -> Socket {
        let (domain, kind, name, prefix) = match self {
            Self::Tcp => (Domain::IPV4, Type::STREAM, address.socket().unwrap().into(), &[][..]),
            Self::Unix => {
                let name = SockAddr::unix(format!("\0ferrofab/{}/{address}", provider())).unwrap();
                // A packet's first byte says that the rest belongs to the stream.
                (Domain::UNIX, Type::SEQPACKET, name, &[1][..])
            }
        };
        let socket = Socket::new(domain, kind, None).unwrap();
        socket.connect(&name).unwrap();
        if !words.is_empty() {
            socket.send(&[prefix, words].concat()).unwrap();
        }
        socket.set_nonblocking(true).unwrap();
        socket
    }
}

/// `rdma_cm` lets no stranger's bytes through, so verbs is tried with its other set-up, over TCP.
fn exposed() -> Settings<'static> {
    if provider() == "verbs" { &[("verbs_connect", "tcp")] } else { &[] }
}

fn is_closed(mut socket: &Socket) -> bool {
    match socket.read(&mut [0; 1024]) {
        Ok(len) => len == 0,
        Err(error) => error.kind() != io::ErrorKind::WouldBlock,
    }
}

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Logger;

impl io::Write for Logger {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn junk() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    tracing_subscriber::fmt().with_writer(|| Logger).init();
    let mut service = Service::open(&[exposed(), &[("connect_timeout", "1s")]].concat());
    // The magic, the version, whether it is MSG, and the length of the private data.
    let preamble =
        |version, len: u16| [&b"FFAB"[..], &[version, (!is_rdm()).into()], &len.to_le_bytes()].concat();
    // A message's header, before any proof of the job key.
    let early = |len: u32| [&preamble(1, 0)[..], &[10, 0, 0, 0], &len.to_le_bytes(), &[0; 24]].concat();
    let attempts = [
        (b"GET / HTTP/1.1\r\n\x1b[2J\r\n\r\n".to_vec(), "does not speak the ferrofab protocol"),
        (preamble(1, u16::MAX), "too long"),
        (preamble(2, 0), "different versions"),
        (early(0), "does not belong"),
        (early(u32::MAX), "too long"),
        (b"FFAB".to_vec(), "did not finish its handshake"),
        (Vec::new(), "did not finish its handshake"),
    ];
    Clients::start(&service, exposed(), 1, 1).serve(&mut service);
    service.serve_until("the client's link to close", |service| service.host.count("links_open") == 0);
    let before = descriptors();
    // Nothing of a stranger's may reach this.
    service.receiver.recv(Vec::with_capacity(100).into(), &RecvOptions::new().context(1)).unwrap();
    for door in Door::all() {
        for (words, cause) in &attempts {
            LOG.lock().unwrap().clear();
            let (start, stranger) = (Instant::now(), door.knock(&service.address, words));
            service.serve_until(cause, |_| is_closed(&stranger));
            let log = String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
            // verbs has a greeting of its own, which refuses all of these in the same words.
            let cause = if provider() == "verbs" { "link failed" } else { cause };
            assert!(log.contains(cause) && !log.contains('\x1b'), "{door:?}, {words:?}: {log:?}");
            assert!(!words.is_empty() || start.elapsed() >= TIMEOUT, "silence was not given its time");
        }
    }
    service.serve_until("descriptors to close", |_| descriptors() == before);
    assert!(service.receiver.cancel(1) && service.serve(Duration::ZERO).is_some());
    Clients::start(&service, exposed(), 1, 1).serve(&mut service);
}

/// Its arguments are an address, and how many silent connections to hold to each of its doors.
pub fn idlers() {
    let (address, count) = (parse_address(&argument(0)), argument(1).parse().unwrap());
    let knock = |door: &Door| (0..count).map(|_| door.knock(&address, &[])).collect::<Vec<_>>();
    let _held: Vec<_> = Door::all().iter().map(knock).collect();
    println!("ready");
    loop {
        std::thread::park();
    }
}

/// Real clients come behind `count` strangers, whose deadline is far off. Returns how long they took.
fn admit_behind(count: usize, spare_descriptors: Option<usize>) -> Duration {
    let mut service = Service::open(&[exposed(), &[("connect_timeout", "1h")]].concat());
    let before = descriptors();
    let mut idlers = peers::command(&[], "idlers", &[]);
    let mut idlers = Process::start(idlers.args([service.address.to_string(), count.to_string()]));
    idlers.line();
    let (start, clients) = (Instant::now(), Clients::start(&service, exposed(), 1, 4));
    let files = spare_descriptors.map(take_descriptors);
    clients.serve(&mut service);
    let taken = start.elapsed();
    if files.is_none() {
        assert!(descriptors() - before < MOST_STRANGERS + 50, "strangers are kept without limit");
    }
    taken
}

const MOST_STRANGERS: usize = 1024;

pub fn idle() {
    let count = MOST_STRANGERS + 200;
    println!("clients got in behind {count} strangers in {:.1?}", admit_behind(count, None));
}

pub fn idle_with_few_descriptors() {
    let count = crate::scaled(400, 400, 150);
    println!("clients got in behind {count} strangers in {:.1?}", admit_behind(count, Some(50)));
}
