//! Windows.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use ferrofab_core::{
    Access, Capabilities, Contents, ErrorKind, Fault, Memory, Refused, Result, Window, WindowConfig,
    WindowDescriptor, WordOp,
};
use ferrofab_ofi_sys::*;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use crate::domain::{Owner, State};
use crate::object::{locked, unclaimed};
use crate::region::Region;

/// Pages that stand in for the owned memory of a window.
///
/// Closing a region does not stop a peer's write that libfabric has begun, and a registration cache may keep its key
/// alive. So memory that goes back to safe code is never exposed itself. A closed window's stand-in is kept by
/// the endpoints that were open then.
pub(crate) struct Mapping(Memory);

impl Mapping {
    fn copy_of(bytes: &[u8]) -> Result<Self, Fault> {
        let (len, rights) = (bytes.len().max(1), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, zeroed, long enough, and lives as long as its `Memory`.
        unsafe {
            let mapped = mmap_anonymous(null_mut(), len, rights, MapFlags::PRIVATE);
            let ptr = mapped.map_err(|error| Fault::os(&"mapping a window", &error.into()))?.cast::<u8>();
            ptr.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            Ok(Self(Memory::raw(ptr, bytes.len(), None)))
        }
    }

    fn range(&self) -> (*mut u8, usize) {
        (self.0.as_ptr(), self.0.len().max(1))
    }

    fn empty(&self) {
        let (ptr, len) = self.range();
        // SAFETY: it stays mapped, and its contents are no longer wanted.
        let _ = unsafe { madvise(ptr.cast(), len, Advice::LinuxDontNeed) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (ptr, len) = self.range();
        // SAFETY: this is the mapping, which no endpoint can reach any more.
        let _ = unsafe { munmap(ptr.cast(), len) };
    }
}

/// A window's region. Under `FI_MR_ENDPOINT` its endpoint may close it first.
pub(crate) type Exposure = Mutex<Option<Region>>;

struct Open {
    region: Arc<Exposure>,
    stand_in: Option<Mapping>,
    memory: Memory,
}

struct WindowHandle {
    owner: Arc<Owner>,
    descriptor: WindowDescriptor,
    open: Mutex<Option<Open>>,
}

const CLOSED: Fault = Fault::new(ErrorKind::WrongState, &"the window is closed");

/// libfabric takes a key of all ones for none, and then never forgets the region. So another stands in for it.
pub(crate) fn usable_key(key: u64) -> u64 {
    if key == FI_KEY_NOTAVAIL { u64::from_le_bytes(*b"all ones") } else { key }
}

fn expose(
    owner: &Owner,
    state: &mut State,
    memory: &Memory,
    config: &WindowConfig,
) -> Result<(Arc<Exposure>, Option<Mapping>, WindowDescriptor), Fault> {
    let (network, access) = (&owner.shared.network, config.access);
    network.require(Capabilities::RMA, &"libfabric's provider has no RMA")?;
    if config.key.is_some() {
        network
            .require(Capabilities::WINDOW_KEYS, &"libfabric's provider chooses keys and addresses itself")?;
    }
    if config.counter.is_some() {
        return Err(unclaimed(&"ofi does not count peers' operations"));
    }
    config.check(memory)?;
    let mut ports = state.ports.iter_mut().map(|(_, port)| port).filter(|port| port.link.is_some());
    let port = match (ports.next(), ports.next()) {
        _ if !network.has_mode(FI_MR_ENDPOINT) => None,
        (Some(port), None) => Some(port),
        _ => {
            return Err(unclaimed(
                &"this hardware binds a window to an endpoint, so the domain must have just one",
            ));
        }
    };

    let bytes = memory.as_slice().or(memory.is_empty().then_some(&[]));
    let stand_in = bytes.map(Mapping::copy_of).transpose()?;
    let range = stand_in.as_ref().map_or((memory.as_ptr(), memory.len()), Mapping::range);
    let right = |ours: Access, theirs: u64| if access.intersects(ours | Access::ATOMIC) { theirs } else { 0 };
    let rights = right(Access::READ, FI_REMOTE_READ) | right(Access::WRITE, FI_REMOTE_WRITE);
    let endpoint = port.as_ref().and_then(|port| Some(&port.link.as_ref()?.endpoint));
    // SAFETY: a stand-in outlives its region, and the caller of `Memory::raw` vouches for other memory. A port
    // closes the regions in its `windows` before its endpoint.
    let region =
        unsafe { owner.shared.registrar.region(range, rights, config.key.map(usable_key), endpoint) }?;

    let mut descriptor =
        WindowDescriptor::new(config.key.unwrap_or(region.key()), memory.len() as u64, access);
    descriptor
        .set_device_access(network.has_mode(FI_MR_VIRT_ADDR).then(|| (range.0.addr() as u64, region.key())));
    let region = Arc::new(Mutex::new(Some(region)));
    if let Some(port) = port {
        port.windows.retain(|each| each.strong_count() > 0);
        port.windows.push(Arc::downgrade(&region));
    }
    Ok((region, stand_in, descriptor))
}

pub(crate) fn open(
    owner: &Arc<Owner>,
    memory: Memory,
    config: &WindowConfig,
) -> Result<Arc<dyn Window>, Refused> {
    match expose(owner, &mut owner.shared.lock(), &memory, config) {
        Ok((region, stand_in, descriptor)) => {
            let open = Mutex::new(Some(Open { region, stand_in, memory }));
            Ok(Arc::new(WindowHandle { owner: Arc::clone(owner), descriptor, open }))
        }
        Err(fault) => Err(Refused::new(fault, memory)),
    }
}

impl WindowHandle {
    fn with<R>(
        &self,
        writes: bool,
        access: impl FnOnce(Contents<'_>) -> Result<R, Fault>,
    ) -> Result<R, Fault> {
        // Providers that do atomics in software do them during progress, under this lock.
        let (_domain, open) = (self.owner.shared.lock(), locked(&self.open));
        let Open { stand_in, memory, .. } = open.as_ref().ok_or(CLOSED)?;
        // A write to a shared buffer is left for the buffer itself to refuse.
        let stand_in = stand_in.as_ref().filter(|_| !writes || memory.is_writable());
        // SAFETY: it is one initialised range, the window lends no slice, and the lock keeps the program's other
        // threads out. A device, or a thread of libfabric's, may write it meanwhile, as in any one-sided window.
        access(unsafe { Contents::new(stand_in.map_or(memory, |mapping| &mapping.0)) })
    }

    fn revoke(&self, wanted: bool) -> Result<Memory, Fault> {
        let mut state = self.owner.shared.lock();
        let Open { region, stand_in, memory } = locked(&self.open).take().ok_or(CLOSED)?;
        if !locked(&region).take().is_none_or(Region::close) {
            std::mem::forget(stand_in);
            return Err(Fault::new(ErrorKind::Device, &"libfabric would not let go of the window"));
        }
        if let Some(stand_in) = stand_in {
            if wanted && memory.is_writable() {
                // SAFETY: the two are as long as each other and apart, and the window owns both.
                unsafe { memory.as_ptr().copy_from_nonoverlapping(stand_in.0.as_ptr(), memory.len()) };
            }
            // A device has let go of the pages, but software would send zeros for the rest of a read.
            let may_be_read = self.descriptor.access.contains(Access::READ);
            if !may_be_read || self.owner.shared.network.has_mode(FI_MR_PROV_KEY) {
                stand_in.empty();
            }
            let stand_in = Arc::new(stand_in);
            let open = state.ports.iter_mut().filter(|(_, port)| port.link.is_some());
            open.for_each(|(_, port)| port.retired.push(Arc::clone(&stand_in)));
        }
        Ok(memory)
    }
}

impl Window for WindowHandle {
    fn descriptor(&self) -> WindowDescriptor {
        self.descriptor
    }

    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Fault> {
        self.with(false, |contents| contents.read(offset, into))
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Fault> {
        self.with(true, |contents| contents.write(offset, bytes))
    }

    fn word(&self, offset: usize, op: WordOp) -> Result<u64, Fault> {
        self.with(op != WordOp::Load, |contents| contents.word(offset, op))
    }

    fn close(&self) -> Result<Memory> {
        Ok(self.revoke(true)?)
    }
}

impl Drop for WindowHandle {
    fn drop(&mut self) {
        let _ = self.revoke(false);
    }
}
