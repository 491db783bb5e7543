//! `fid_mr`.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ferrofab::{Access, ErrorKind, Memory, Window, WindowConfig};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::errors::{BAD_FLAGS, Errno, INVALID, Outcome, UNSUPPORTED};

#[repr(C)]
pub(crate) struct Region {
    head: Head<fid_mr>,
    /// Only a region with a remote right has one.
    window: Mutex<Option<(Arc<dyn Window>, WindowConfig)>>,
    counter: Mutex<Option<Arc<Counter>>>,
    descriptor: u64,
    domain: Arc<Domain>,
}

// SAFETY: it starts with its head.
unsafe impl Object for Region {
    const CLASS: usize = FI_CLASS_MR;

    fn bind(&self, other: Fid, flags: u64) -> Outcome {
        // Every endpoint of the domain serves the region as it is.
        if other.get::<Endpoint>().is_some() {
            return Ok(());
        }
        let counter = other.share::<Counter>().ok_or(INVALID)?;
        (flags == FI_REMOTE_WRITE).then_some(()).ok_or(BAD_FLAGS)?;
        if let Some((window, config)) = &mut *locked(&self.window) {
            config.key.ok_or(UNSUPPORTED)?;
            // A window gets its counter as it opens.
            *window = self.domain.inner.window(window.close()?, &config.clone().counter(&counter.inner))?;
        }
        *locked(&self.counter) = Some(counter);
        Ok(())
    }

    unsafe fn control(&self, command: c_int, _: *mut c_void) -> Outcome {
        (command == FI_ENABLE).then_some(()).ok_or(UNSUPPORTED)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.domain.registrations.remove(self.descriptor);
    }
}

fn window_config(domain: &Domain, access: u64, key: u64) -> Option<WindowConfig> {
    let one_sided = domain.description.is_one_sided();
    let mut rights = Access::empty();
    rights.set(Access::READ, access & FI_REMOTE_READ != 0);
    rights.set(Access::WRITE, access & FI_REMOTE_WRITE != 0);
    rights.set(Access::ATOMIC, access & FI_REMOTE_WRITE != 0 && !one_sided);
    let mut config = WindowConfig::new(rights);
    config.engine_served = domain.description.is_basic();
    config.by_address = one_sided || config.engine_served;
    config.key = (!config.by_address).then_some(key);
    (!rights.is_empty()).then_some(config)
}

/// What a region at null stands for. No program has memory below it.
const ADDRESS_SPACE: Range<usize> = 4096..isize::MAX as usize;

/// # Safety
///
/// Peers may use the range as `config` says, until the window closes.
unsafe fn open_window(
    domain: &Domain,
    range: Range<usize>,
    config: &mut WindowConfig,
) -> Outcome<Arc<dyn Window>> {
    // SAFETY: the caller's promise.
    let memory = unsafe { Memory::raw(pointer(range.start as u64).cast(), range.len(), None) };
    match domain.inner.window(memory, config) {
        Ok(window) => Ok(window),
        Err(refused) if refused.fault.kind() != ErrorKind::InUse => Err(refused.into()),
        // Programs that ask for this mode only as they open the domain give every region the same key.
        Err(refused) if domain.description.domain.mr_mode & FI_MR_PROV_KEY != 0 => {
            config.key = None;
            config.engine_served = true;
            Ok(domain.inner.window(refused.memory, config)?)
        }
        Err(_) => Err(Errno(FI_ENOKEY)),
    }
}

pub(crate) static OPS: fi_ops_mr =
    fi_ops_mr { size: size_of::<fi_ops_mr>(), reg: Some(reg), regv: Some(regv), regattr: Some(regattr) };

entry! {
    fn reg(
        domain: *mut fid, start: *const c_void, len: usize, access: u64, offset: u64, key: u64, flags: u64,
        out: *mut *mut fid_mr, context: *mut c_void,
    ) -> c_int {
        let domain = Domain::share(domain)?;
        let everything = start.is_null() && len >= ADDRESS_SPACE.end;
        plausible(start.cast::<u8>(), if everything { 0 } else { len })?;
        (offset == 0).then_some(()).ok_or(INVALID)?;
        (flags & !FI_RMA_EVENT == 0).then_some(()).ok_or(BAD_FLAGS)?;
        let (start, mut key, mut window, mut descriptor) = (start.cast_mut().cast::<u8>(), key, None, 0);
        if let Some(mut config) = window_config(&domain, access, key) {
            config.by_address |= everything;
            config.engine_served |= everything;
            let first = start.expose_provenance();
            let opened = open_window(&domain, if everything { ADDRESS_SPACE } else { first..first + len }, &mut config)?;
            key = opened.descriptor().key;
            config.key = config.key.or(config.engine_served.then_some(key));
            window = Some((opened, config));
        }
        // Registering only saves time, so memory that a device will not take does without.
        let local = access & (FI_SEND | FI_RECV | FI_READ | FI_WRITE) != 0 && len > 0 && !everything;
        let registration = local.then(|| domain.inner.register_locally(start, len).ok()).flatten();
        if let Some(registration) = registration.filter(|made| made.issuer() != 0) {
            let range = start.addr()..start.addr() + len;
            descriptor = domain.registrations.insert(range, registration);
        }
        let head = Head::new(fid_mr { fid: Region::fid(context), mem_desc: pointer(descriptor), key });
        Region { head, window: Mutex::new(window), counter: Mutex::default(), descriptor, domain }.give(out)
    }

    fn regv(
        domain: *mut fid, parts: *const iovec, count: usize, access: u64, offset: u64, key: u64, flags: u64,
        out: *mut *mut fid_mr, context: *mut c_void,
    ) -> c_int {
        (flags & !FI_RMA_EVENT == 0).then_some(()).ok_or(BAD_FLAGS)?;
        let [part] = array(parts, count)? else { return Err(INVALID) };
        Ok(reg(domain, part.iov_base, part.iov_len, access, offset, key, flags, out, context))
    }

    // Only the fields that 1.17 has are read, and through the pointer, since the structure may end there.
    // `iface` means nothing without `FI_HMEM`, which is never offered.
    fn regattr(domain: *mut fid, attr: *const fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> c_int {
        present(attr)?;
        if (*attr).auth_key_size != 0 {
            return Err(UNSUPPORTED);
        }
        let (parts, count) = ((*attr).__bindgen_anon_1.mr_iov, (*attr).iov_count);
        Ok(regv(domain, parts, count, (*attr).access, (*attr).offset, (*attr).requested_key, flags, out, (*attr).context))
    }
}
