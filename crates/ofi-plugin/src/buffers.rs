//! The caller's buffers as the library's raw memory.

use ferrofab::Memory;
use ferrofab_ofi_sys::iovec;

use crate::abi::{Bytes, Desc, array};
use crate::domain::Domain;
use crate::errors::{INVALID, Outcome};
use crate::registrations::has_descriptors;

/// Buffers that an operation may use until it completes.
#[derive(Clone, Copy)]
pub(crate) struct Buffers(Form);

#[derive(Clone, Copy)]
enum Form {
    One(Bytes, usize, Desc),
    Many(*const iovec, *mut Desc, usize),
}

/// # Safety
///
/// As [`Memory::raw`] for the range, unless it is null. The region of `desc` stays open meanwhile.
#[inline(always)]
pub(crate) unsafe fn one(start: Bytes, len: usize, desc: Desc) -> Buffers {
    Buffers(Form::One(start, len, desc))
}

/// # Safety
///
/// As [`one`] for each of the `count` parts. If the program [has descriptors](has_descriptors), `descs` is null
/// or has one for each. Both lists outlive the result.
#[inline(always)]
pub(crate) unsafe fn many(parts: *const iovec, descs: *mut Desc, count: usize) -> Buffers {
    // Before 1.22, libfabric ignores descriptors without `FI_MR_LOCAL`, so a program may leave the list unset.
    let descs = if has_descriptors() { descs } else { std::ptr::null_mut() };
    if count != 1 || parts.is_null() {
        return Buffers(Form::Many(parts, descs, count));
    }
    // SAFETY: the caller's promise.
    unsafe {
        one((*parts).iov_base, (*parts).iov_len, descs.as_ref().copied().unwrap_or(std::ptr::null_mut()))
    }
}

impl Buffers {
    /// The memory, if it is one range with no descriptor, as nearly all is.
    ///
    /// The hot calls build it with this right where they pass it on. Moving it out of an `Outcome` reloads
    /// narrow stores with wide loads, which costs as much as the whole post.
    #[inline(always)]
    pub(crate) fn plain(self) -> Option<impl FnOnce() -> Memory> {
        let Form::One(start, len, desc) = self.0 else { return None };
        // SAFETY: the promise of whoever made this.
        (desc.is_null() && !start.is_null())
            .then_some(move || unsafe { Memory::raw(start.cast_mut().cast(), len, None) })
    }

    #[inline(never)]
    pub(crate) fn memory(self, domain: &Domain) -> Outcome<Memory> {
        match self.0 {
            Form::One(start, 1.., _) if start.is_null() => Err(INVALID),
            Form::One(start, len, desc) => {
                let registration =
                    domain.registrations.covering(desc, start.addr()..start.addr().saturating_add(len));
                // SAFETY: the promise of whoever made this, which keeps the registration's region open too.
                Ok(unsafe { Memory::raw(start.cast_mut().cast(), len, registration.map(|each| &*each)) })
            }
            Form::Many(_, _, 0) => Ok(Memory::empty()),
            // SAFETY: the promise of whoever made this.
            Form::Many(parts, descs, count) => unsafe {
                let desc = |index| if descs.is_null() { descs } else { descs.add(index) };
                let each = array(parts, count)?.iter().enumerate();
                each.map(|(index, part)| many(part, desc(index), 1).memory(domain)).collect()
            },
        }
    }
}
