//! Memory that peers can reach: its rights, and the descriptor that they reach it by.

use std::sync::Arc;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Counter, Error, ErrorKind, Fault, Memory, Result, setters};

bitflags::bitflags! {
    /// What peers may do to a window.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// RMA read, and on an engine-served window an atomic read.
        const READ = 1;
        /// RMA write.
        const WRITE = 1 << 1;
        /// Sum and compare-swap on one aligned 64-bit integer, which RDMA devices do themselves.
        const WORD_ATOMIC = 1 << 2;
        /// Every atomic operation. No device serves such a window.
        const ATOMIC = 1 << 3 | Self::WORD_ATOMIC.bits();
    }
}

/// How to open a window.
///
/// A window is *one-sided* if the provider has [`ONE_SIDED`](crate::Capabilities::ONE_SIDED) and nothing
/// here needs the owner's processor. Otherwise it is *engine-served*: peers are served when its domain
/// progresses. With [`LOCAL_ONE_SIDED`](crate::Capabilities::LOCAL_ONE_SIDED), peers on the same host need that only
/// for a window with a key, a counter or `engine_served`, or whose memory is raw, shared or from a pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WindowConfig {
    /// The peers' rights.
    pub access: Access,
    /// The caller's own key, in place of an unguessable one. The window is then engine-served.
    pub key: Option<u64>,
    /// Counts peers' writes and atomics. The window is then engine-served.
    pub counter: Option<Arc<dyn Counter>>,
    /// Be engine-served in any case.
    pub engine_served: bool,
    /// For the libfabric plug-in: peers know only its key, and name its bytes by their addresses. A key that the provider
    /// chooses is the device's too, unless it has the bit [`WindowDescriptor::NOT_THE_DEVICES`].
    #[doc(hidden)]
    pub by_address: bool,
}

impl WindowConfig {
    /// A window with these rights and a key that the provider chooses.
    pub fn new(access: Access) -> Self {
        Self { access, key: None, counter: None, engine_served: false, by_address: false }
    }

    setters! {
        /// Chooses the key.
        key(key: u64) => key = Some(key);
        /// Counts peers' writes and atomics.
        counter(counter: &Arc<dyn Counter>) => counter = Some(Arc::clone(counter));
        /// Makes the window engine-served.
        engine_served() => engine_served = true;
    }

    /// For providers: whether `memory` can be such a window.
    pub fn check(&self, memory: &Memory) -> Result<(), Fault> {
        let reason = if !memory.is_contiguous() {
            &"a window is one range, not a list or a view"
        } else if !Access::READ.contains(self.access) && !memory.is_writable() {
            &"a shared buffer cannot be written"
        } else if memory.is_empty() && memory.capacity() > 0 {
            &"a window opens the memory's length, not its capacity, so give it one, as `vec![0; len]` does"
        } else {
            return Ok(());
        };
        Err(Fault::new(ErrorKind::InvalidArgument, reason))
    }
}

/// An atomic step on a 64-bit word of one's own window. See [`Window::word`](crate::Window::word).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WordOp {
    /// Only read it.
    Load,
    /// Replace it.
    Swap(u64),
    /// Add to it, wrapping round.
    Add(u64),
    /// Replace it with `new` if it is `expected`.
    CompareSwap {
        /// The value to look for.
        expected: u64,
        /// The value to store.
        new: u64,
    },
}

/// What a peer needs to reach a window. Send it with [`to_bytes`](Self::to_bytes).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WindowDescriptor {
    /// Names the window in its domain.
    pub key: u64,
    /// Its length in bytes.
    pub len: u64,
    /// The rights that it gives.
    pub access: Access,
    one_sided: Option<(u64, u64)>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Stored {
    version: u8,
    one_sided: u8,
    /// In place of `one_sided`, for a key of over 32 bits. The first release cannot use one, and asks the owner's engine.
    wide: u8,
    reserved: u8,
    access: U32,
    key: U64,
    len: U64,
    address: U64,
    device_key: U64,
}

const FORMAT_VERSION: u8 = 1;

impl WindowDescriptor {
    /// See [`WindowConfig::by_address`].
    #[doc(hidden)]
    pub const NOT_THE_DEVICES: u64 = 1 << 63;

    /// An engine-served window.
    pub fn new(key: u64, len: u64, access: Access) -> Self {
        Self { key, len, access, one_sided: None }
    }

    /// A window of which only the key is known. Its owner checks the range and the rights.
    pub fn from_key(key: u64) -> Self {
        Self::new(key, u64::MAX, Access::all())
    }

