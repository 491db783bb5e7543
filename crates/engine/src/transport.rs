//! The seam between the engine and a provider.
//!
//! A transport makes *links*: reliable, ordered streams of bytes. The engine frames them, so a transport may
//! cut and join the bytes as it likes. No method blocks, and all run under the domain's lock.
//!
//! # The life of a link
//!
//! | side | calls |
//! |---|---|
//! | dials | [`connect`](Transport::connect) with a greeting. It sends nothing more until bytes come back. |
//! | listens | The transport calls [`Sink::incoming`], and then [`Sink::received`] with the greeting. |
//! | says yes | [`detach`](Transport::detach), then [`accept`](Transport::accept), perhaps in another domain. |
//! | says no | [`reject`](Transport::reject), then [`close`](Transport::close). |
//!
//! So a listener needs only the greeting, and makes a queue pair or a ring in `accept`. Every link ends
//! with one `close` or one `detach`, also after [`Sink::closed`].

use std::os::fd::BorrowedFd;
use std::time::Duration;

use ferrofab_core::{Access, Address, Error, ErrorKind, Fault, Registration, Result, Segment, Statistics};

use crate::bond::Bonding;
use crate::datagram::DatagramSocket;
use crate::local::Local;

/// The bytes that the engine adds to private data in a greeting. This, like the next two, never grows.
pub const GREETING_OVERHEAD: usize = 8;

/// The bytes that the engine adds to private data in a rejection.
pub const PARTING_OVERHEAD: usize = 32;

/// The longest `head` in [`Transport::send`].
pub const MAX_HEAD: usize = 64;

/// For auto: the greeting that asks a listener for a faster way to it. The engine refuses it as another version's.
#[doc(hidden)]
pub const ENQUIRY: [u8; GREETING_OVERHEAD] = *b"FFAB\0\0\0\0";

/// Names a link. The engine chooses small numbers, so they can index a `Vec`, and reuses them after `close`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub u32);

/// Names a listener, in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(pub u32);

/// What the engine should know about one link. It asks once the first bytes have gone each way.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Path {
    /// The transport that carries it.
    pub name: &'static str,
    /// This end's address.
    pub local: Option<Address>,
    /// The longest message to send before its receive is posted. The default is the profile's.
    pub eager_limit: Option<usize>,
    /// Bulk data is cut into frames of this size, so that other frames get a turn.
    pub chunk: usize,
    /// Whether [`Transport::post`] works on it.
    pub one_sided: bool,
    /// Whether bytes in transit usually still arrive after a `close`, as a kernel's do.
    pub lingers: bool,
    /// Whether a [`flush`](Transport::flush) costs so much, as a system call does, that the posts of a burst
    /// should wait for one another. The engine then flushes them within about 200 µs, perhaps from another thread.
    pub gathers: bool,
}

impl Path {
    /// A path with no one-sided access.
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            local: None,
            eager_limit: None,
            chunk: 1 << 20,
            one_sided: false,
            lingers: false,
            gathers: false,
        }
    }
}

/// What a one-sided operation does. A transport is given a further kind only if its profile asks for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Fills the local range from the remote one.
    Read,
    /// Fills the remote range from the local one.
    Write,
    /// Adds to the remote word, and stores its old value in the local range of 8 bytes.
    FetchAdd(u64),
    /// Replaces the remote word if it is `expected`, and stores its old value likewise.
    CompareSwap {
        /// The value to look for.
        expected: u64,
        /// The value to store.
        new: u64,
    },
}

/// An operation for the device to do without the peer's processor.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct OneSided<'a> {
    /// What to do.
    pub action: Action,
    /// The local range: not empty, but of any length and alignment, and perhaps with no registration or one
    /// from another [issuer](Transport::issuer).
    pub local: Segment<'a>,
    /// The remote address.
    pub address: u64,
    /// The [remote key](Registration::remote_key) of the peer's registration.
    pub key: u64,
    /// For [`Sink::finished`].
    pub token: u32,
    /// The peer is ready to send frames instead, so [`Posted::Emulate`] is better than a registration for this one use.
    pub optional: bool,
}

impl<'a> OneSided<'a> {
    /// For a transport's own tests.
    pub fn new(action: Action, local: Segment<'a>, address: u64, key: u64, token: u32) -> Self {
        Self { action, local, address, key, token, optional: false }
    }
}

/// The answer to [`Transport::post`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Posted {
    /// It starts by the next `flush`, and [`Sink::finished`] follows unless the link is closed first.
    Started,
    /// No room now. As after a refused `send`, the descriptor tells when to try again.
    Full,
    /// It cannot be done this way, say for lack of locked memory, so the engine sends frames instead.
    /// Atomics never get this answer.
    Emulate,
}

/// Where a transport reports what happened. A sink never calls the transport.
///
/// # Safety
///
/// The range that [`destination`](Self::destination) gives is writable, and nothing else touches it, until the next
/// call on the sink.
pub unsafe trait Sink {
    /// A stranger has connected to `listener`. Returns the name of the new link.
    fn incoming(&mut self, listener: ListenerId, from: Address) -> LinkId;

