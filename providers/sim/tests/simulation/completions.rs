//! Checks each completion against what was posted.

use std::hash::Hash;
use std::sync::Arc;

use ferrofab_core::{Completion, EndpointId, ErrorKind, Operation, SharedReceiveContext};

use crate::ledger::{Kind, Op, Place, Taking, identity, payload};
use crate::program::RDM_PORT;
use crate::run::Run;

fn contents(completion: &Completion) -> Vec<u8> {
    completion
        .memory
        .parts()
        .iter()
        .map(|part| part.as_slice().unwrap_or_default())
        .collect::<Vec<_>>()
        .concat()
}

impl Run {
    pub fn shared_context(&self, life: usize) -> Option<Arc<dyn SharedReceiveContext>> {
        let life = &self.ledger.lives[life];
        let (shared, number) = self.programs[life.place.host()].as_ref()?.receive.as_ref()?;
        (*number == life.context).then(|| Arc::clone(shared))
    }

    /// Returns how many there were.
    pub fn read_completions(&mut self, host: usize, max: usize) -> usize {
        let mut batch = Vec::new();
        let count = self.program(host).queue.read(&mut batch, max);
        self.check_batch(host, batch);
        if count == 0 && max > 0 {
            self.check_deadlines(host);
        }
        count
    }

    pub fn check_batch(&mut self, host: usize, mut batch: Vec<Completion>) {
        (self.tamper)(&mut batch);
        for completion in batch {
            note!(self, "host {host}: {completion:?}");
            let Completion { context, operation, status, data, len, .. } = completion;
            (self.network.now(), context, operation, status.map_err(|fault| fault.kind()), data, len)
                .hash(&mut self.digest);
            self.counts.add("completions", 1);
            self.counts.add("failures", status.is_err().into());
            let kind = status.err().map(|fault| fault.kind());
            self.counts.add("peer_gave_up", (kind == Some(ErrorKind::PeerGaveUp)).into());
            self.counts.add("timeouts", (kind == Some(ErrorKind::TimedOut) && self.impatient).into());
            match (operation, data) {
                (Operation::RemoteWrite, Some(write)) => self.on_remote_write(write as usize, &completion),
                (Operation::Recv, Some(message)) => self.on_message(host, message as usize, &completion),
                _ => self.on_end(&completion),
            }
        }
    }

    /// Records the one end of an operation.
    fn finish(&mut self, completion: &Completion) -> Op {
        let now = self.ledger.ops.len();
        let op = &mut self.ledger.ops[completion.context as usize];
        assert!(op.outcome.is_none(), "{op:?} completed twice: {completion:?}");
        assert!(
            completion.context as usize >= self.ledger.start,
            "{op:?} outlived its round: {completion:?}"
        );
        assert_eq!(completion.operation, op.operation(), "{op:?}");
        op.outcome = Some((completion.status.map_err(|fault| fault.kind()), now));
        let carved = if let Kind::Recv { carved, .. } = op.kind { carved } else { 0 };
        let rest = op.memory.map(|(start, capacity)| (start + carved, capacity - carved));
        let whole = rest.is_none_or(|rest| match op.operation() {
            Operation::Release => rest.1 == completion.memory.capacity(),
            _ => rest == identity(&completion.memory),
        });
        assert!(whole, "{op:?} came back with another buffer: {completion:?}");
        op.clone()
    }

    fn on_end(&mut self, completion: &Completion) {
        let (id, op) = (completion.context as usize, self.finish(completion));
        if let Err(fault) = completion.status {
            let closed = |window: usize| self.windows[window].window.is_none();
            let expected = match (fault.kind(), &op.kind) {
                (ErrorKind::Protocol, _) => panic!("{op:?}: {fault}"),
                (ErrorKind::Cancelled, _) => op.is_unwanted() || op.orphaned,
                (ErrorKind::TimedOut, _) => op.given_up,
                (ErrorKind::PeerGaveUp, Kind::Send { .. }) => self.ledger.round().any(|(_, other)| {
                    other.is_receive()
                        && other.given_up
                        && Some(self.ledger.lives[other.life].place.host()) == op.to.map(Place::host)
                }),
                (
                    ErrorKind::BadKey,
                    Kind::Write { window, .. } | Kind::Read { window, .. } | Kind::Add { window },
                ) => closed(*window),
                _ => false,
            };
            assert!(expected || self.ledger.excuses(&op), "{id} failed with no fault: {fault}: {op:?}");
            let names_peer = fault.peer().is_some() || self.ledger.lives[op.life].ended;
            return assert!(expected || names_peer, "{op:?} failed without naming its peer: {fault}");
        }
        assert!(!op.silent && op.cancelled.is_none(), "{op:?} reported a success");
        assert!(op.is_receive() || completion.len == op.len, "{op:?} moved {} bytes", completion.len);
        if op.fence {
            let mut earlier = self.ledger.round().take_while(|(other, _)| *other < id);
            let overtaken = earlier.find(|(_, other)| other.shares_flow(&op) && other.is_pending());
            assert!(overtaken.is_none(), "the fenced {id} overtook {overtaken:?}");
        }
        match op.kind {
            Kind::Write { .. } => self.expect_written(id, "completed"),
            Kind::Read { window, source } => {
                let sure =
                    |write: &Op| !(write.unordered || write.is_unwanted() || self.ledger.excuses(write));
                let right = contents(completion) == payload(source.unwrap_or(window), op.len);
                assert!(
                    right || source.is_some_and(|write| !sure(&self.ledger.ops[write])),
                    "wrong bytes in {op:?}"
                );
            }
            Kind::Add { window } if op.memory.is_some() => {
                let old = u64::from_le_bytes(contents(completion).try_into().unwrap());
                assert!(!self.windows[window].fetched.contains(&old), "two additions fetched {old}");
                self.windows[window].fetched.push(old);
            }
            Kind::Recv { multi: false, .. } => panic!("{op:?} succeeded with no message"),
            _ => {}
        }
    }

