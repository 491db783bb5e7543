//! The memory that peers may reach: its keys, and the rights that each gives.
//!
//! A device, another domain or the owner of raw memory may write a window at any time, so its bytes are reached only
//! through raw pointers.

mod atomic;
mod sharing;
mod span;

use std::ptr::NonNull;

use ferrofab_core::{
    Access, Atomic, Capabilities, Contents, ErrorKind, Fault, Memory, Refused, Registration, WindowConfig,
    WindowDescriptor,
};
use ferrofab_os::internal::after_unlock;
use hashbrown::HashMap;

use self::sharing::Moved;
pub(crate) use self::span::Span;
use crate::completions::Counter;
use crate::secrets::Secrets;
use crate::slab::{Id, Slab, Weak};
use crate::wire::Verdict;
use crate::{Profile, Transport};

const CLOSED: Fault = Fault::new(ErrorKind::WrongState, &"the window is closed");

pub(crate) struct Window {
    /// Declared before the memory, so that it is dropped first.
    registration: Registration,
    memory: Memory,
    moved: Option<Moved>,
    descriptor: WindowDescriptor,
    /// The offset by which peers name its first byte.
    origin: usize,
    counter: Option<Id<Counter>>,
}

impl Window {
    /// Memory for the engine to serve, until it is exposed to a device. It has no key yet.
    pub(crate) fn new(
        memory: Memory,
        config: &WindowConfig,
        counter: Option<Id<Counter>>,
    ) -> Result<Self, Refused> {
        if let Err(fault) = config.check(&memory) {
            return Err(Refused::new(fault, memory));
        }
        let descriptor = WindowDescriptor::new(0, memory.len() as u64, config.access);
        let origin = if config.by_address { memory.as_ptr().expose_provenance() } else { 0 };
        Ok(Self { registration: Registration::default(), memory, moved: None, descriptor, origin, counter })
    }

    /// Gives it the key in `config`, or else one that nobody can guess.
    pub(crate) fn name(
        mut self,
        config: &WindowConfig,
        windows: &Windows,
        secrets: &mut Secrets,
    ) -> Result<Self, Refused> {
        let mark = if config.by_address { WindowDescriptor::NOT_THE_DEVICES } else { 0 };
        let mut draws = std::iter::repeat_with(|| u64::from_le_bytes(secrets.draw()) | mark);
        let is_free = |key: &u64| !windows.by_key.contains_key(key);
        match config.key.or_else(|| draws.find(is_free)).filter(is_free) {
            Some(key) => self.descriptor.key = key,
            None => {
                return Err(Refused::new(
                    Fault::new(ErrorKind::InUse, &"another window has that key"),
                    self.memory,
                ));
            }
        }
        Ok(self)
    }

    /// Shares it with peers on this host and registers it with the device, as far as they can serve what `config` asks for.
    pub(crate) fn expose(
        mut self,
        transport: &mut impl Transport,
        profile: &Profile,
        config: &WindowConfig,
        windows: &Windows,
    ) -> Result<Self, Refused> {
        if config.engine_served || config.key.is_some() || self.counter.is_some() || self.memory.is_empty() {
            return Ok(self);
        } else if !self.memory.is_disposable() && !config.by_address {
            // SAFETY: it is one range, and neither raw nor shared. The two fields go together.
            self.moved = unsafe { Moved::new(transport, &mut self.memory, &self.descriptor) };
        }
        let memory = &self.memory;
        let one_sided = profile.capabilities.contains(Capabilities::ONE_SIDED)
            && !config.access.contains(Access::ATOMIC)
            && (profile.device_atomics || !config.access.contains(Access::WORD_ATOMIC));
        if !one_sided {
            return Ok(self);
        }
        // SAFETY: the window releases the registration before it lets go of the memory.
        match unsafe {
            transport.register(memory.as_ptr(), memory.len(), memory.is_writable(), config.access)
        } {
            // The transport does without its device.
            Ok(registration) if registration.issuer() != transport.issuer() => return Ok(self),
            Ok(registration)
                if config.by_address && windows.by_key.contains_key(&registration.remote_key()) =>
            {
                return Ok(self);
            }
            Ok(registration) => self.registration = registration,
            Err(error) => {
                let reason =
                    &"the device could not register the window; raise `ulimit -l`, or make it engine-served";
                let fault = Fault::new(error.kind(), reason);
                after_unlock(move || tracing::warn!(%error, "a window could not be registered"));
                return Err(Refused::new(fault, self.moved.map_or(self.memory, |moved| moved.back(true))));
            }
        }
        let address = self.memory.as_ptr().expose_provenance() as u64;
        if config.by_address {
            self.descriptor.key = self.registration.remote_key();
        }
        self.descriptor.set_device_access(Some((address, self.registration.remote_key())));
        Ok(self)
    }

