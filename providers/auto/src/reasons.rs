//! Why a faster path was passed over. The slower one works, so nothing else would tell the user.

use ferrofab_core::{Address, Error, ErrorKind, Fault};
use ferrofab_os::internal::{after_unlock, warn_once};

/// Why other hosts are reached by tcp.
pub(crate) fn for_tcp(verbs_refusal: &Error) -> String {
    format!("auto reaches other hosts by tcp, not verbs: {}", verbs_refusal.message())
}

pub(crate) fn warn_of_tcp(reason: &str) {
    // On a host without a device, nothing has been passed over.
    if std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some()) {
        warn_once("verbs", reason);
    }
}

/// Why this process cannot accept links by shm, if it cannot.
pub(crate) fn for_no_shm() -> Option<String> {
    let error = ferrofab_shm::Shm::try_memory().err()?;
    Some(format!("auto reaches this host by the network, not shm: cannot make a link's memory: {error}"))
}

/// Warns that a link goes by `path` because a dial by shm ended in `fault`, unless its peer is on another host.
pub(crate) fn warn_of_network(peer: Address, path: &'static str, fault: Fault) {
    let cause = match (fault.kind(), fault.os_code()) {
        (ErrorKind::Unreachable, None) => return,
        (ErrorKind::Unreachable, Some(_)) => "its provider is not auto".to_owned(),
        _ => fault.to_string(),
    };
    after_unlock(move || {
        warn_once(&cause, format_args!("auto reaches {peer} on this host by {path}, not shm: {cause}"))
    });
}

fn warn(topic: String, warning: String) {
    after_unlock(move || warn_once(&topic, warning));
}

/// Warns that a peer with an RDMA port is reached by tcp.
pub(crate) fn warn_of_no_route(peer: Address, fault: Fault) {
    warn(fault.to_string(), format!("auto reaches {peer} by tcp, not verbs: {fault}"));
}

pub(crate) fn warn_of_listener(error: Error) {
    warn("verbs listener".into(), format!("auto is reached by tcp, not verbs: {error}"));
}

pub(crate) fn warn_of_memory(error: Error) {
    warn("verbs memory".into(), format!("auto copies what it cannot register: {error}"));
}
