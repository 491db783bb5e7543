//! One side of a running case, and how it talks to the other.

use std::any::Any;
use std::sync::{Arc, Mutex};

use ferrofab_core::{
    Address, Capabilities, CompletionLevel, CompletionQueue, Domain, DomainConfig, EndpointType, Fabric,
    Hints, Info, Provider, WindowDescriptor,
};

use super::channel::Kind;
use super::failure::Weight;
use super::supervisor::{GRACE, Job, Line, Role, lock};
use super::{Case, Failure, Options, Outcome, Pattern, Target};

/// One side of a running case, with a fabric and a domain of its own.
///
/// Every wait here sleeps, progresses the domain, and fails at the deadline or when the other side fails.
/// When the case returns, the side goes on progressing until the other has finished too.
pub struct Side {
    /// The provider under test.
    pub provider: Arc<dyn Provider>,
    /// The hints that it was opened with, the case's settings among them.
    pub hints: Hints,
    /// What it offered.
    pub info: Info,
    /// The endpoint type of this run.
    pub endpoint_type: EndpointType,
    /// What the command line asks for.
    pub options: Options,
    /// This side's domain.
    pub domain: Arc<dyn Domain>,
    /// This side's fabric.
    pub fabric: Arc<dyn Fabric>,
    role: Role,
    pub(super) polls: bool,
    pub(crate) line: Arc<Line>,
    /// For each domain, a queue that nothing completes on, to progress it and to sleep on.
    pub(super) idle: Mutex<Vec<Arc<dyn CompletionQueue>>>,
    kept: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Side {
    pub(super) fn open(job: &Job, role: Role, line: Arc<Line>) -> Outcome<Self> {
        let Job { case, target, endpoint_type, options } = job.clone();
        let hints = case.settings.iter().fold(target.hints, |hints, (name, value)| hints.set(name, value));
        let unusable = |error| Failure::plain(Weight::Cause, error).during(target.provider.name());
        let mut offers = hints.ask(&*target.provider).map_err(unusable)?;
        let unclaimed = |info: &Info| match case.needs - info.capabilities {
            _ if !info.endpoint_types.contains(&endpoint_type) => Some(format!("{endpoint_type} endpoints")),
            missing => (!missing.is_empty()).then(|| missing.to_string()),
        };
        let info = offers.swap_remove(offers.iter().position(|info| unclaimed(info).is_none()).unwrap_or(0));
        if let Some(what) = unclaimed(&info) {
            return Err(Failure::unclaimed(&info, what));
        }
        let fabric = info.open()?;
        let domain = fabric.domain()?;
        let (idle, kept) = (Mutex::new(vec![domain.completion_queue()?]), Mutex::default());
        let provider = target.provider;
        let polls = case.polls || options.measure;
        Ok(Self {
            provider,
            hints,
            info,
            endpoint_type,
            options,
            domain,
            fabric,
            role,
            polls,
            line,
            idle,
            kept,
        })
    }

    /// This side again, in a fabric that is opened with further settings. The two do not progress each other.
    pub(crate) fn reopen(&self, settings: &[(&str, &str)]) -> Outcome<Self> {
        let hints = settings.iter().fold(self.hints.clone(), |hints, (name, value)| hints.set(name, value));
        let (case, target) = (Case::new(|_| Ok(())), Target { provider: Arc::clone(&self.provider), hints });
        let job = Job { case, target, endpoint_type: self.endpoint_type, options: self.options.clone() };
        Self::open(&job, self.role, Arc::clone(&self.line))
    }

    /// Whether this is the side that connects, and that leads a benchmark.
    pub fn is_client(&self) -> bool {
        self.role == Role::Client
    }

    /// Whether this is the side that listens.
    pub fn is_server(&self) -> bool {
        self.role == Role::Server
    }

    /// Whether the provider claims all of these.
    pub fn claims(&self, capabilities: Capabilities) -> bool {
        self.info.capabilities.contains(capabilities)
    }

    /// The level that promises most, of those that the provider has.
    pub fn surest_level(&self) -> CompletionLevel {
        if self.claims(Capabilities::MATCH_COMPLETE) {
            CompletionLevel::Matched
        } else {
            CompletionLevel::Delivered
        }
    }

    /// As [`Case::needs`](super::Case::needs), for what depends on the options.
    pub(crate) fn require(&self, capabilities: Capabilities) -> Outcome {
        let missing = capabilities - self.info.capabilities;
        if missing.is_empty() { Ok(()) } else { Err(Failure::unclaimed(&self.info, missing)) }
    }

    /// Opens another domain, which this side's waits progress too.
    pub fn open_domain(&self, config: &DomainConfig) -> Outcome<Arc<dyn Domain>> {
        let domain = self.fabric.domain_with(config)?;
        lock(&self.idle).push(domain.completion_queue()?);
        Ok(domain)
    }

    /// Holds `value` until both sides have finished. The last to be kept is the first to be dropped, so
    /// keep the memory behind raw operations before opening their endpoint.
    pub fn keep(&self, value: impl Any + Send) {
        lock(&self.kept).push(Box::new(value));
    }

    /// The payload numbered `id`, which is the same on both sides.
    pub fn pattern(&self, id: u64) -> Pattern {
        Pattern::new(self.options.seed).and(id)
    }

    /// The payload numbered `id` that this side sends. It differs from the other side's.
    pub fn outgoing(&self, id: u64) -> Pattern {
        self.pattern(id).and(self.is_client().into())
    }

    /// The other side's [`outgoing`](Self::outgoing).
    pub fn incoming(&self, id: u64) -> Pattern {
        self.pattern(id).and(self.is_server().into())
    }

    /// The sizes that were asked for, or else a few from empty to several chunks.
    pub fn sizes(&self) -> Vec<usize> {
        if !self.options.sizes.is_empty() {
            return self.options.sizes.clone();
        }
        // Fixed numbers, since two hosts need not have the same limits.
        vec![0, 1, 100, 4099, 300_001]
    }

    /// Waits until the other side has reached its barrier too.
    #[track_caller]
    pub fn barrier(&self) -> Outcome {
        self.meet(Kind::Barrier)
    }

    /// As [`barrier`](Self::barrier), without progress: this side is a program that computes.
    #[track_caller]
    pub fn barrier_without_progress(&self) -> Outcome {
        self.line.send(Kind::Barrier, &[])?;
        self.expect(Kind::Barrier, false).map(drop)
    }

    /// Sends bytes out of band, without waiting.
    pub fn tell(&self, bytes: &[u8]) -> Outcome {
        self.line.send(Kind::Bytes, bytes)
    }

    /// Waits for what the other side tells.
    #[track_caller]
    pub fn hear(&self) -> Outcome<Vec<u8>> {
        self.expect(Kind::Bytes, true)
    }

    /// Tells, then hears.
    #[track_caller]
    pub fn swap(&self, bytes: &[u8]) -> Outcome<Vec<u8>> {
        self.tell(bytes)?;
        self.hear()
    }

    /// Swaps a number for the other side's.
    #[track_caller]
    pub fn swap_number(&self, number: u64) -> Outcome<u64> {
        let bytes = self.swap(&number.to_le_bytes())?.try_into();
        Ok(u64::from_le_bytes(bytes.ok().ok_or(Failure::new("the other side told no number"))?))
    }

    /// Swaps an address for the other side's.
    #[track_caller]
    pub fn swap_address(&self, address: &Address) -> Outcome<Address> {
        Ok(Address::from_bytes(&self.swap(&address.to_bytes())?)?)
    }

    /// Swaps a window's descriptor for the other side's.
    #[track_caller]
    pub fn swap_window(&self, window: &WindowDescriptor) -> Outcome<WindowDescriptor> {
        Ok(WindowDescriptor::from_bytes(&self.swap(&window.to_bytes())?)?)
    }

    #[track_caller]
    pub(super) fn meet(&self, kind: Kind) -> Outcome {
        self.line.send(kind, &[])?;
        self.expect(kind, true).map(drop)
    }

    #[track_caller]
    fn expect(&self, kind: Kind, progress: bool) -> Outcome<Vec<u8>> {
        // The other side's own wait should run out first, since it can say what is missing.
        let mut deadline = self.deadline().later(GRACE);
        loop {
            self.line.arrival.clear();
            if let Some((found, body)) = self.line.take() {
                if found != kind {
                    let message =
                        format!("the sides are out of step: this is at {kind:?}, the other at {found:?}");
                    return Err(Failure::new(message));
                }
                self.advance();
                return Ok(body);
            }
            let slice = deadline.check("the other side")?;
            self.doze(slice, progress, Some(self.line.arrival.fd()))?;
        }
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        lock(&self.kept).drain(..).rev().for_each(drop);
    }
}
