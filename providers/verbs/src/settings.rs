//! The provider's settings, and the device's codes for them.

use std::time::Duration;

use ferrofab_core::Result;
use ferrofab_core::settings::{Setting, Settings, Value};
use ferrofab_engine::Timeouts;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::ledger;
use crate::sys::device::{Limits, Port};
use crate::sys::queue_pair::Retries;

macro_rules! declare {
    ($($id:ident = $name:literal, $default:literal, $help:literal;)*) => {
        $(static $id: Setting = Setting::new($name, $default, $help);)*
        pub(crate) static ALL: &[&Setting] = &[$(&$id),*];
    };
}

declare! {
    DEVICE = "verbs_device", "", "The RDMA device to use, such as mlx5_0. By default, any with an active port.";
    PORT = "verbs_port", "", "The device's port to use, from 1. By default, any that is active.";
    CONNECT = "verbs_connect", "rdma_cm", "How links are set up: rdma_cm, or tcp, which a port with no IP address always uses. All peers must agree.";
    GID_INDEX = "verbs_gid_index", "", "The entry of the port's GID table to use. By default, a routable one.";
    BUFFER_SIZE = "verbs_buffer_size", "8KiB", "The size of each registered send and receive buffer, rounded up to 64 bytes.";
    RECEIVE_BUFFERS = "verbs_receive_buffers", "256", "The buffers in a domain's shared receive queue, for its first link. It grows by a little more for each further one.";
    RECEIVE_MEMORY = "verbs_receive_memory", "72MiB", "How far the shared receive queue grows, within a quarter of the limit on locked memory.";
    CACHE_SIZE = "verbs_cache_size", "1GiB", "The program's memory that a domain keeps registered, within half of the limit on locked memory. 0 means none.";
    RELAXED_ORDERING = "verbs_relaxed_ordering", "yes", "Whether the device may reorder its accesses to memory that no peer writes.";
    PARTITION = "verbs_partition", "", "The partition key of links that are set up over TCP, such as 0x8001. By default, the first with full membership.";
    SERVICE_LEVEL = "verbs_service_level", "0", "The service level of links that are set up over TCP, from 0 to 15.";
    SEND_BUFFERS = "verbs_send_buffers", "128", "The send buffers of a domain. One link takes a third at most.";
    SEND_DEPTH = "verbs_send_depth", "128", "The work requests that one queue pair has outstanding.";
    SEND_BUDGET = "verbs_send_budget", "1536", "The work requests that a domain's links have outstanding together, beyond one each.";
    INLINE_SIZE = "verbs_inline_size", "192", "The longest send or write that is copied into its work request, if the device allows.";
    MAX_TRANSFER = "verbs_max_transfer", "1GiB", "The longest RDMA read or write in one work request, if the port allows.";
    TYPE_OF_SERVICE = "verbs_type_of_service", "", "The IP type of service, from 0 to 255, which picks the traffic class.";
    ACK_TIMEOUT = "verbs_ack_timeout", "", "How long the device waits before it sends a packet again. By default, it follows peer_timeout.";
    RETRY_COUNT = "verbs_retry_count", "6", "How often the device sends a packet again before the link fails, up to 6.";
    RNR_DELAY = "verbs_rnr_delay", "1ms", "How long a peer's device waits when the shared receive queue is empty.";
}

/// Buffer sizes are multiples of this.
pub(crate) const BUFFER_UNIT: usize = 64;

/// The smallest buffer. It holds the longest head of a send.
pub(crate) const MIN_BUFFER: usize = 256;

/// How links are set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Setup {
    RdmaCm,
    Tcp,
}

impl Value for Setup {
    fn parse(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().replace(['_', '-'], "").as_str() {
            "rdmacm" | "cm" => Ok(Self::RdmaCm),
            "tcp" | "socket" => Ok(Self::Tcp),
            _ => Err(format!("{text:?} is not rdma_cm or tcp")),
        }
    }
}

/// The settings in force.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) device: Option<String>,
    pub(crate) port: Option<u8>,
    pub(crate) setup: Setup,
    pub(crate) gid_index: Option<u8>,
    pub(crate) buffer_size: usize,
    pub(crate) receive_buffers: usize,
    /// How far the shared receive queue grows.
    pub(crate) most_receive_buffers: usize,
    pub(crate) cache_size: usize,
    pub(crate) relaxed_ordering: bool,
    pub(crate) partition: Option<u16>,
    pub(crate) service_level: u8,
    pub(crate) send_buffers: usize,
    pub(crate) send_depth: usize,
    pub(crate) send_budget: usize,
    pub(crate) inline_size: usize,
    pub(crate) max_transfer: usize,
    pub(crate) type_of_service: Option<u8>,
    pub(crate) retries: Retries,
    pub(crate) timeouts: Timeouts,
}

