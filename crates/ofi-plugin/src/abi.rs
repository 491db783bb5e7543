//! The boundary with C: entry points, objects behind a `fid`, and the caller's pointers.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ferrofab_ofi_sys::*;

use crate::errors::{Errno, INVALID, Outcome, UNSUPPORTED};

/// What the untyped pointers of a call are.
pub(crate) type Bytes = *const c_void;
pub(crate) type Room = *mut c_void;
pub(crate) type Desc = *mut c_void;
pub(crate) type Context = *mut c_void;

/// What C gets from an entry point that failed.
pub(crate) trait Status {
    fn failure(errno: Errno) -> Self;
}

macro_rules! status {
    ($($ty:ty => $failure:expr),*) => {$(
        impl Status for $ty {
            fn failure(errno: Errno) -> Self {
                $failure(errno.0)
            }
        }
    )*};
}
status!(c_int => |errno: c_int| -errno, isize => |errno| -(errno as isize), u64 => |_| 0);
status!(*const c_char => |_| c"".as_ptr());

/// Defines functions for C to call. Each body gives an [`Outcome`], and a panic becomes `-FI_EOTHER`.
///
/// A body may use its pointer arguments as the call's manual page describes them.
macro_rules! entry {
    ($($(#[$meta:meta])* $vis:vis fn $name:ident $(<const $flag:ident: $kind:ty>)?
        ($($arg:tt: $ty:ty),* $(,)?) -> $ret:ty $body:block)*) => {$(
        $(#[$meta])*
        $vis unsafe extern "C" fn $name $(<const $flag: $kind>)? ($($arg: $ty),*) -> $ret {
            #[allow(unused_unsafe)]
            // SAFETY: the caller keeps libfabric's contract for this call: each pointer is null or valid for
            // what the manual says, and each buffer stays so until its operation completes.
            let body = || -> $crate::errors::Outcome<$ret> { unsafe { $body } };
            $crate::abi::guarded(body)
        }
    )*};
}
pub(crate) use entry;

/// Fillers for the slots that are not offered, by their number of arguments. Few callers test for null.
macro_rules! lacking {
    ($($name:ident($($arg:ident)*))*) => {$(
        pub(crate) extern "C" fn $name<$($arg,)* R: Status>($(_: $arg),*) -> R {
            R::failure(UNSUPPORTED)
        }
    )*};
}
lacking! {
    no1(A) no3(A B C) no4(A B C D) no5(A B C D E) no6(A B C D E F)
}

/// The part of an object that C reads and writes. It starts with a [`fid`].
#[repr(transparent)]
pub(crate) struct Head<F>(UnsafeCell<F>);

// SAFETY: once C has the object, this side only reads its `fid`, whose pointers it never follows.
unsafe impl<F> Send for Head<F> {}
// SAFETY: as for `Send`.
unsafe impl<F> Sync for Head<F> {}

impl<F> Head<F> {
    pub(crate) fn new(head: F) -> Self {
        Self(UnsafeCell::new(head))
    }

    pub(crate) fn fid(&self) -> *mut fid {
        self.0.get().cast()
    }
}

/// A table as C wants it. Nobody writes one.
pub(crate) const fn table<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

/// Something that C holds by a pointer to its `fid`, which is one count of an `Arc`.
///
/// # Safety
///
/// The type is `repr(C)` and starts with a [`Head`] whose `fid` came from [`Object::fid`]. No other type has its class.
pub(crate) unsafe trait Object: Send + Sync + Sized + 'static {
    const CLASS: usize;

    /// The object is gone after this, whatever it returns.
    fn close(&self) -> Outcome {
        Ok(())
    }

    fn bind(&self, _other: Fid, _flags: u64) -> Outcome {
        Err(UNSUPPORTED)
    }

    /// # Safety
    ///
    /// `argument` is what `fi_control` takes with `command`.
    unsafe fn control(&self, _command: c_int, _argument: *mut c_void) -> Outcome {
        Err(UNSUPPORTED)
    }

    fn fid(context: *mut c_void) -> fid {
        let ops = const {
            &fi_ops {
                size: size_of::<fi_ops>(),
                close: Some(close::<Self>),
                bind: Some(bind::<Self>),
                control: Some(control::<Self>),
                ops_open: Some(no5),
                tostr: Some(no3),
                ops_set: Some(no5),
            }
        };
        fid { fclass: Self::CLASS, context, ops: table(ops) }
    }

    /// # Safety
    ///
    /// As [`Fid::new`].
    #[inline(always)]
    unsafe fn at<'a, F>(handle: *mut F) -> Outcome<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { Fid::new(handle) }.get().ok_or(INVALID)
    }

    /// As [`at`](Self::at), for one who keeps it. It cannot be closed meanwhile.
    ///
    /// # Safety
    ///
    /// As [`Fid::new`].
    unsafe fn share<F>(handle: *mut F) -> Outcome<Arc<Self>> {
        // SAFETY: the caller's promise.
        unsafe { Fid::new(handle) }.share().ok_or(INVALID)
    }

    /// Hands it to C.
    ///
    /// # Safety
    ///
    /// `out` is null or writable.
    unsafe fn give<F>(self, out: *mut *mut F) -> Outcome<c_int> {
        present(out)?;
        // SAFETY: the caller's promise.
        unsafe { out.write(Arc::into_raw(Arc::new(self)).cast_mut().cast()) };
        Ok(0)
    }
}

/// A handle from C, of a class that is not yet known.
#[derive(Clone, Copy)]
pub(crate) struct Fid<'a>(*mut fid, std::marker::PhantomData<&'a fid>);

