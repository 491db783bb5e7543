//! Windows, and the target's side of RMA and atomics by frames.

use ferrofab_core::{
    Access, Atomic, AtomicOp, Capabilities, Completion, Contents, Datatype, ErrorKind, Fault, Memory,
    Operation, Refused, Registration, WindowConfig, WindowDescriptor,
};

use super::input::Target;
use super::output::{Stream, StreamSource};
use super::{Count, Link, State, atomic, violation};
use crate::Transport;
use crate::slab::{Id, Slab, Weak};
use crate::wire::{Head, Header, Kind, Verdict, flag};

pub(crate) struct Window {
    /// Declared before the memory, so that it is dropped first.
    registration: Registration,
    memory: Memory,
    descriptor: WindowDescriptor,
    counter: Option<Id<Count>>,
}

impl Window {
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the window owns the contents, and the domain's lock keeps out the library's writers. A device,
        // or the owner of raw memory, may still write. So the slice is only copied from, and nothing depends on its bytes.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr(), self.memory.len()) }
    }

    pub(crate) fn contents(&self) -> Contents<'_> {
        // SAFETY: the window owns its memory and lends no slice, and the domain's lock keeps other threads out. A
        // device is no thread, and whoever gives sim its devices vouches for those.
        unsafe { Contents::new(&self.memory) }
    }
}

/// A peer's write whose bytes are arriving.
pub(super) struct IncomingWrite {
    window: Result<Weak<Window>, Verdict>,
    offset: usize,
    left: usize,
    len: usize,
    token: u32,
    data: Option<u64>,
}

impl IncomingWrite {
    /// `None` if the write was refused, or its window has been closed since.
    pub(super) fn destination(&self, windows: &Slab<Window>) -> Option<(*mut u8, usize)> {
        let window = &windows[windows.upgrade(self.window.ok()?)?];
        Some((window.memory.as_ptr().wrapping_add(self.offset), self.left))
    }

    pub(super) fn advance(&mut self, len: usize) {
        self.offset = self.offset.wrapping_add(len);
        self.left -= len;
    }
}

const WINDOW_CLOSED: Fault = Fault::new(ErrorKind::WrongState, &"the window is closed");

impl State {
    pub(crate) fn open_window<T: Transport>(
        &mut self,
        transport: &mut T,
        memory: Memory,
        config: &WindowConfig,
        counter: Option<Id<Count>>,
    ) -> Result<(Weak<Window>, WindowDescriptor), Refused> {
        let (access, profile) = (config.access, &self.config.profile);
        let taken = config.key.is_some_and(|key| self.window_keys.contains_key(&key));
        let clash = taken.then_some(Fault::new(ErrorKind::InUse, &"another window has that key"));
        if let Some(fault) = config.check(&memory).err().or(clash) {
            return Err(Refused::new(fault, memory));
        }
        let one_sided = profile.capabilities.contains(Capabilities::ONE_SIDED)
            && !(config.engine_served || config.key.is_some() || counter.is_some() || memory.is_empty())
            && !access.contains(Access::ATOMIC)
            && (profile.device_atomics || !access.contains(Access::WORD_ATOMIC));
        let mut key = config.key;
        let key = loop {
            match key.filter(|key| !self.window_keys.contains_key(key)) {
                Some(key) => break key,
                None => key = Some(u64::from_le_bytes(self.draw_secret())),
            }
        };
        let mut descriptor = WindowDescriptor::new(key, memory.len() as u64, access);
        let mut registration = Registration::default();
        if one_sided {
            // SAFETY: the window releases the registration before it lets go of the memory.
            match unsafe { transport.register(memory.as_ptr(), memory.len(), memory.is_writable(), access) } {
                Ok(made) => registration = made,
                Err(error) => {
                    tracing::warn!(%error, "a window could not be registered");
                    let reason = &"the device could not register the window; raise `ulimit -l`, or make it engine-served";
                    return Err(Refused::new(Fault::new(error.kind(), reason), memory));
                }
            }
            descriptor.set_device_access(Some((
                memory.as_ptr().expose_provenance() as u64,
                registration.remote_key(),
            )));
        }
        let id = self.windows.insert(Window { registration, memory, descriptor, counter });
        self.window_keys.insert(key, id);
        Ok((self.windows.downgrade(id), descriptor))
    }

    pub(crate) fn window(&self, window: Weak<Window>) -> Result<&Window, Fault> {
        self.windows.upgrade(window).map(|id| &self.windows[id]).ok_or(WINDOW_CLOSED)
    }

    pub(crate) fn close_window(&mut self, window: Weak<Window>) -> Result<Memory, Fault> {
        let Window { registration, memory, descriptor, .. } =
            self.windows.remove(self.windows.upgrade(window).ok_or(WINDOW_CLOSED)?);
        self.window_keys.remove(&descriptor.key);
        if !registration.release() {
            std::mem::forget(memory);
            return Err(Fault::new(
                ErrorKind::Device,
                &"the device would not let go of the window, so its memory is leaked",
            ));
        }
        Ok(memory)
    }

    /// The window that a request names, if it allows the request.
    fn authorise(&self, header: &Header, right: Access, len: u64) -> Result<Id<Window>, Verdict> {
        let id = *self.window_keys.get(&header.a).ok_or(Verdict::BadKey)?;
        match self.windows[id].descriptor.permits(right, header.b, len) {
            Ok(()) => Ok(id),
            Err(fault) if fault.kind() == ErrorKind::OutOfRange => Err(Verdict::OutOfRange),
            Err(_) => Err(Verdict::AccessDenied),
        }
    }

