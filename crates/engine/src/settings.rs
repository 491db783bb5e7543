//! The settings that hold on every provider.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use ferrofab_core::settings::{Setting, Settings};
use ferrofab_core::{Error, ErrorKind, Result};

use crate::Profile;
use crate::amount::Amount;
use crate::bond::{MAX_RAILS, MAX_REPLAY, MIN_REPLAY};
use crate::limits::{MAX_DEPTH, MAX_KEY_FILE, MAX_PAYLOAD, MAX_PRIVATE_DATA};
use crate::ports::PortRange;

/// Declares each setting, and the list of them all.
macro_rules! declare {
    ($($id:ident = $name:literal, $default:literal, $help:literal $(, $mark:ident)?;)*) => {
        $(static $id: Setting = Setting::new($name, $default, $help)$(.$mark())?;)*

        /// The settings that the engine reads, for [`Provider::settings`](ferrofab_core::Provider::settings).
        pub fn settings() -> Vec<&'static Setting> {
            vec![$(&$id),*]
        }
    };
}

declare! {
    EAGER_LIMIT = "eager_limit", "", "The longest message sent before its receive is posted. Each provider has its own default.";
    CHUNK_SIZE = "chunk_size", "", "The size of the frames that bulk data is cut into. Each provider has its own default.";
    TRANSMIT_DEPTH = "transmit_depth", "4096", "The operations that an endpoint's own transmit context holds at once.";
    RECEIVE_DEPTH = "receive_depth", "1M", "The receives that one receive context holds at once.";
    UNEXPECTED_BYTES = "unexpected_bytes", "16MiB", "The payload of unmatched messages that a receive context keeps before senders must keep it.";
    UNEXPECTED_MESSAGES = "unexpected_messages", "128k", "The unmatched messages that a receive context admits before senders are slowed.";
    CREDIT_BYTES = "credit_bytes", "64KiB", "The payload that each link may always have unmatched or on its way.";
    CREDIT_MESSAGES = "credit_messages", "256", "The messages that each link may always have unmatched or on their way.";
    CONNECT_TIMEOUT = "connect_timeout", "30s", "How long a dial may go unanswered by the peer's host, and a stranger may stay silent.";
    PEER_TIMEOUT = "peer_timeout", "30s", "How long a peer's host may be silent before its link fails.";
    CLOSE_TIMEOUT = "close_timeout", "10s", "How long closing an endpoint waits for its completed sends to leave.";
    RESUME_TIMEOUT = "resume_timeout", "", "How long a link that has broken may take to connect again, with nothing lost. By default it fails at once.";
    RAILS = "rails", "", "The network interfaces or RDMA ports to spread each link over, such as eth0,eth1 or mlx5_0,mlx5_1:1.";
    REPLAY_BUFFER = "replay_buffer", "8MiB", "With resume_timeout or rails: the unacknowledged bytes that each link may have.";
    ACCEPT_TIMEOUT = "accept_timeout", "", "How long the peer of an accepted MSG request may take to finish connecting. By default it is waited for.";
    CANCEL_TIMEOUT = "cancel_timeout", "1s", "How long an operation that is too far on to be undone may take to finish, once it is cancelled.";
    MAX_LINKS = "max_links", "", "The links that a domain keeps before it closes idle RDM ones. By default it does so when descriptors run short.";
    SPIN_TIME = "spin_time", "20us", "How long a blocking wait polls before it sleeps.";
    YIELD_AFTER = "yield_after", "4096", "The empty reads of a completion queue after which a spinning thread offers its core to others. 0 means never.";
    FAST_PATH = "fast_path", "yes", "Whether plain messages take the fast path. Turning it off changes nothing but the speed.";
    PORT_RANGE = "port_range", "", "The ports to listen on when an address names none, such as 20100-20140.";
    JOB_KEY = "job_key", "", "A secret that peers must prove before they are admitted.", secret;
    JOB_KEY_FILE = "job_key_file", "", "A file that holds the job key. White space around the key is ignored.";
}

/// The deadlines that a transport keeps.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timeouts {
    /// How long a dial may go unanswered by the peer's kernel or device.
    pub connect: Duration,
    /// How long the peer's kernel or device may be silent on an established link.
    pub peer: Duration,
}

/// Whether a job key is set, for a provider that cannot honour one.
pub fn has_job_key(settings: &Settings) -> bool {
    [&JOB_KEY, &JOB_KEY_FILE].iter().any(|setting| !settings.text(setting).is_empty())
}

/// The rails that the settings name, in order.
pub fn rail_names(settings: &Settings) -> Result<Vec<String>> {
    let text = settings.text(&RAILS);
    let names = text.split(|each: char| each == ',' || each == ';' || each.is_whitespace());
    let names = Vec::from_iter(names.filter(|name| !name.is_empty()).map(String::from));
    let twice =
        (1..names.len()).find(|at| names[..*at].iter().any(|name| name.eq_ignore_ascii_case(&names[*at])));
    let why = match twice {
        Some(at) => format!(
            "{:?} is named twice; for several connections on one interface, set tcp_connections",
            names[at]
        ),
        None if names.len() > MAX_RAILS => {
            format!("{} rails are named, and the most is {MAX_RAILS}", names.len())
        }
        None => return Ok(names),
    };
    Err(Error::new(ErrorKind::InvalidArgument, format!("setting rails: {why}")))
}

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

impl Timeouts {
    /// The values in force.
    pub fn read(settings: &Settings) -> Result<Self> {
        let read = |setting| settings.get_within(setting, Duration::from_millis(1), YEAR);
        Ok(Self { connect: read(&CONNECT_TIMEOUT)?, peer: read(&PEER_TIMEOUT)? })
    }
}

