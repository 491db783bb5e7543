//! A window whose owner sees it as a slice of atomic integers.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{
    AtomicI8, AtomicI16, AtomicI32, AtomicI64, AtomicU8, AtomicU16, AtomicU32, AtomicU64,
};

use crate::{Buffer, Domain, Error, ErrorKind, Result, WindowConfig, WindowDescriptor};

/// For ferrofab's own engine: the contents of a window that nobody can close any more but by dropping this.
#[derive(Debug)]
pub struct Pinned {
    bytes: NonNull<[u8]>,
    _window: Arc<dyn Any + Send + Sync>,
}

// SAFETY: it is only an address, and what keeps that valid.
unsafe impl Send for Pinned {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// # Safety
    ///
    /// While `window` lives, the bytes stay in place, initialised and writable, and nothing makes a reference to them.
    pub unsafe fn new(bytes: NonNull<[u8]>, window: Arc<dyn Any + Send + Sync>) -> Self {
        Self { bytes, _window: window }
    }
}

/// One of the standard library's atomic integers, of 8 to 64 bits.
pub trait AtomicInteger: sealed::Sealed + Send + Sync + 'static {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! integers {
    ($($ty:ty),*) => {$(
        impl sealed::Sealed for $ty {}
        impl AtomicInteger for $ty {}
    )*};
}
integers!(AtomicI8, AtomicI16, AtomicI32, AtomicI64, AtomicU8, AtomicU16, AtomicU32, AtomicU64);

/// A window that the library allocates, and that its owner uses as a slice of atomics, with no call and no lock.
/// Dropping it closes it.
///
/// The owner's operations are atomic with peers' atomics, unless a device does those: see
/// [`Window::word`](crate::Window::word). A peer's write is a copy of bytes, and may be seen half done.
pub struct AtomicWindow<A> {
    contents: Pinned,
    descriptor: WindowDescriptor,
    element: PhantomData<A>,
}

impl<A: AtomicInteger> AtomicWindow<A> {
    /// Opens a window of `len` zeros. Peers' offsets count bytes.
    pub fn new(domain: &dyn Domain, len: usize, config: &WindowConfig) -> Result<Self> {
        let too_large =
            || Error::new(ErrorKind::Exhausted, format!("no memory for a window of {len} integers"));
        let size = len.checked_mul(size_of::<A>()).ok_or_else(too_large)?;
        let padded = size.checked_add(align_of::<A>()).ok_or_else(too_large)?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(padded).map_err(|_| too_large())?;
        bytes.resize(padded, 0);
        let mut buffer = Buffer::from(bytes);
        drop(buffer.split_to(buffer.as_ptr().align_offset(align_of::<A>())));
        let window = domain.window(buffer.split_to(size).into(), config)?;
        let descriptor = window.descriptor();
        let fits = |pinned: &Pinned| pinned.bytes.len() == size && pinned.bytes.cast::<A>().is_aligned();
        let contents = window.pin().filter(fits);
        let contents =
            contents.ok_or(Error::new(ErrorKind::Unsupported, "this provider has no atomic windows"))?;
        Ok(Self { contents, descriptor, element: PhantomData })
    }

    /// What peers need to reach it.
    pub fn descriptor(&self) -> WindowDescriptor {
        self.descriptor
    }
}

impl<A: AtomicInteger> Deref for AtomicWindow<A> {
    type Target = [A];

    #[inline]
    fn deref(&self) -> &[A] {
        let bytes = self.contents.bytes;
        // SAFETY: the bytes are aligned, and valid while `contents` lives. An atomic integer may have any bits, and may
        // change under a shared reference.
        unsafe { std::slice::from_raw_parts(bytes.cast().as_ptr(), bytes.len() / size_of::<A>()) }
    }
}

impl<A> fmt::Debug for AtomicWindow<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AtomicWindow").field(&self.descriptor).finish()
    }
}