    fn give_verdict(&mut self, id: Id<Link>, token: u32, verdict: Verdict) {
        self.answer(id, Header::verdict(token, verdict), Vec::new());
    }

    pub(super) fn begin_write(&mut self, id: Id<Link>, head: &Head) -> Result<Target, Fault> {
        let (header, [len, data, _]) = (&head.header, head.extension);
        let first = header.kind() == Some(Kind::Write);
        if first == self.links[id].input.write.is_some() {
            return Err(violation(&"the chunks of two writes are mixed"));
        }
        if first {
            self.spend(id, 0)?;
            self.links[id].input.write = Some(IncomingWrite {
                window: self
                    .authorise(header, Access::WRITE, len)
                    .map(|window| self.windows.downgrade(window)),
                offset: header.b as usize,
                left: len as usize,
                len: len as usize,
                token: header.token,
                data: header.has(flag::DATA).then_some(data),
            });
        }
        let fits = self.links[id].input.write.as_ref().is_some_and(|write| header.len as usize <= write.left);
        if fits { Ok(Target::Write) } else { Err(violation(&"a write with more bytes than it announced")) }
    }

    /// A chunk of the link's incoming write has ended.
    pub(super) fn continue_write(&mut self, id: Id<Link>) {
        let Some(write) = self.links[id].input.write.take_if(|write| write.left == 0) else { return };
        let window = write.window.and_then(|window| self.windows.upgrade(window).ok_or(Verdict::BadKey));
        self.give_verdict(id, write.token, window.err().unwrap_or(Verdict::Done));
        if let Ok(window) = window {
            self.count(self.windows[window].counter, true);
            self.count(self.links[id].bindings().remote_writes, true);
            if let Some(data) = write.data {
                self.report_write(id, write.len, data);
            }
        }
    }

    pub(super) fn on_written(&mut self, id: Id<Link>, header: &Header) -> Result<(), Fault> {
        self.spend(id, 0)?;
        self.report_write(id, header.a as usize, header.b);
        Ok(())
    }

    fn report_write(&mut self, id: Id<Link>, len: usize, data: u64) {
        let (bindings, origin) = (*self.links[id].bindings(), self.origin(id));
        let mut completion = Completion::new(Operation::RemoteWrite, 0, bindings.id, Memory::empty());
        (completion.len, completion.data, completion.peer) =
            (len, Some(data), self.remotes[origin.remote].peer);
        self.charge_next_entry(bindings.receive_queue, origin);
        self.queues[bindings.receive_queue].push(completion);
    }

    pub(super) fn on_read(&mut self, id: Id<Link>, head: &Head) -> Result<(), Fault> {
        let (header, len) = (&head.header, head.extension[0]);
        self.spend(id, 0)?;
        match self.authorise(header, Access::READ, len) {
            Ok(window) => {
                let from = StreamSource::Window(self.windows.downgrade(window));
                let (offset, end) = (header.b as usize, (header.b + len) as usize);
                self.links[id].output.streams.push_back(Stream { from, token: header.token, offset, end });
                self.mark_busy(id);
            }
            Err(verdict) => self.give_verdict(id, header.token, verdict),
        }
        Ok(())
    }

    /// A read has been sent in full, or as far as its window was open.
    pub(super) fn end_read(&mut self, id: Id<Link>, token: u32, window: Weak<Window>) {
        let open = self.windows.upgrade(window).is_some();
        self.give_verdict(id, token, if open { Verdict::Done } else { Verdict::BadKey });
        self.count(self.links[id].bindings().remote_reads.filter(|_| open), true);
    }

    pub(super) fn on_atomic(&mut self, id: Id<Link>, head: &Head, payload: &[u8]) -> Result<(), Fault> {
        let (header, [op, datatype, ..]) = (&head.header, head.extension[0].to_le_bytes());
        let malformed = violation(&"a malformed atomic operation");
        self.spend(id, 0)?;
        let op = *AtomicOp::ALL.get(usize::from(op)).ok_or(malformed)?;
        let datatype = *Datatype::ALL.get(usize::from(datatype)).ok_or(malformed)?;
        let (operands, compare) =
            payload.split_at(if op.compares() { payload.len() / 2 } else { payload.len() });
        let request = Atomic::from_bytes(op, datatype, operands, compare);
        request.check().map_err(|_| malformed)?;

        let by_engine = |window: &Id<Window>| self.windows[*window].descriptor.device_access().is_none();
        let given =
            self.window_keys.get(&header.a).map_or(Access::empty(), |id| self.windows[*id].descriptor.access);
        let window = self.authorise(header, request.right(given), operands.len() as u64);
        let window =
            match window.and_then(|window| Some(window).filter(by_engine).ok_or(Verdict::DeviceAtomics)) {
                Ok(window) => &self.windows[window],
                Err(verdict) => {
                    self.give_verdict(id, header.token, verdict);
                    return Ok(());
                }
            };
        let (fetch, counter) = (header.has(flag::FETCH), window.counter);
        let mut old = self.staging.take(if fetch { operands.len() } else { 0 });
        // SAFETY: the range is in a window that gives a right to change it, so its memory is writable, or else
        // the operation is a read, which writes nothing.
        unsafe {
            atomic::apply(&request, window.memory.as_ptr().add(header.b as usize), fetch.then_some(&mut old))
        };
        self.answer(id, Header::verdict(header.token, Verdict::Done), old);
        let bindings = self.links[id].bindings();
        self.count(if fetch { bindings.remote_reads } else { bindings.remote_writes }, true);
        self.count(counter.filter(|_| op != AtomicOp::Read), true);
        Ok(())
    }
}