    /// Whether a device serves the window, so that its owner need not progress.
    #[inline]
    pub fn is_one_sided(&self) -> bool {
        self.one_sided.is_some()
    }

    /// For providers: a one-sided window's address, and the device's key.
    #[inline]
    pub fn device_access(&self) -> Option<(u64, u64)> {
        self.one_sided
    }

    /// For providers: sets what [`device_access`](Self::device_access) returns.
    #[inline]
    pub fn set_device_access(&mut self, address_and_key: Option<(u64, u64)>) {
        self.one_sided = address_and_key;
    }

    /// Whether the window gives the right `access` to `len` bytes at `offset`.
    #[inline]
    pub fn permits(&self, access: Access, offset: u64, len: u64) -> Result<(), Fault> {
        if !self.access.contains(access) {
            let reason = match access {
                Access::READ => &"the window lacks the right READ",
                Access::WRITE => &"the window lacks the right WRITE",
                Access::WORD_ATOMIC => &"the window lacks the right WORD_ATOMIC",
                Access::ATOMIC => {
                    &"the window lacks the right ATOMIC; WORD_ATOMIC is for a sum or compare-swap of one u64 or i64"
                }
                _ => &"the window lacks one of those rights",
            };
            return Err(Fault::new(ErrorKind::AccessDenied, reason));
        }
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Fault::new(ErrorKind::OutOfRange, &"the range ends past the window"));
        }
        Ok(())
    }

    /// A form to send or store, which every later version reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (address, device_key) = self.one_sided.unwrap_or_default();
        let wide = device_key >> 32 != 0;
        let stored = Stored {
            version: FORMAT_VERSION,
            access: self.access.bits().into(),
            one_sided: (self.one_sided.is_some() && !wide).into(),
            wide: wide.into(),
            reserved: 0,
            key: self.key.into(),
            len: self.len.into(),
            address: address.into(),
            device_key: device_key.into(),
        };
        stored.as_bytes().to_vec()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid = |why| Error::new(ErrorKind::InvalidArgument, format!("not a window descriptor: {why}"));
        if let Some(version) = bytes.first().filter(|version| **version != FORMAT_VERSION) {
            return Err(invalid(format!("format version {version} is unknown to this build")));
        }
        let stored = Stored::read_from_bytes(bytes)
            .map_err(|_| invalid(format!("{} bytes in place of {}", bytes.len(), size_of::<Stored>())))?;
        Ok(Self {
            key: stored.key.get(),
            len: stored.len.get(),
            access: Access::from_bits(stored.access.get()).ok_or_else(|| invalid("unknown rights".into()))?,
            one_sided: (stored.one_sided | stored.wide != 0)
                .then(|| (stored.address.get(), stored.device_key.get())),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wide_key_is_engine_served_for_the_first_release() {
        let mut descriptor = WindowDescriptor::new(7, 4096, Access::READ);
        descriptor.one_sided = Some((0x1000, 1 << 32));
        assert_eq!(descriptor.to_bytes()[..3], [1, 0, 1]);
        assert_eq!(WindowDescriptor::from_bytes(&descriptor.to_bytes()).unwrap(), descriptor);
    }

    #[test]
    fn version_1_bytes_keep_their_meaning() {
        let bytes = [0x3_0000_0101_u64, 7, 4096, 0x1000, 9].map(u64::to_le_bytes).concat();
        let mut descriptor = WindowDescriptor::new(7, 4096, Access::READ | Access::WRITE);
        descriptor.one_sided = Some((0x1000, 9));
        assert_eq!(descriptor.to_bytes(), bytes);
        assert_eq!(WindowDescriptor::from_bytes(&bytes).unwrap(), descriptor);
        assert!(WindowDescriptor::from_bytes(&bytes[..39]).unwrap_err().message().contains("39 bytes"));
        assert!(WindowDescriptor::from_bytes(&[2; 40]).unwrap_err().message().contains("version 2"));
    }

    #[test]
    fn a_range_that_wraps_round_is_out_of_range() {
        let window = WindowDescriptor::new(1, 16, Access::READ);
        assert_eq!(window.permits(Access::READ, 16, 0), Ok(()));
        assert_eq!(window.permits(Access::READ, u64::MAX, 2).unwrap_err().kind(), ErrorKind::OutOfRange);
        assert_eq!(window.permits(Access::WRITE, 0, 1).unwrap_err().kind(), ErrorKind::AccessDenied);
    }
}
