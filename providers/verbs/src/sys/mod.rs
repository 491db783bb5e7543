//! Owning wrappers of the objects of libibverbs and librdmacm. Every call into either library is here.

pub(crate) mod cm;
pub(crate) mod datagram_pair;
pub(crate) mod device;
pub(crate) mod memory;
pub(crate) mod queue_pair;
pub(crate) mod queues;

use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use ferrofab_os::internal::after_unlock;
use ferrofab_verbs_sys::{self as ffi, Library};

/// The functions of librdmacm and of libibverbs, which it depends on, or else of libibverbs alone. They are never unloaded.
/// The error is `EOPNOTSUPP`.
fn load() -> io::Result<&'static Library> {
    static LOADED: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: the files are rdma-core's, which is trusted as a linked library is.
    let open = |name| unsafe { Library::new(name) };
    if let Some(loaded) = LOADED.get() {
        return loaded.as_ref().ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
    }
    let found = open("librdmacm.so.1").or_else(|_| open("libibverbs.so.1")).ok();
    // What failed for lack of descriptors may work later.
    found.is_none().then(lacks_descriptors).flatten().map_or(Ok(()), Err)?;
    LOADED.get_or_init(|| found);
    load()
}

/// For the calls on an object, or that follow [`load`].
fn library() -> &'static Library {
    load().expect("the library has been loaded")
}

fn lacks_descriptors() -> Option<io::Error> {
    let no_descriptor = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
    std::fs::File::open("/").err().filter(no_descriptor)
}

/// A call of the data path, which is in the table of the object's context.
macro_rules! operation {
    ($name:ident($object:expr $(, $argument:expr)*)) => {
        (*(*$object).context).ops.$name.map_or(-libc::EOPNOTSUPP, |call| call($object $(, $argument)*))
    };
}
use operation;

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made an object. A forked child shares its descriptors and rings, and must leave them be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u32);

impl Process {
    pub(crate) fn current() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// Makes `fork` harmless to the parent. It must come before the first registration.
///
/// Returns whether that is done by keeping registered pages out of the child.
pub(crate) fn prepare_for_forks() -> bool {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    const UNSAFE_FORK: &str = "registered memory is not safe from fork; set RDMAV_FORK_SAFE=1";
    static WITHHOLDS: OnceLock<bool> = OnceLock::new();
    // SAFETY: the handler only touches an atomic, and the other calls take no arguments.
    *WITHHOLDS.get_or_init(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
        // Before Linux 5.12, a fork left the device with the child's copy of a registered page.
        let status = library().ibv_is_fork_initialized.as_ref().map(|call| call());
        !matches!(status, Ok(ffi::ibv_fork_status::IBV_FORK_UNNEEDED))
            && check(library().ibv_fork_init())
                .map_err(|error| after_unlock(move || tracing::warn!(%error, "{UNSAFE_FORK}")))
                .is_ok()
    })
}

/// Reads a return code. Some calls return the error's number, and others -1 with `errno` set.
fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::last_os_error()),
    }
}

fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(fd, true)?)
}

/// A C structure with every field zero.
///
/// # Safety
///
/// `T` holds only integers, raw pointers, and unions and arrays of them.
unsafe fn blank<T>() -> T {
    // SAFETY: zero is a value of each of those.
    unsafe { std::mem::zeroed() }
}

type Destroy<T> = unsafe fn(&Library, *mut T) -> c_int;

/// An object of one of the libraries, and the call that destroys it.
struct Handle<T> {
    raw: NonNull<T>,
    destroy: Option<Destroy<T>>,
    process: Process,
}

// SAFETY: both libraries may be called from any thread, and libibverbs locks its objects itself. librdmacm writes an
// id unlocked while it reads some of the id's events. But only a request that has no answer yet is held apart from
// its channel's reader, and the events of such a request write nothing.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what a call has just returned, or its `errno` if that was null.
    ///
    /// # Safety
    ///
    /// `raw` is null or a new object that `destroy` destroys, and what it was made from outlives the handle.
    unsafe fn new(raw: *mut T, destroy: Destroy<T>) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, destroy: Some(destroy), process: Process::current() })
    }

    #[inline]
    fn ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// Destroys the object, and returns whether the device has let go of it.
    fn release(mut self) -> bool {
        self.destroy()
    }

    fn destroy(&mut self) -> bool {
        let Some(destroy) = self.destroy.take().filter(|_| self.process.is_current()) else { return true };
        // SAFETY: the object is alive, and both callers end the handle.
        match check(unsafe { destroy(library(), self.ptr()) }) {
            Ok(()) => true,
            // The kernel answers so once it has taken a removed device's objects away itself.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => true,
            Err(error) => {
                let object = std::any::type_name::<T>();
                after_unlock(move || tracing::warn!(%error, object, "cannot destroy an RDMA object"));
                false
            }
        }
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        self.destroy();
    }
}
