//! The seam to a transport whose peers are on this host, and can reach each other's memory without frames.
//!
//! All of it only saves time. Whatever it refuses goes by frames.

use ferrofab_core::WindowDescriptor;

use crate::LinkId;

/// What came of [`Local::fetch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetched {
    /// The bytes are those that were lent.
    Done,
    /// Nothing was copied, because the link has input to read.
    Busy,
    /// It cannot be done, and the destination holds anything.
    Refused,
}

/// Each method refuses a link that is another transport's.
///
/// # Safety
///
/// - `fetch` gives `Done` only if it wrote the whole range, before the peer recalled the key or closed the link.
/// - The range that `visit` gives stays mapped and writable during that call, and starts a page.
pub unsafe trait Local {
    /// The key by which the peer can fetch from this process, if it is able to.
    fn lend(&mut self, link: LinkId) -> Option<u64>;

    /// Spoils every key that the link has lent. Returns whether all that the peer sent before any fetch has been read.
    fn recall(&mut self, link: LinkId) -> bool;

    /// Flushes the link, and fills `to` from the peer's `address`.
    ///
    /// # Safety
    ///
    /// `to` is writable.
    unsafe fn fetch(&mut self, link: LinkId, to: *mut [u8], address: u64, key: u64) -> Fetched;

    /// Makes memory for a window to move into.
    fn share(&mut self, window: &WindowDescriptor) -> Option<Box<dyn SharedWindow>>;

    /// Lets an admitted peer visit this domain's shared windows.
    fn invite(&mut self, link: LinkId);

    /// Calls `access` with the peer's window of this key, and its first byte. Returns whether that gave `true`, and the
    /// window was open from before until after.
    fn visit(
        &mut self,
        link: LinkId,
        key: u64,
        writes: bool,
        access: &mut dyn FnMut(&WindowDescriptor, *mut u8) -> bool,
    ) -> bool;
}

/// Memory that invited peers can map.
///
/// # Safety
///
/// It starts a page, and is readable and writable for the window's length until it is dropped.
pub unsafe trait SharedWindow: Send {
    /// Its first byte.
    fn as_ptr(&self) -> *mut u8;

    /// Lets peers in.
    fn open(&mut self);

    /// Keeps peers out. The memory then has the effect of every visit that succeeds.
    fn close(&mut self);
}
