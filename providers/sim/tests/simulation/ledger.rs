//! What was posted, what came of it, and which faults excuse a failure.

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::time::Duration;

use ferrofab_core::{CompletionLevel, ErrorKind, Memory, Operation};

pub const LONGEST: usize = 6000;

/// The first `len` bytes of the payload of operation `id`.
pub fn payload(id: usize, len: usize) -> &'static [u8] {
    const STARTS: usize = 65521;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut rng = fastrand::Rng::with_seed(1);
        // No byte is zero, which is what memory that was never written holds.
        (0..STARTS + LONGEST).map(|_| rng.u8(1..)).collect()
    });
    &NOISE[id * 97 % STARTS..][..len]
}

/// Where an endpoint is. An RDM endpoint that restarts has the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Rdm { host: usize, slot: u16 },
    Msg { host: usize, connection: usize, dials: bool },
}

impl Place {
    pub fn host(self) -> usize {
        let (Self::Rdm { host, .. } | Self::Msg { host, .. }) = self;
        host
    }
}

/// One endpoint's life. Operations name it by its index.
#[derive(Debug)]
pub struct Life {
    pub place: Place,
    /// The other side of a MSG endpoint.
    pub partner: Option<Place>,
    /// Names its receive context.
    pub context: usize,
    pub connected: bool,
    /// It has had `Failed` or `Shutdown`.
    pub disconnected: bool,
    /// It was closed, shut down or killed.
    pub ended: bool,
    /// It ended without the promise that its completed sends arrive.
    pub abrupt: bool,
}

/// Identifies posted memory: where it starts, and its capacity.
pub fn identity(memory: &Memory) -> (usize, usize) {
    (memory.parts()[0].as_ptr().addr(), memory.capacity())
}

#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub tag: Option<u64>,
    pub ignore: u64,
    /// The sender, and the life that its message must come through.
    pub source: Option<(Place, usize)>,
}

/// How a message left its receiver's queue.
#[derive(Clone, Copy, Debug)]
pub struct Taking {
    /// The receive or the peek. These are numbered in the order of posting.
    pub by: usize,
    /// Its place in a multi-receive buffer.
    pub offset: usize,
    pub through: Option<usize>,
    /// How many operations had been posted when it was seen.
    pub seen: usize,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Send {
        tag: Option<u64>,
        level: CompletionLevel,
        taken: Option<Taking>,
    },
    /// A receive, or a peek that removed its message. A receive of a claimed message names it.
    Recv {
        wanted: Wanted,
        multi: bool,
        claimed: Option<usize>,
        carved: usize,
    },
    Write {
        window: usize,
        offset: usize,
        announces: bool,
        announced: bool,
    },
    /// `source` is the operation whose payload is there.
    Read {
        window: usize,
        source: Option<usize>,
    },
    Add {
        window: usize,
    },
}

/// When an operation that has been given up on must have ended.
#[derive(Clone, Copy, Debug)]
pub enum Due {
    /// If it is a matched receive, or a device has its memory, `cancel_timeout` later.
    Timeout(Duration),
    End(Duration),
}

/// An operation. Its index is its context, and the remote data of a message or a write.
#[derive(Clone, Debug)]
pub struct Op {
    pub kind: Kind,
    pub life: usize,
    pub to: Option<Place>,
    pub len: usize,
    pub memory: Option<(usize, usize)>,
    pub silent: bool,
    pub fence: bool,
    pub unordered: bool,
    /// How many operations had been posted when `cancel` took it.
    pub cancelled: Option<usize>,
    /// It has a timeout, or was cancelled too late to be undone.
    pub given_up: bool,
    pub due: Option<Due>,
    /// Its peer was removed from the address vector while it was posted.
    pub orphaned: bool,
    /// How it ended, and how many operations had been posted by then.
    pub outcome: Option<(Result<(), ErrorKind>, usize)>,
}

impl Op {
    pub fn new(kind: Kind, life: usize, to: Option<Place>, len: usize) -> Self {
        Self {
            kind,
            life,
            to,
            len,
            memory: None,
            silent: false,
            fence: false,
            unordered: false,
            cancelled: None,
            given_up: false,
            due: None,
            orphaned: false,
            outcome: None,
        }
    }

