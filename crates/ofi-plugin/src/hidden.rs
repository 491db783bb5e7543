//! The failures that the library reports and libfabric does not.

use std::collections::{HashMap, VecDeque};

use ferrofab::{Completion, EndpointId, ErrorKind, Fault, Memory, Operation};

use crate::entry::NO_MESSAGE;

/// The status of an entry that has been taken, but is still in the library's queue.
const TAKEN: Fault = Fault::new(ErrorKind::Cancelled, &"the plug-in has taken this entry");

#[derive(Default)]
pub(crate) struct Hidden {
    /// Receives of MSG endpoints whose peer has closed in good order, by endpoint and context. In libfabric they stay posted, and can
    /// be cancelled.
    stranded: HashMap<EndpointId, HashMap<u64, VecDeque<Completion>>>,
    /// Endpoints that are closing, whose operations vanish.
    closing: Vec<EndpointId>,
    /// The position in the queue up to which failures have been taken.
    swept: u64,
}

impl Hidden {
    /// Whether C is not to see a failure. If so, the entry is left for the reader to skip.
    pub(crate) fn takes(&mut self, failed: &mut Completion) -> bool {
        let receives = matches!(failed.operation, Operation::Recv | Operation::Release);
        match failed.status {
            Ok(()) => return false,
            Err(fault) if fault == NO_MESSAGE => return false,
            Err(fault) if fault == TAKEN || self.closing.contains(&failed.endpoint) => {}
            Err(fault) if receives && fault.kind() == ErrorKind::PeerClosed && failed.len == 0 => {
                let blank = Completion::new(Operation::Recv, 0, EndpointId::NONE, Memory::empty());
                self.strand(std::mem::replace(failed, blank));
            }
            Err(_) => return false,
        }
        failed.status = Err(TAKEN);
        true
    }

    /// Takes what it can of the `entries` from `position` on, looking at each only once.
    pub(crate) fn sweep(&mut self, position: u64, entries: &mut [Completion]) {
        let seen = self.swept.saturating_sub(position) as usize;
        self.swept = position + entries.len() as u64;
        entries.iter_mut().skip(seen).for_each(|entry| _ = self.takes(entry));
    }

    pub(crate) fn strand(&mut self, receive: Completion) {
        self.stranded
            .entry(receive.endpoint)
            .or_default()
            .entry(receive.context)
            .or_default()
            .push_back(receive);
    }

    /// The completion of a stranded receive that is cancelled.
    pub(crate) fn cancel(&mut self, endpoint: EndpointId, context: u64) -> Option<Completion> {
        let receives = self.stranded.get_mut(&endpoint)?;
        let mut alike = receives.remove(&context)?;
        let mut oldest = alike.pop_front()?;
        receives.extend((!alike.is_empty()).then_some((context, alike)));
        oldest.status = Err(Fault::new(ErrorKind::Cancelled, &"the program cancelled it"));
        Some(oldest)
    }

    pub(crate) fn start_closing(&mut self, endpoint: EndpointId) {
        self.closing.push(endpoint);
    }

    pub(crate) fn finish_closing(&mut self, endpoint: EndpointId) {
        self.closing.retain(|each| *each != endpoint);
        self.stranded.remove(&endpoint);
    }
}