/// The engine's settings, read and checked.
#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) profile: Profile,
    pub(crate) eager_limit: Option<usize>,
    pub(crate) chunk_size: Option<usize>,
    pub(crate) transmit_depth: usize,
    pub(crate) receive_depth: usize,
    /// What a receive context keeps of unmatched messages.
    pub(crate) budget: Amount,
    /// The credit that each link has whatever the others hold.
    pub(crate) reserve: Amount,
    pub(crate) timeouts: Timeouts,
    pub(crate) close_timeout: Duration,
    /// Zero without resumption.
    pub(crate) resume_timeout: Duration,
    pub(crate) names_rails: bool,
    pub(crate) replay_buffer: usize,
    pub(crate) accept_timeout: Option<Duration>,
    pub(crate) cancel_timeout: Duration,
    pub(crate) max_links: usize,
    pub(crate) spin_time: Duration,
    pub(crate) yield_after: u32,
    pub(crate) fast_path: bool,
    pub(crate) port_range: Option<PortRange>,
    /// Derived from the job key, or from the empty one.
    pub(crate) proof_key: [u8; 32],
    /// Only with a job key.
    pub(crate) datagram_key: Option<[u8; 32]>,
}

impl Config {
    pub(crate) fn read(settings: &Settings, mut profile: Profile) -> Result<Self> {
        profile.max_private_data = profile.max_private_data.min(MAX_PRIVATE_DATA);
        Ok(Self {
            profile,
            eager_limit: settings.get_optional_within(&EAGER_LIMIT, 0, MAX_PAYLOAD)?,
            chunk_size: settings.get_optional_within(&CHUNK_SIZE, 64, MAX_PAYLOAD)?,
            transmit_depth: settings.get_within(&TRANSMIT_DEPTH, 1, MAX_DEPTH)?,
            receive_depth: settings.get_within(&RECEIVE_DEPTH, 1, MAX_DEPTH)?,
            budget: Amount {
                messages: settings.get_within(&UNEXPECTED_MESSAGES, 1, MAX_DEPTH)?,
                bytes: settings.get_within(&UNEXPECTED_BYTES, 1, usize::MAX / 4)?,
            },
            reserve: Amount {
                messages: settings.get_within(&CREDIT_MESSAGES, 1, u16::MAX.into())?,
                bytes: settings.get_within(&CREDIT_BYTES, 0, MAX_PAYLOAD)?,
            },
            timeouts: Timeouts::read(settings)?,
            close_timeout: settings.get_within(&CLOSE_TIMEOUT, Duration::ZERO, YEAR)?,
            resume_timeout: unless_off(settings, &RESUME_TIMEOUT, |it| {
                settings.get_optional_within(it, Duration::ZERO, YEAR)
            })?
            .unwrap_or_default(),
            names_rails: !rail_names(settings)?.is_empty(),
            replay_buffer: settings.get_within(&REPLAY_BUFFER, MIN_REPLAY, MAX_REPLAY)?,
            accept_timeout: unless_off(settings, &ACCEPT_TIMEOUT, |it| {
                settings.get_optional_within(it, Duration::from_millis(1), YEAR)
            })?,
            cancel_timeout: settings.get_within(&CANCEL_TIMEOUT, Duration::ZERO, YEAR)?,
            max_links: settings.get_optional_within(&MAX_LINKS, 1, usize::MAX)?.unwrap_or(usize::MAX),
            spin_time: settings.get_within(&SPIN_TIME, Duration::ZERO, YEAR)?,
            yield_after: settings.get(&YIELD_AFTER)?,
            fast_path: settings.get(&FAST_PATH)?,
            port_range: unless_off(settings, &PORT_RANGE, |it| settings.get(it))?,
            proof_key: blake3::derive_key("ferrofab job key, version 1", &job_key(settings)?),
            datagram_key: Some(job_key(settings)?)
                .filter(|key| !key.is_empty())
                .map(|key| blake3::derive_key("ferrofab datagram key, version 1", &key)),
        })
    }
}

fn job_key(settings: &Settings) -> Result<Vec<u8>> {
    let key = settings.text(&JOB_KEY);
    let path = settings.text(&JOB_KEY_FILE);
    let invalid =
        |why: String| Error::new(ErrorKind::InvalidArgument, format!("setting job_key_file: {why}"));
    if path.is_empty() {
        return Ok(key.into_bytes());
    }
    if !key.is_empty() {
        return Err(invalid("job_key is set too; set only one".into()));
    }
    let mut contents = Vec::new();
    File::open(&path)
        .and_then(|file| file.take(MAX_KEY_FILE as u64 + 1).read_to_end(&mut contents))
        .map_err(|error| invalid(format!("cannot read {path:?}: {error}")))?;
    if contents.len() > MAX_KEY_FILE {
        return Err(invalid(format!("{path:?} is longer than {MAX_KEY_FILE} bytes")));
    }
    match contents.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&contents).trim_ascii() {
        [] => Err(invalid(format!("{path:?} holds no key"))),
        key => Ok(key.to_vec()),
    }
}

/// For a setting that does nothing by default, which people also write as a word.
fn unless_off<T>(
    settings: &Settings,
    setting: &Setting,
    read: impl FnOnce(&Setting) -> Result<Option<T>>,
) -> Result<Option<T>> {
    if matches!(&*settings.text(setting).to_lowercase(), "off" | "none" | "any") {
        Ok(None)
    } else {
        read(setting)
    }
}