impl Config {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let count = |setting, min: usize, max: usize| settings.get_within(setting, min, max);
        let timeouts = Timeouts::read(settings)?;
        // Soft-RoCE reads a count of 7 as "for ever".
        let retry_count = settings.get_within(&RETRY_COUNT, 0_u8, 6)?;
        // The retries get a third of the deadline: some devices take twice as long as they are told, and an
        // idle link is probed only after a quarter of it. Beyond 4 s, one lost packet would cost too much.
        let fitting = (timeouts.peer / 3 / (u32::from(retry_count) + 1)).min(Duration::from_millis(4300));
        let ack_timeout = settings.get::<Option<Duration>>(&ACK_TIMEOUT)?.unwrap_or(fitting);
        let buffer_size = count(&BUFFER_SIZE, MIN_BUFFER, 1 << 20)?.next_multiple_of(BUFFER_UNIT);
        let receive_buffers = count(&RECEIVE_BUFFERS, 2, 1 << ledger::INDEX_BITS)?;
        let lockable = lockable_bytes();
        let receive_memory = settings.get::<usize>(&RECEIVE_MEMORY)?.min(lockable / 4);
        Ok(Self {
            device: settings.get(&DEVICE)?,
            port: settings.get(&PORT)?,
            setup: settings.get(&CONNECT)?,
            gid_index: settings.get(&GID_INDEX)?,
            buffer_size,
            receive_buffers,
            most_receive_buffers: (receive_memory / buffer_size)
                .clamp(receive_buffers, 1 << ledger::INDEX_BITS),
            cache_size: settings.get::<usize>(&CACHE_SIZE)?.min(lockable / 2),
            relaxed_ordering: settings.get(&RELAXED_ORDERING)?,
            partition: settings.get(&PARTITION)?,
            service_level: settings.get_within(&SERVICE_LEVEL, 0, 15)?,
            send_buffers: count(&SEND_BUFFERS, 1, 1 << 20)?,
            send_depth: count(&SEND_DEPTH, 2, 1 << 16)?,
            send_budget: count(&SEND_BUDGET, 1, 1 << 20)?,
            inline_size: count(&INLINE_SIZE, 0, 1024)?,
            max_transfer: count(&MAX_TRANSFER, 4096, 1 << 30)?,
            type_of_service: settings.get(&TYPE_OF_SERVICE)?,
            retries: Retries {
                ack_timeout: ack_timeout_code(ack_timeout),
                count: retry_count,
                rnr_delay: rnr_delay_code(settings.get(&RNR_DELAY)?),
            },
            timeouts,
        })
    }

    /// Lowers what the device or the port cannot give. A quarter of the completion queue is left for links.
    pub(crate) fn fit(mut self, limits: &Limits, port: &Port) -> Self {
        self.receive_buffers = self.receive_buffers.min(limits.receive_depth).min(limits.completions / 4);
        self.most_receive_buffers =
            self.most_receive_buffers.min(limits.receive_depth).min(limits.completions / 2);
        self.send_budget = self.send_budget.min(limits.completions / 4);
        self.send_depth = self.send_depth.min(limits.send_depth);
        self.max_transfer = self.max_transfer.min(port.max_message).max(1);
        self
    }
}

/// The limit on locked memory, unless this process may ignore it.
pub(crate) fn lockable_bytes() -> usize {
    let exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let limit = getrlimit(Resource::Memlock).current.filter(|_| !exempt);
    limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// The code of the longest timeout within `time`. Code `n` is 4.096 us times 2 to the `n`, and 0 is "never".
fn ack_timeout_code(time: Duration) -> u8 {
    (time.as_nanos() / 4096).max(1).ilog2().clamp(1, 31) as u8
}

/// The code of the longest delay within `time`. Codes from 1 are 10 us times 1, 2, 3, 4, 6, 8, 12 and so on.
fn rnr_delay_code(time: Duration) -> u8 {
    let tens_of_microseconds = |code: u8| (2 + u128::from(code % 2)) << (code / 2 - 1);
    (2..32).rfind(|code| tens_of_microseconds(*code) * 10 <= time.as_micros()).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_become_the_codes_of_the_specification() {
        let delays = [0, 10, 20, 30, 640, 1000, 1280, 491_520, 9_000_000];
        assert_eq!(delays.map(Duration::from_micros).map(rnr_delay_code), [1, 1, 2, 3, 12, 13, 14, 31, 31]);
        let timeouts = [0, 67, 68, 1074, u64::MAX];
        assert_eq!(timeouts.map(Duration::from_millis).map(ack_timeout_code), [1, 13, 14, 18, 31]);
    }

    #[test]
    fn the_default_buffers_leave_most_of_8_mib_free() {
        let config = Config::read(&Settings::default()).unwrap();
        assert_eq!((config.send_buffers + config.receive_buffers) * config.buffer_size, 3 << 20);
    }
}
