//! `fid_eq`: connection events, the ends of joins, and the program's own.

use std::collections::{HashMap, VecDeque};
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ferrofab::{EndpointId, ErrorKind, Event, EventQueue, Fault, interruptible};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::errors::{self, AGAIN, Errno, ErrorData, Outcome};
use crate::fabric::Fabric;
use crate::info::Description;
use crate::request::Request;
use crate::wait::{check_wait_object, control_wait};

/// What an entry is about: a `fid` and its context, as numbers.
#[derive(Clone, Copy)]
struct Subject {
    handle: u64,
    context: u64,
}

/// An endpoint whose events come here.
pub(crate) struct Member {
    subject: Subject,
    /// A passive endpoint's description, on which those of its requests are modelled.
    model: Option<Description>,
}

enum Entry {
    /// The bytes are a structure of `head` bytes, and then private data, which may be cut.
    Event {
        event: u32,
        about: Option<Subject>,
        head: usize,
        bytes: Vec<u8>,
    },
    Failure {
        about: Subject,
        fault: Fault,
        data: Vec<u8>,
    },
}

#[derive(Default)]
struct Held {
    members: HashMap<EndpointId, Member>,
    ready: VecDeque<Entry>,
    error_data: ErrorData,
}

#[repr(C)]
pub(crate) struct Events {
    head: Head<fid_eq>,
    pub(crate) inner: Arc<dyn EventQueue>,
    held: Mutex<Held>,
    fabric: Arc<Fabric>,
}

// SAFETY: it starts with its head.
unsafe impl Object for Events {
    const CLASS: usize = FI_CLASS_EQ;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { control_wait(|| self.inner.descriptor(), command, argument) }
    }
}

impl Events {
    /// Opens something whose events come here. No reader sees one before it is a member.
    pub(crate) fn admit<T, F>(
        &self,
        (head, model): (&Head<F>, Option<Description>),
        open: impl FnOnce() -> Outcome<(EndpointId, T)>,
    ) -> Outcome<T> {
        let mut held = locked(&self.held);
        let (id, opened) = open()?;
        // SAFETY: the head starts with a `fid`.
        let context = number(unsafe { (*head.fid()).context });
        held.members
            .insert(id, Member { subject: Subject { handle: number(head.fid().cast()), context }, model });
        Ok(opened)
    }

    /// Forgets a member, and its events that have not been read.
    pub(crate) fn dismiss(&self, id: EndpointId) {
        let member = locked(&self.held).members.remove(&id);
        member.into_iter().for_each(|member| self.dismiss_handle(member.subject.handle));
    }

    /// Forgets the unread events about a `fid`.
    pub(crate) fn dismiss_handle(&self, handle: u64) {
        locked(&self.held).ready.retain(|entry| match entry {
            Entry::Event { about: Some(about), .. } | Entry::Failure { about, .. } => about.handle != handle,
            Entry::Event { about: None, .. } => true,
        });
    }

    /// Tells how the join of the `fid_mc` at `handle` has ended.
    pub(crate) fn report_join(&self, handle: u64, context: u64, status: Result<(), Fault>) {
        let about = Subject { handle, context };
        locked(&self.held).ready.push_back(match status {
            Ok(()) => {
                let bytes = [handle, context, 0].map(u64::to_ne_bytes).concat();
                Entry::Event {
                    event: FI_JOIN_COMPLETE,
                    about: Some(about),
                    head: size_of::<fi_eq_entry>(),
                    bytes,
                }
            }
            Err(fault) => Entry::Failure { about, fault, data: Vec::new() },
        });
        self.inner.signal();
    }

    pub(crate) fn arm(&self) -> Outcome<bool> {
        Ok(self.inner.arm()? && locked(&self.held).ready.is_empty())
    }