    /// A connection could not be taken for lack of descriptors. The engine closes idle links, and strangers that linger.
    fn crowded(&mut self);

    /// The next bytes of `link`. The sink always takes them all.
    #[inline]
    fn received(&mut self, link: LinkId, bytes: &[u8]) {
        // SAFETY: a slice is readable.
        unsafe { self.received_shared(link, bytes.as_ptr(), bytes.len()) }
    }

    /// As [`received`](Self::received), for memory that the peer can write. What the sink checks, it has copied first.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `ptr` stay readable during the call.
    unsafe fn received_shared(&mut self, link: LinkId, ptr: *const u8, len: usize);

    /// Where the next bytes of `link` belong, if they are part of a payload. Reading straight into this
    /// range saves a copy. It is valid until the next call on the sink.
    fn destination(&mut self, link: LinkId) -> Option<(*mut u8, usize)>;

    /// The next `len` bytes of `link` have been written to its destination.
    ///
    /// # Safety
    ///
    /// They have, and the call before this one was the [`destination`](Self::destination) that they fit.
    unsafe fn placed(&mut self, link: LinkId, len: usize);

    /// A one-sided operation has ended, and the device has let go of its local range.
    ///
    /// # Safety
    ///
    /// It has, and if it succeeded then the whole range was transferred.
    unsafe fn finished(&mut self, link: LinkId, token: u32, status: Result<(), Fault>);

    /// `link` has ended, and all that arrived on it has been reported.
    ///
    /// While dialling, [`PeerLost`](ErrorKind::PeerLost) means that somebody was there but
    /// the attempt came to nothing, so the engine dials again. Nobody there is
    /// [`Unreachable`](ErrorKind::Unreachable), with the [code](Fault::os_code) `ECONNREFUSED` if the peer's host said so.
    fn closed(&mut self, link: LinkId, fault: Fault);
}

