//! Senders that end before their receiver has read anything.

use std::time::{Duration, Instant};

use fabtest::Pattern;
use ferrofab::{RecvOptions, SendOptions};

use crate::host::{Host, PATIENCE, Service, parse_address, provider, success};
use crate::peers::{self, argument};
use crate::process::Process;

const SIZE: usize = 1000;
const LATE: Duration = Duration::from_millis(300);

/// On tcp, more than the receiver's socket takes, so the last are in the sender's kernel when it ends.
fn count() -> u64 {
    if provider() == "tcp" { 600 } else { 5 }
}

/// Its arguments are an address, and `close` or `exit`.
pub fn sender() {
    let host = Host::open(&[]);
    let endpoint = host.endpoint();
    let to = SendOptions::to(host.dial(&endpoint, &parse_address(&argument(0))));
    for number in 0..=count() {
        let message = Pattern::new(number).bytes(SIZE);
        if number == count() {
            endpoint.inject(&message, &to).unwrap();
        } else {
            endpoint.send(message.into(), &to).unwrap();
            success(&host.queue);
        }
    }
    if argument(1) == "close" {
        endpoint.close().unwrap();
    }
    std::process::exit(0);
}

pub fn sends_outlast_their_sender() {
    let mut service = Service::open(&[("credit_bytes", "1MiB"), ("credit_messages", "1000")]);
    service.keeps_endpoints = true;
    for ending in ["exit", "close"] {
        let mut command = peers::command(&[], "parting_sender", &[]);
        let mut sender = Process::start(command.args([&service.address.to_string(), ending]));
        for number in 0..=count() {
            service.receiver.recv(Vec::with_capacity(SIZE).into(), &RecvOptions::new()).unwrap();
            let done =
                service.serve(3 * PATIENCE).unwrap_or_else(|| panic!("{number} came before the {ending}"));
            assert_eq!(done.status, Ok(()));
            assert!(done.bytes() == Pattern::new(number).bytes(SIZE), "the bytes of message {number}");
            // A close may wait for the receiver, which then only starts late.
            let start = Instant::now();
            while number == 0 && !sender.has_finished() && (ending == "exit" || start.elapsed() < LATE) {
                std::thread::sleep(Duration::from_millis(1));
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        service.serve_until("the sender to end", |_| sender.has_finished());
    }
}