    pub fn operation(&self) -> Operation {
        match self.kind {
            Kind::Send { .. } => Operation::Send,
            Kind::Recv { multi: true, .. } => Operation::Release,
            Kind::Recv { .. } => Operation::Recv,
            Kind::Write { .. } => Operation::Write,
            Kind::Read { .. } => Operation::Read,
            Kind::Add { .. } => Operation::Atomic,
        }
    }

    pub fn is_receive(&self) -> bool {
        matches!(self.kind, Kind::Recv { .. })
    }

    pub fn is_multi(&self) -> bool {
        matches!(self.kind, Kind::Recv { multi: true, .. })
    }

    /// Whether its program may have stopped it.
    pub fn is_unwanted(&self) -> bool {
        self.given_up || self.cancelled.is_some()
    }

    pub fn is_pending(&self) -> bool {
        self.outcome.is_none() && !self.silent
    }

    /// Once the run has settled, a silent operation that has said nothing has succeeded.
    pub fn succeeded(&self) -> bool {
        self.outcome.map_or(self.silent, |(status, _)| status.is_ok())
    }

    pub fn taken(&self) -> Option<Taking> {
        if let Kind::Send { taken, .. } = self.kind { taken } else { None }
    }

    /// Whether the two go from one endpoint to the same peer.
    pub fn shares_flow(&self, other: &Self) -> bool {
        (self.life, self.to) == (other.life, other.to) && !self.is_receive() && !other.is_receive()
    }
}

#[derive(Default)]
pub struct Ledger {
    pub ops: Vec<Op>,
    pub lives: Vec<Life>,
    /// The first operation of this round. All before it have ended.
    pub start: usize,
    /// Where an endpoint has ended or been missing, in this round or, for MSG, ever.
    pub disturbed: BTreeSet<Place>,
    /// The pairs of hosts whose links may have broken in this round, as in a long partition.
    pub severed: BTreeSet<[usize; 2]>,
    pub any_fault: bool,
}

impl Ledger {
    pub fn round(&self) -> impl Iterator<Item = (usize, &Op)> + Clone {
        (self.start..).zip(&self.ops[self.start..])
    }

    pub fn disturb(&mut self, place: Place) {
        self.disturbed.insert(place);
        self.any_fault = true;
    }

    pub fn sever(&mut self, one: usize, other: usize) {
        self.severed.insert([one.min(other), one.max(other)]);
        self.any_fault = true;
    }

    /// Whether a fault has touched the far end of a life's link, or the way there.
    pub fn is_cut_off(&self, life: usize, to: Place) -> bool {
        let (one, other) = (self.lives[life].place.host(), to.host());
        self.disturbed.contains(&to) || self.severed.contains(&[one.min(other), one.max(other)])
    }

    /// Whether a fault may fail the operation. A fault anywhere else may not, and nor may the death of an
    /// earlier endpoint in the same place.
    pub fn excuses(&self, op: &Op) -> bool {
        self.lives[op.life].ended || op.to.is_some_and(|to| self.is_cut_off(op.life, to))
    }

    /// Whether a message that was sent with success must reach a receive.
    pub fn is_owed(&self, op: &Op) -> bool {
        let (Kind::Send { level, .. }, Some(to)) = (&op.kind, op.to) else { return false };
        let delivered = *level != CompletionLevel::Reusable && !op.silent && !self.disturbed.contains(&to);
        op.succeeded() && (delivered || !(self.lives[op.life].abrupt || self.is_cut_off(op.life, to)))
    }

    /// Whether a receive's pattern fits a message that came through the life `through`.
    pub fn fits(&self, receive: &Op, message: &Op, through: Option<usize>) -> bool {
        let (Kind::Recv { wanted, claimed: None, .. }, Kind::Send { tag, .. }) =
            (&receive.kind, &message.kind)
        else {
            return false;
        };
        let tags = match (wanted.tag, tag) {
            (Some(one), Some(other)) => (one ^ other) & !wanted.ignore == 0,
            (one, other) => one.is_none() && other.is_none(),
        };
        let sender = |(place, life): (Place, usize)| {
            place == self.lives[message.life].place
                && message.to == Some(self.lives[life].place)
                && through.is_none_or(|through| through == life)
        };
        tags && wanted.source.is_none_or(sender)
    }
}