/// Makes links and moves bytes. Each domain and each passive endpoint has its own, so allocate lazily.
///
/// A transport judges a peer by its kernel or device, never by whether it polls. It ends a dial that nobody
/// answers by [`Timeouts::connect`](crate::Timeouts::connect), and a link whose other side has gone silent
/// by [`Timeouts::peer`](crate::Timeouts::peer).
///
/// # Safety
///
/// - Memory given to `post` is not touched after its [`Sink::finished`], or a `close` that returns `true`.
/// - Peers reach only registered memory, with the rights given, and not once it is released.
/// - [`descriptor`](Self::descriptor) is the same, and stays open, for as long as the transport lives.
pub unsafe trait Transport: Send + 'static {
    /// An incoming connection on its way from one transport of a fabric to another. Dropping it refuses.
    type Pending: Send + 'static;

    /// Listens, and returns the address that peers should dial.
    fn listen(&mut self, listener: ListenerId, address: &Address) -> Result<Address>;

    /// Stops listening. Links that came in through the listener stay.
    fn unlisten(&mut self, listener: ListenerId);

    /// Starts to dial. `greeting` is the first bytes of the stream, and has at most [`GREETING_OVERHEAD`]
    /// bytes more than the profile's private data. After an error, there is no link to close.
    fn connect(
        &mut self,
        link: LinkId,
        from: Option<&Address>,
        to: &Address,
        greeting: &[u8],
    ) -> Result<(), Fault>;

    /// Gives up an incoming link of which only the greeting has been read. `None` if it has ended.
    fn detach(&mut self, link: LinkId) -> Option<Self::Pending>;

    /// Completes an incoming connection as `link`. After an error, there is no link to close.
    fn accept(&mut self, link: LinkId, pending: Self::Pending) -> Result<(), Fault>;

    /// Refuses an incoming link that was not accepted. The dialler receives `parting`, and then the end.
    fn reject(&mut self, link: LinkId, parting: &[u8]);

    /// For ferrofab's own providers: whether the parting still needs polls to reach the dialler.
    #[doc(hidden)]
    fn is_rejecting(&self, link: LinkId) -> bool {
        let _ = link;
        false
    }

    /// Ends a link at once, and never reports on it again. What the peer's kernel or device already holds
    /// still arrives. Returns `false` if the device might still touch memory that was posted on it.
    fn close(&mut self, link: LinkId) -> bool;

    /// Describes a link.
    fn path(&self, link: LinkId) -> Path;

    /// Copies all of `head`, which may be empty, and the start of `body` into the stream. Returns how many
    /// bytes of `body` that was, or `None` if it took nothing.
    ///
    /// It may hold the bytes back until `flush`. When it takes less than everything, the descriptor becomes
    /// readable once there is room. A broken link is reported by `poll`, never here.
    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<usize>;

    /// As `send`, for a body that a peer, a device or the program may be writing, so that no slice may be made
    /// of it. The default copies it once more, a piece at a time.
    ///
    /// # Safety
    ///
    /// `body` stays readable during the call.
    unsafe fn send_shared(&mut self, link: LinkId, mut head: &[u8], body: *const [u8]) -> Option<usize> {
        let mut copy = [0; 16 << 10];
        let mut taken = None;
        loop {
            let done = taken.unwrap_or(0);
            let len = copy.len().min(body.len() - done);
            // SAFETY: both ranges have `len` bytes, and `copy` is this call's own.
            unsafe { copy.as_mut_ptr().copy_from_nonoverlapping(body.cast::<u8>().add(done), len) };
            let Some(count) = self.send(link, std::mem::take(&mut head), &copy[..len]) else { return taken };
            taken = Some(done + count);
            if count < len || done + count == body.len() {
                return taken;
            }
        }
    }

    /// The engine does not call this, so a transport need not have it.
    #[inline]
    fn append(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> bool {
        let _ = (link, head, body);
        false
    }

    /// Starts all that `send` and `post` held back, as far as there is room. If bytes are still held, the
    /// descriptor becomes readable once there is more.
    #[inline]
    fn flush(&mut self, link: LinkId) {
        let _ = link;
    }

    /// The bytes that `send` took and that `flush` may be unable to start. Their sends do not complete yet.
    #[inline]
    fn held(&self, link: LinkId) -> usize {
        let _ = link;
        0
    }

    /// At most how many of the last bytes sent the peer's kernel or device does not hold yet. A closing
    /// endpoint asks until its completed sends are not among them.
    fn in_transit(&mut self, link: LinkId) -> usize {
        self.held(link)
    }

    /// Reports what has happened, in a bounded time. It is called in a spin, so it must be cheap when idle.
    fn poll(&mut self, sink: &mut impl Sink);

    /// What to sleep on.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Prepares for sleep. After `true`, the descriptor is readable whenever `poll` has work, until the next
    /// `poll`. After `false`, there is work now.
    fn arm(&mut self) -> bool {
        true
    }

    /// The peer has proved the job key, so it may now reach registered memory.
    fn admit(&mut self, link: LinkId) -> Result<(), Fault> {
        let _ = link;
        Ok(())
    }

    /// The [issuer](Registration::issuer) of this transport's registrations, or zero if it has none.
    fn issuer(&self) -> u64 {
        0
    }

    /// Registers memory. The device may write it if `writable`, and admitted peers get `remote`.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `ptr` stay mapped until the registration is released.
    unsafe fn register(
        &mut self,
        ptr: *mut u8,
        len: usize,
        writable: bool,
        remote: Access,
    ) -> Result<Registration> {
        let _ = (ptr, len, writable, remote);
        Ok(Registration::default())
    }

    /// Lets admitted peers read the payload of one long message. With `None`, it goes by frames.
    ///
    /// A transport may keep what it registers for the next time, if it learns of every change to those pages.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    unsafe fn expose(&mut self, ptr: *mut u8, len: usize) -> Option<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.register(ptr, len, false, Access::READ) }.ok()
    }

    /// Starts a one-sided operation. A write or an atomic takes effect before any later bytes arrive and
    /// before any later operation. If it fails, no later bytes may arrive, so the link must break.
    ///
    /// # Safety
    ///
    /// The local range stays valid until [`Sink::finished`] or `close`.
    unsafe fn post(&mut self, link: LinkId, operation: &OneSided<'_>) -> Posted {
        let _ = (link, operation);
        Posted::Emulate
    }

    /// For ferrofab's own providers: the short cuts to peers on this host.
    #[doc(hidden)]
    #[inline(always)]
    fn local(&mut self) -> Option<&mut dyn Local> {
        None
    }

    /// For the engine's own transport over rails.
    #[doc(hidden)]
    #[inline(always)]
    fn bonding(&mut self) -> Option<&mut Bonding> {
        None
    }

    /// For ferrofab's own providers: binds a socket for datagrams. The descriptor tells of its arrivals too.
    #[doc(hidden)]
    fn bind_datagrams(&mut self, address: &Address) -> Result<Box<dyn DatagramSocket>> {
        let _ = address;
        Err(Error::new(ErrorKind::Unsupported, "this provider has no datagram endpoints"))
    }

    /// Adds the transport's own counts.
    fn statistics(&self, statistics: &mut Statistics) {
        let _ = statistics;
    }

    /// The time that the engine's deadlines run on. A simulation has its own.
    fn now(&self) -> Duration {
        ferrofab_os::clock::now()
    }

    /// A simulation moves its clock here, by `most` at most, in place of a sleep on the descriptor, and
    /// returns how far. It may stop early. After `None`, the caller really sleeps.
    fn skip(&mut self, most: Option<Duration>) -> Option<Duration> {
        let _ = most;
        None
    }

    /// Whether the process is near its limit of descriptors, so that idle links should close. A simulation never is.
    fn is_short_of_descriptors(&self) -> bool {
        ferrofab_os::internal::is_short_of_descriptors(self.descriptor())
    }

    /// The secret that the domain's nonces and window keys grow from. A simulation has its own.
    fn entropy(&mut self) -> std::io::Result<[u8; 32]> {
        ferrofab_os::random()
    }
}