    fn keep(&self, held: &mut Held, event: Event) -> Option<()> {
        let connection = |event, about, info: u64, data: &[u8]| {
            let about = held.members.get(&about)?.subject;
            let bytes = [&about.handle.to_ne_bytes(), &info.to_ne_bytes(), data].concat();
            Some(Entry::Event { event, about: Some(about), head: size_of::<fi_eq_cm_entry>(), bytes })
        };
        let entry = match event {
            Event::ConnectionRequest(mut request) => {
                let (listener, data) = (request.listener, std::mem::take(&mut request.data));
                let member = held.members.get(&listener)?;
                let mut info =
                    Description { destination: request.peer_address.socket(), ..member.model.clone()? };
                info.handle = Request::keep(member.subject.handle, request);
                let info = info.to_c(std::ptr::null_mut(), Some(self.fabric.api_version)).ok()?;
                connection(FI_CONNREQ, listener, number(info.cast()), &data)?
            }
            Event::Connected { endpoint, data, .. } => connection(FI_CONNECTED, endpoint, 0, &data)?,
            Event::Shutdown { endpoint, fault, .. } => {
                fault.inspect(|fault| errors::log(fault));
                connection(FI_SHUTDOWN, endpoint, 0, &[])?
            }
            Event::Failed { endpoint, fault, data, .. } => {
                Entry::Failure { about: held.members.get(&endpoint)?.subject, fault, data }
            }
            Event::PeerGone { endpoint, address, fault, .. } => {
                let data = sockaddr::encode(address.socket()?).to_vec();
                match fault.kind() {
                    ErrorKind::PeerClosed => connection(FI_SHUTDOWN, endpoint, 0, &data)?,
                    _ => Entry::Failure { about: held.members.get(&endpoint)?.subject, fault, data },
                }
            }
            Event::User { context, data, .. } => {
                Entry::Event { event: context as u32, about: None, head: data.len(), bytes: data }
            }
            _ => return None,
        };
        held.ready.push_back(entry);
        Some(())
    }

    /// Progresses, and has the next entry ready if there is one.
    fn refilled(&self) -> std::sync::MutexGuard<'_, Held> {
        let mut held = locked(&self.held);
        while held.ready.is_empty()
            && let Some(event) = self.inner.read()
        {
            self.keep(&mut held, event);
        }
        held
    }
}

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(readerr),
    write: Some(write),
    sread: Some(sread),
    strerror: Some(strerror),
};

entry! {
    pub(crate) fn open(
        fabric: *mut fid_fabric, attr: *mut fi_eq_attr, out: *mut *mut fid_eq, context: *mut c_void,
    ) -> c_int {
        let fabric = Fabric::share(fabric)?;
        check_wait_object(given(attr)?.wait_obj)?;
        let head = Head::new(fid_eq { fid: Events::fid(context), ops: table(&OPS) });
        Events { head, inner: fabric.inner.event_queue()?, held: Mutex::default(), fabric }.give(out)
    }

    fn read(eq: *mut fid_eq, kind: *mut u32, out: *mut c_void, room: usize, flags: u64) -> isize {
        let mut held = Events::at(eq)?.refilled();
        let Entry::Event { event, head, bytes, .. } = held.ready.front().ok_or(AGAIN)? else {
            return Err(Errno(FI_EAVAIL));
        };
        let mut len = room.min(bytes.len());
        if len < *head {
            return Err(Errno(FI_ETOOSMALL));
        }
        put(kind, *event)?;
        put_bytes(&bytes[..len], out, &raw mut len)?;
        if flags & FI_PEEK == 0 {
            held.ready.pop_front();
        }
        Ok(len as isize)
    }

    fn sread(eq: *mut fid_eq, kind: *mut u32, out: *mut c_void, room: usize, milliseconds: c_int, flags: u64) -> isize {
        let (events, start) = (Events::at(eq)?, Instant::now());
        loop {
            let status = read(eq, kind, out, room, flags);
            let left = timeout(milliseconds).map(|all| all.saturating_sub(start.elapsed()));
            if status != isize::failure(AGAIN) || left.is_some_and(|left| left.is_zero()) {
                return Ok(status);
            }
            let (event, interrupted) = interruptible(|| events.inner.wait(left));
            if let Some(event) = event? {
                events.keep(&mut locked(&events.held), event);
            } else if interrupted {
                return Err(AGAIN);
            }
        }
    }

    fn readerr(eq: *mut fid_eq, out: *mut fi_eq_err_entry, _: u64) -> isize {
        let (mut guard, out) = (Events::at(eq)?.refilled(), out.as_mut().ok_or(errors::INVALID)?);
        let Held { ready, error_data, .. } = &mut *guard;
        let Some(Entry::Failure { about, fault, data }) = ready.front_mut() else { return Err(AGAIN) };
        out.fid = pointer(about.handle).cast();
        out.context = pointer(about.context);
        out.data = 0;
        out.err = Errno::from(fault.kind()).0;
        out.prov_errno = errors::record(*fault);
        error_data.hand_over(std::mem::take(data), &mut out.err_data, &mut out.err_data_size);
        ready.pop_front();
        Ok(size_of::<fi_eq_err_entry>() as isize)
    }

    fn write(eq: *mut fid_eq, event: u32, bytes: *const c_void, len: usize, _: u64) -> isize {
        Events::at(eq)?.inner.write(event.into(), array(bytes.cast(), len)?);
        Ok(len as isize)
    }

    fn strerror(_: *mut fid_eq, number: c_int, _: *const c_void, out: *mut c_char, len: usize) -> *const c_char {
        Ok(errors::explain(number, out, len))
    }
}