impl<'a> Fid<'a> {
    /// # Safety
    ///
    /// `handle` is null, or an object of this provider that stays open for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn new<F>(handle: *mut F) -> Self {
        Self(handle.cast(), std::marker::PhantomData)
    }

    #[inline(always)]
    pub(crate) fn get<O: Object>(self) -> Option<&'a O> {
        // SAFETY: the object is open, and its class says which type it is.
        unsafe { (!self.0.is_null() && (*self.0).fclass == O::CLASS).then(|| &*self.0.cast::<O>()) }
    }

    pub(crate) fn share<O: Object>(self) -> Option<Arc<O>> {
        self.get::<O>()?;
        // SAFETY: the pointer came from `Arc::into_raw` in `give`, and C still holds that count.
        unsafe {
            Arc::increment_strong_count(self.0.cast::<O>());
            Some(Arc::from_raw(self.0.cast::<O>()))
        }
    }
}

/// Runs a call from C. A panic has been printed by the time that it is caught.
#[inline(always)]
pub(crate) fn guarded<R: Status>(body: impl FnOnce() -> Outcome<R>) -> R {
    let status = std::panic::AssertUnwindSafe(|| body().unwrap_or_else(R::failure));
    std::panic::catch_unwind(status).unwrap_or_else(|_| R::failure(Errno(FI_EOTHER)))
}

unsafe extern "C" fn close<O: Object>(handle: *mut fid) -> c_int {
    guarded(|| {
        // SAFETY: C closes only what is open.
        let object = unsafe { O::share(handle) }?;
        if Arc::strong_count(&object) > 2 {
            return Err(Errno(libc::EBUSY));
        }
        // SAFETY: this is C's own count, which it gives up.
        unsafe { Arc::decrement_strong_count(handle.cast::<O>()) };
        object.close().map(|()| 0)
    })
}

unsafe extern "C" fn bind<O: Object>(handle: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: C binds only open objects of one provider.
    guarded(|| unsafe { O::at(handle)?.bind(Fid::new(other), flags).map(|()| 0) })
}

unsafe extern "C" fn control<O: Object>(handle: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the object is open, and the argument is the command's.
    guarded(|| unsafe { O::at(handle)?.control(command, argument).map(|()| 0) })
}

/// Refuses null, where a reference would claim too much of what `ptr` points to.
#[inline(always)]
pub(crate) fn present<T>(ptr: *const T) -> Outcome {
    if ptr.is_null() { Err(INVALID) } else { Ok(()) }
}

/// Refuses what cannot be an array of `count` elements, and does not look at it.
#[inline(always)]
pub(crate) fn plausible<T>(ptr: *const T, count: usize) -> Outcome {
    if count > 0 && ptr.is_null() || count > isize::MAX as usize / size_of::<T>() {
        Err(INVALID)
    } else {
        Ok(())
    }
}

/// # Safety
///
/// `ptr` is null or valid for `'a`.
#[inline(always)]
pub(crate) unsafe fn given<'a, T>(ptr: *const T) -> Outcome<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { ptr.as_ref() }.ok_or(INVALID)
}

/// # Safety
///
/// `ptr` is null, or valid for `count` elements and for `'a`.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(ptr: *const T, count: usize) -> Outcome<&'a [T]> {
    plausible(ptr, count)?;
    // SAFETY: the caller's promise, and the pointer is not null.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(ptr, count) } })
}

/// # Safety
///
/// `ptr` is null or a C string.
pub(crate) unsafe fn text(ptr: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!ptr.is_null()).then(|| unsafe { CStr::from_ptr(ptr) }.to_string_lossy().into_owned())
}

/// # Safety
///
/// `out` is null or writable.
pub(crate) unsafe fn put<T>(out: *mut T, value: T) -> Outcome {
    // SAFETY: the caller's promise.
    (!out.is_null()).then(|| unsafe { out.write_unaligned(value) }).ok_or(INVALID)
}

/// Copies as much of `bytes` as fits the `*len` bytes at `out`, and sets `*len` to what all would take.
///
/// # Safety
///
/// `len` is null or writable, and `out` is null or writable for `*len` bytes.
pub(crate) unsafe fn put_bytes(bytes: &[u8], out: *mut c_void, len: *mut usize) -> Outcome {
    // SAFETY: the caller's promise.
    let room = std::mem::replace(unsafe { len.as_mut() }.ok_or(INVALID)?, bytes.len());
    if out.is_null() {
        return Err(Errno(FI_ETOOSMALL));
    }
    // SAFETY: no more than the room is written.
    unsafe { out.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), room.min(bytes.len())) };
    if room < bytes.len() { Err(Errno(FI_ETOOSMALL)) } else { Ok(()) }
}

/// Copies as much of `text` as fits, and always ends it.
///
/// # Safety
///
/// `out` is null or writable for `room` bytes.
pub(crate) unsafe fn put_text(text: &str, out: *mut c_char, room: usize) {
    if let Some(room) = room.checked_sub(1).filter(|_| !out.is_null()) {
        let len = room.min(text.len());
        // SAFETY: the text and its end fit the room.
        unsafe {
            out.copy_from_nonoverlapping(text.as_ptr().cast(), len);
            out.add(len).write(0);
        }
    }
}

/// A negative number of milliseconds means for ever.
pub(crate) fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A context travels through the library as a number.
#[inline(always)]
pub(crate) fn number(context: *mut c_void) -> u64 {
    context.expose_provenance() as u64
}

#[inline(always)]
pub(crate) fn pointer(context: u64) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(context as usize)
}