    /// Where the byte is that peers name by `offset`.
    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        // One that is known by address may span every allocation of a C program.
        if self.origin == 0 {
            self.memory.as_ptr().wrapping_add(offset)
        } else {
            std::ptr::with_exposed_provenance_mut(offset)
        }
    }

    /// Its bytes, unless they are shared or the caller's own.
    pub(crate) fn owned_bytes(&self) -> Option<NonNull<[u8]>> {
        let owned = self.moved.is_some() || (self.memory.is_writable() && !self.memory.is_raw());
        Some(NonNull::slice_from_raw_parts(
            NonNull::new(self.memory.as_ptr()).filter(|_| owned)?,
            self.memory.len(),
        ))
    }

    pub(crate) fn counter(&self) -> Option<Id<Counter>> {
        self.counter
    }

    pub(crate) fn contents(&self) -> Contents<'_> {
        // SAFETY: the window owns its memory and lends no slice, and the domain's lock keeps other threads out. A
        // device or a peer with a mapping of its own is no thread here, and whoever gives sim its devices vouches for those.
        unsafe { Contents::new(&self.memory) }
    }
}

#[derive(Default)]
pub(crate) struct Windows {
    table: Slab<Window>,
    by_key: HashMap<u64, Id<Window>>,
}

impl Windows {
    /// Takes a window that has been named since the last was opened.
    pub(crate) fn open(&mut self, window: Window) -> (Weak<Window>, WindowDescriptor) {
        let descriptor = window.descriptor;
        let id = self.table.insert(window);
        self.by_key.insert(descriptor.key, id);
        (self.table.downgrade(id), descriptor)
    }

    pub(crate) fn get(&self, window: Weak<Window>) -> Result<&Window, Fault> {
        self.table.upgrade(window).map(|id| &self.table[id]).ok_or(CLOSED)
    }

    /// The memory has the window's contents only if they are `wanted`.
    pub(crate) fn close(&mut self, window: Weak<Window>, wanted: bool) -> Result<Memory, Fault> {
        let Window { registration, memory, moved, descriptor, .. } =
            self.table.remove(self.table.upgrade(window).ok_or(CLOSED)?);
        self.by_key.remove(&descriptor.key);
        if !registration.release() {
            std::mem::forget((memory, moved));
            let reason = &"the device would not let go of the window, so its memory is leaked";
            return Err(Fault::new(ErrorKind::Device, reason));
        }
        Ok(moved.map_or(memory, |moved| moved.back(wanted)))
    }

    /// The window with `key`, if it gives `right` to `len` bytes at `offset`.
    pub(crate) fn authorise(
        &self,
        key: u64,
        right: Access,
        offset: u64,
        len: u64,
    ) -> Result<Weak<Window>, Verdict> {
        let id = *self.by_key.get(&key).ok_or(Verdict::BadKey)?;
        let Window { descriptor, origin, .. } = &self.table[id];
        match descriptor.permits(right, offset.checked_sub(*origin as u64).ok_or(Verdict::OutOfRange)?, len) {
            Ok(()) => Ok(self.table.downgrade(id)),
            Err(fault) if fault.kind() == ErrorKind::OutOfRange => Err(Verdict::OutOfRange),
            Err(_) => Err(Verdict::AccessDenied),
        }
    }

    /// Applies a peer's atomic operation if it is allowed, and appends the elements as they were to `old`.
    ///
    /// # Safety
    ///
    /// The operation passed its check.
    pub(crate) unsafe fn apply(
        &self,
        key: u64,
        offset: u64,
        request: &Atomic<'_>,
        old: Option<&mut Vec<u8>>,
    ) -> Result<&Window, Verdict> {
        let window = &self.table[*self.by_key.get(&key).ok_or(Verdict::BadKey)?];
        self.authorise(key, request.right(window.descriptor.access), offset, request.operands.len() as u64)?;
        if window.descriptor.device_access().is_some() {
            return Err(Verdict::DeviceAtomics);
        }
        // SAFETY: the range is in a window that gives a right to change it, so its memory is writable, or else
        // the operation is a read, which writes nothing.
        unsafe { atomic::apply(request, window.at(offset as usize), old) };
        Ok(window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_gives_its_rights_to_its_range_until_it_is_closed() {
        let (mut windows, mut secrets) = (Windows::default(), Secrets::new([0; 32]));
        let config = WindowConfig::new(Access::READ).key(7);
        let mut new = |windows: &Windows| {
            Window::new(vec![0; 16].into(), &config, None)?.name(&config, windows, &mut secrets)
        };
        let (window, _) = windows.open(new(&windows).unwrap());
        assert_eq!(new(&windows).err().unwrap().fault.kind(), ErrorKind::InUse);
        assert_eq!(windows.authorise(7, Access::READ, 8, 8).err(), None);
        assert_eq!(windows.authorise(7, Access::READ, 9, 8).err(), Some(Verdict::OutOfRange));
        assert_eq!(windows.authorise(7, Access::WRITE, 0, 1).err(), Some(Verdict::AccessDenied));
        assert_eq!(windows.close(window, true).unwrap().len(), 16);
        assert_eq!(windows.authorise(7, Access::READ, 0, 1).err(), Some(Verdict::BadKey));
        assert!(windows.get(window).is_err());
    }
}
