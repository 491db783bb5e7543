//! What the programs post.

use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{
    Atomic, AtomicOp, CompletionLevel, Endpoint, Fault, Memory, Peek, RecvOptions, RmaOptions, SendOptions,
    SharedBuffer,
};

use crate::ledger::{Due, Kind, LONGEST, Op, Place, Taking, Wanted, identity, payload};
use crate::program::{CONSTANT, WINDOW};
use crate::run::Run;

const TAGS: u64 = 4;

impl Run {
    fn endpoint(&mut self, life: usize) -> Arc<dyn Endpoint> {
        Arc::clone(&self.program(self.ledger.lives[life].place.host()).endpoints[&life])
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    fn size(&mut self) -> usize {
        match self.rng.u8(..8) {
            0 | 1 => 0,
            2 => (self.limits.eager + self.rng.usize(..3)).saturating_sub(1),
            3 => self.rng.usize(..=self.limits.longest),
            _ => self.rng.usize(..=self.limits.longest.min(200)),
        }
    }

    /// The peer of a MSG endpoint, or any RDM endpoint, the life's own among them.
    pub fn destination(&mut self, life: usize) -> Place {
        self.ledger.lives[life].partner.unwrap_or_else(|| self.places[self.rng.usize(..self.places.len())])
    }

    /// Memory of any kind that holds `bytes`.
    fn source(&mut self, host: usize, bytes: &[u8]) -> Memory {
        match (self.rng.u8(..6), self.program(host).pool.take()) {
            (0, Some(mut buffer)) => {
                buffer.clear();
                buffer.extend_from_slice(bytes);
                buffer.into()
            }
            (1, _) => SharedBuffer::from(bytes.to_vec()).into(),
            (2, _) => {
                let (front, back) = bytes.split_at(self.rng.usize(..=bytes.len()));
                [front, back].into_iter().map(<[u8]>::to_vec).collect()
            }
            _ => bytes.to_vec().into(),
        }
    }

    fn room(&mut self, len: usize) -> Memory {
        if self.one_in(5) {
            let front = self.rng.usize(..=len);
            return [front, len - front].into_iter().map(Vec::with_capacity).collect();
        }
        Vec::with_capacity(len).into()
    }

    /// Enters an operation in the ledger if its post is accepted.
    fn post(
        &mut self,
        mut op: Op,
        (memory, timeout): (Option<Memory>, Option<Duration>),
        call: impl FnOnce(Memory) -> Result<(), Fault>,
    ) -> bool {
        let injects = memory.is_none() && op.silent;
        op.memory = memory.as_ref().map(identity);
        let outcome = call(memory.unwrap_or_default());
        note!(self, "post {}: {outcome:?} {op:?}", self.ledger.ops.len());
        if let Err(fault) = outcome {
            // An inject reports the last dial's failure, however long ago that was.
            let excused = self.ledger.excuses(&op) || (injects && self.ledger.any_fault);
            assert!(fault.would_block() || excused, "{op:?} was refused with no fault: {fault}");
            return false;
        }
        self.ledger.ops.push(op);
        if let Some(timeout) = timeout {
            self.give_up(self.ledger.ops.len() - 1, Due::Timeout(self.network.now() + timeout));
        }
        true
    }

    pub fn send(&mut self, life: usize, to: Place) {
        let (id, len, host) = (self.ledger.ops.len(), self.size(), self.ledger.lives[life].place.host());
        let (endpoint, bytes) = (self.endpoint(life), payload(id, len));
        let mut options = SendOptions::to(self.peer(host, to)).context(id as u64).data(id as u64);
        options.tag = (!self.one_in(4)).then(|| self.rng.u64(..TAGS));
        options.more = self.one_in(8);
        options.fence = self.one_in(24);
        let memory = (len > 4096 || !self.one_in(4)).then(|| self.source(host, bytes));
        if let Some(memory) = &memory {
            options.silent = memory.is_disposable() && self.one_in(3);
            options.timeout = self.timeout();
            options.level = match self.rng.u8(..8) {
                0 => CompletionLevel::Delivered,
                1 => CompletionLevel::Matched,
                _ => CompletionLevel::Reusable,
            };
        }
        let kind = Kind::Send { tag: options.tag, level: options.level, taken: None };
        let injects = memory.is_none();
        let op = Op {
            silent: injects || options.silent,
            fence: options.fence,
            ..Op::new(kind, life, Some(to), len)
        };
        self.post(op, (memory, options.timeout), |memory| match injects {
            true => endpoint.inject(bytes, &options),
            false => endpoint.send(memory, &options).map_err(|refused| refused.fault),
        });
    }

    pub fn wish(&mut self, life: usize) -> Wanted {
        let directed = self.ledger.lives[life].partner.is_none() && self.one_in(3);
        Wanted {
            tag: (!self.one_in(4)).then(|| self.rng.u64(..TAGS)),
            ignore: [0, 0, 0, 1, 2, u64::MAX][self.rng.usize(..6)],
            source: directed.then(|| (self.destination(life), life)),
        }
    }

    fn options_for(&mut self, life: usize, wanted: Wanted) -> RecvOptions {
        let host = self.ledger.lives[life].place.host();
        let peer = wanted.source.and_then(|(place, _)| self.peer(host, place));
        let mut options =
            RecvOptions::new().peer(peer).context(self.ledger.ops.len() as u64).ignore(wanted.ignore);
        options.tag = wanted.tag;
        options
    }

    pub fn recv(&mut self, life: usize, wanted: Wanted) -> bool {
        let (endpoint, mut options) = (self.endpoint(life), self.options_for(life, wanted));
        let len = if self.one_in(6) { self.size() } else { self.limits.longest + 1 };
        options.multi = (len > 0 && self.one_in(8)).then(|| self.rng.usize(..=len));
        options.timeout = self.timeout().filter(|_| options.multi.is_none());
        let memory = if options.multi.is_some() { Vec::with_capacity(len).into() } else { self.room(len) };
        let kind = Kind::Recv { wanted, multi: options.multi.is_some(), claimed: None, carved: 0 };
        let to = wanted.source.map(|(place, _)| place).or(self.ledger.lives[life].partner);
        let shared = self.shared_context(life).filter(|_| wanted.source.is_none() && self.one_in(2));
        self.post(Op::new(kind, life, to, len), (Some(memory), options.timeout), |memory| {
            match shared {
                Some(shared) => shared.recv(memory, &options),
                None => endpoint.recv(memory, &options),
            }
            .map_err(|refused| refused.fault)
        })
    }

    /// Returns whether it found a message.
    pub fn peek(&mut self, life: usize, wanted: Wanted, action: Peek) -> bool {
        let options = self.options_for(life, wanted);
        let Some(envelope) = self.endpoint(life).peek(&options, action).unwrap() else { return false };
        let (id, message) = (self.ledger.ops.len(), envelope.data.unwrap() as usize);
        note!(self, "life {life} peeks as {id}: {action:?} {envelope:?}");
        let kind = Kind::Recv { wanted, multi: false, claimed: None, carved: 0 };
        let peek = Op { outcome: Some((Ok(()), id)), ..Op::new(kind, life, None, 0) };
        let sent = &self.ledger.ops[message];
        assert!(self.ledger.fits(&peek, sent, None) && envelope.len == sent.len, "{peek:?} found {sent:?}");
        if action != Peek::Look {
            self.ledger.ops.push(peek);
            self.take(message, Taking { by: id, offset: 0, through: None, seen: id });
        }
        let host = self.ledger.lives[life].place.host();
        self.program(host).claims.extend(envelope.claim.map(|claim| (life, claim, message)));
        true
    }

    /// Receives or discards a claimed message, if the program has one.
    pub fn redeem(&mut self, host: usize) -> bool {
        let Some((life, claim, message)) = self.program(host).claims.pop() else { return false };
        let (endpoint, len) = (self.endpoint(life), self.ledger.ops[message].len);
        if self.one_in(4) {
            endpoint.discard(claim).unwrap();
            return true;
        }
        let wanted = Wanted { tag: None, ignore: 0, source: None };
        let (options, memory) = (self.options_for(life, wanted).claim(claim), self.room(len));
        let kind = Kind::Recv { wanted, multi: false, claimed: Some(message), carved: 0 };
        self.post(Op::new(kind, life, None, len), (Some(memory), None), |memory| {
            endpoint.recv(memory, &options).map_err(|refused| refused.fault)
        });
        true
    }

    /// Tries to cancel an operation, through whatever is left to cancel it through.
    pub fn rma(&mut self, life: usize) {
        let (id, to, host) =
            (self.ledger.ops.len(), self.destination(life), self.ledger.lives[life].place.host());
        let Some(window) = self.programs[to.host()].as_ref().map(|program| program.window) else { return };
        let (endpoint, len, offset) = (self.endpoint(life), self.size(), self.windows[window].used);
        let mut options = RmaOptions::at(&self.windows[window].descriptor, 0).context(id as u64);
        options.peer = self.peer(host, to);
        options.more = self.one_in(8);
        options.fence = self.one_in(16);
        options.timeout = self.timeout();
        let fence = options.fence;
        let op = |kind, len| Op { fence, ..Op::new(kind, life, Some(to), len) };
        match self.rng.u8(..8) {
            0..4 if offset + len <= WINDOW => {
                let bytes = payload(id, len);
                let memory = (len > 4096 || !self.one_in(4)).then(|| self.source(host, bytes));
                let (injects, announces) = (memory.is_none(), self.rng.bool());
                options.offset = offset as u64;
                options.data = announces.then_some(id as u64);
                options.timeout = options.timeout.filter(|_| !injects);
                options.unordered = self.one_in(4);
                self.windows[window].used += len;
                let kind = Kind::Write { window, offset, announces, announced: false };
                self.post(
                    Op { silent: injects, unordered: options.unordered, ..op(kind, len) },
                    (memory, options.timeout),
                    |memory| match injects {
                        true => endpoint.inject_write(bytes, &options),
                        false => endpoint.write(memory, &options).map_err(|refused| refused.fault),
                    },
                );
            }
            0..6 => {
                // Read back the flow's last write, which may still be under way, or else the constant bytes.
                let written = self.ledger.round().filter_map(|(id, op)| match op.kind {
                    Kind::Write { window: own, offset, .. }
                        if (own, op.life, op.to) == (window, life, Some(to)) =>
                    {
                        Some((Some(id), offset, op.len))
                    }
                    _ => None,
                });
                let (source, offset, len) = written.last().unwrap_or((None, CONSTANT, len.min(LONGEST)));
                let memory = self.room(len);
                options.offset = offset as u64;
                self.post(
                    op(Kind::Read { window, source }, len),
                    (Some(memory), options.timeout),
                    |memory| endpoint.read(memory, len, &options).map_err(|refused| refused.fault),
                );
            }
            _ => {
                let (one, result) =
                    (Atomic::new(AtomicOp::Sum, &[1_u64]), self.rng.bool().then(|| self.room(8)));
                let fetches = result.is_some();
                self.post(op(Kind::Add { window }, 8), (result, options.timeout), |result| match fetches {
                    true => endpoint.fetch_atomic(&one, result, &options).map_err(|refused| refused.fault),
                    false => endpoint.atomic(&one, &options),
                });
            }
        }
    }

    /// Removes an address, which its next use inserts again.
    pub fn remove_address(&mut self, life: usize) {
        let (place, host) = (self.destination(life), self.ledger.lives[life].place.host());
        let program = self.program(host);
        let Some(peer) = program.peers.remove(&place) else { return };
        program.vector.remove(peer).unwrap();
        program.has_removed = true;
        note!(self, "host {host} removes {place:?}");
        for op in &mut self.ledger.ops[self.ledger.start..] {
            op.orphaned |=
                op.is_receive() && op.to == Some(place) && self.ledger.lives[op.life].place.host() == host;
        }
    }
}