    fn expect_written(&self, id: usize, when: &str) {
        let op = &self.ledger.ops[id];
        if let Kind::Write { window, offset, .. } = op.kind
            && let Some(window) = &self.windows[window].window
        {
            let mut bytes = vec![0; op.len];
            window.read(offset, &mut bytes).unwrap();
            assert!(bytes == payload(id, op.len), "wrong bytes in the window when write {id} was {when}");
        }
    }

    fn on_remote_write(&mut self, id: usize, completion: &Completion) {
        let op = &mut self.ledger.ops[id];
        let Kind::Write { announces: true, announced: announced @ false, .. } = &mut op.kind else {
            panic!("{completion:?} announces {op:?}");
        };
        *announced = true;
        assert_eq!(completion.len, op.len, "{op:?}");
        self.counts.add("remote_writes", 1);
        self.expect_written(id, "announced");
    }

    /// Records that a message has left its receiver's queue.
    pub fn take(&mut self, message: usize, taking: Taking) {
        let sent = self.ledger.ops[message].clone();
        let Kind::Send { taken: taken @ None, .. } = &mut self.ledger.ops[message].kind else {
            panic!("{message} was received twice, or never sent: {sent:?}");
        };
        *taken = Some(taking);
        assert!(message >= self.ledger.start, "{sent:?} outlived its round");
        for (id, write) in self.ledger.round().take_while(|(id, _)| *id < message) {
            if write.shares_flow(&sent)
                && !(write.unordered || write.is_unwanted() || self.ledger.excuses(write))
            {
                self.expect_written(id, "followed by a message");
            }
        }
    }

    fn on_message(&mut self, host: usize, message: usize, completion: &Completion) {
        let (id, seen) = (completion.context as usize, self.ledger.ops.len());
        let receive = &mut self.ledger.ops[id];
        let Kind::Recv { multi, claimed, carved, .. } = &mut receive.kind else {
            panic!("{receive:?}: {completion:?}")
        };
        let (multi, claimed, capacity) = (*multi, *claimed, completion.memory.capacity());
        let offset =
            if multi { completion.memory.as_ptr().addr().wrapping_sub(receive.memory.unwrap().0) } else { 0 };
        if multi {
            *carved += capacity;
            assert!(offset <= receive.len - capacity, "a piece of another buffer: {completion:?}");
            assert!(receive.outcome.is_none(), "{receive:?} had a message after its release");
        } else {
            assert!(self.finish(completion).cancelled.is_none(), "{id} was cancelled and matched");
        }
        assert_ne!(completion.endpoint, EndpointId::NONE);
        let program = self.programs[host].as_ref().unwrap();
        let (through, sent) = (program.lives[&completion.endpoint], &self.ledger.ops[message]);
        let (receive, sender) = (&self.ledger.ops[id], self.ledger.lives[sent.life].place);
        assert_eq!(sent.to, Some(self.ledger.lives[through].place), "{message} went astray");
        assert_eq!(
            self.ledger.lives[through].context, self.ledger.lives[receive.life].context,
            "{receive:?}"
        );
        assert!(
            claimed == Some(message) || self.ledger.fits(receive, sent, Some(through)),
            "{receive:?} took {sent:?}"
        );
        let tag = completion.tagged.then_some(completion.tag);
        assert!(
            matches!(sent.kind, Kind::Send { tag: own, .. } if own == tag),
            "{sent:?} came as {completion:?}"
        );
        match completion.peer {
            Some(peer) => assert_eq!(program.places[&peer], sender, "{message} names the wrong sender"),
            None => assert!(
                program.has_removed || matches!(sender, Place::Msg { .. }),
                "{message} names no sender"
            ),
        }
        match (sender, completion.peer) {
            (Place::Rdm { host, slot }, None) => {
                assert_eq!(completion.sender.as_deref(), Some(&self.hosts[host].address(RDM_PORT + slot)));
            }
            _ => assert_eq!(completion.sender, None),
        }
        let (status, len) = (completion.status.map_err(|fault| fault.kind()), sent.len.min(capacity));
        if let Ok(()) | Err(ErrorKind::Truncated) = status {
            let expected = (len, sent.len - len, len == sent.len);
            assert_eq!((completion.len, completion.lost, status.is_ok()), expected, "{sent:?}");
            assert!(contents(completion) == payload(message, len), "wrong bytes in message {message}");
            assert!(sent.cancelled.is_none() || len == 0, "{sent:?} was cancelled and received");
        } else if matches!(status, Err(ErrorKind::Cancelled | ErrorKind::TimedOut)) && receive.given_up {
            // Its own program has lost this message.
        } else if status == Err(ErrorKind::PeerGaveUp) || sent.is_unwanted() {
            assert!(
                sent.is_unwanted() && !self.ledger.is_owed(sent) || sent.silent,
                "{sent:?}: {completion:?}"
            );
        } else {
            assert!(status != Err(ErrorKind::Protocol), "{completion:?}");
            assert!(self.ledger.excuses(sent), "{message} failed with no fault: {completion:?}");
            let promised = self.ledger.is_owed(sent) && sent.outcome.is_some();
            assert!(!promised, "{sent:?} succeeded, but not its receive: {completion:?}");
        }
        if claimed.is_none() {
            self.take(message, Taking { by: id, offset, through: Some(through), seen });
        }
    }
}
