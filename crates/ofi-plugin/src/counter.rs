//! `fid_cntr`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::domain::Domain;
use crate::errors::{Errno, Outcome, UNSUPPORTED};
use crate::wait::{check_wait_object, control_wait};

#[repr(C)]
pub(crate) struct Counter {
    head: Head<fid_cntr>,
    pub(crate) inner: Arc<dyn ferrofab::Counter>,
    /// The successes that the program last read, which `fi_trywait` waits to see exceeded.
    seen: AtomicU64,
    domain: Arc<Domain>,
}

impl Counter {
    pub(crate) fn arm(&self) -> Outcome<bool> {
        self.domain.left();
        let armed = self.inner.arm(self.seen.load(Relaxed).saturating_add(1))?;
        if !armed {
            self.seen.store(self.inner.read(), Relaxed);
        }
        Ok(armed)
    }
}

// SAFETY: it starts with its head.
unsafe impl Object for Counter {
    const CLASS: usize = FI_CLASS_CNTR;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { control_wait(|| self.inner.descriptor(), command, argument) }
    }
}

static OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: Some(read),
    readerr: Some(readerr),
    add: Some(add),
    set: Some(set),
    wait: Some(wait),
    adderr: Some(adderr),
    seterr: Some(seterr),
};

macro_rules! changes {
    ($($name:ident => $method:ident),*) => {entry! {$(
        fn $name(counter: *mut fid_cntr, value: u64) -> c_int {
            Counter::at(counter)?.inner.$method(value);
            Ok(0)
        }
    )*}};
}
changes!(add => add, adderr => add_errors, seterr => set_errors);

entry! {
    pub(crate) fn open(
        domain: *mut fid_domain, attr: *mut fi_cntr_attr, out: *mut *mut fid_cntr, context: *mut c_void,
    ) -> c_int {
        let (domain, attr) = (Domain::share(domain)?, attr.as_ref().copied().unwrap_or_default());
        check_wait_object(attr.wait_obj)?;
        if attr.events != FI_CNTR_EVENTS_COMP || attr.flags != 0 {
            return Err(UNSUPPORTED);
        }
        let head = Head::new(fid_cntr { fid: Counter::fid(context), ops: table(&OPS) });
        Counter { head, inner: domain.inner.counter()?, seen: 0.into(), domain }.give(out)
    }

    fn read(counter: *mut fid_cntr) -> u64 {
        let counter = Counter::at(counter)?;
        counter.domain.polled();
        let successes = counter.inner.read();
        counter.seen.store(successes, Relaxed);
        Ok(successes)
    }

    fn set(counter: *mut fid_cntr, value: u64) -> c_int {
        let counter = Counter::at(counter)?;
        counter.inner.set(value);
        counter.seen.fetch_min(value, Relaxed);
        Ok(0)
    }

    fn readerr(counter: *mut fid_cntr) -> u64 {
        Ok(Counter::at(counter)?.inner.errors())
    }

    fn wait(counter: *mut fid_cntr, threshold: u64, milliseconds: c_int) -> c_int {
        let counter = Counter::at(counter)?;
        counter.domain.left();
        let (reached, interrupted) = ferrofab::interruptible(|| counter.inner.wait(threshold, timeout(milliseconds)));
        reached.map(|_| 0).map_err(|error| if interrupted { Errno(libc::EINTR) } else { error.kind().into() })
    }
}
