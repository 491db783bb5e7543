//! Any transport behind one type, so that a bond can mix them, and the engine above bonds is compiled once.

use std::any::Any;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use ferrofab_core::{Access, Address, Fault, Registration, Result, Statistics};

use crate::{DatagramSocket, LinkId, ListenerId, Local, OneSided, Path, Posted, Sink, Transport};

pub(super) type Pending = Box<dyn Any + Send>;

/// Declares the methods of `Way` that are those of `Transport`.
macro_rules! way {
    (
        $(fn $shared:ident(&self $(, $a:ident: $at:ty)*) $(-> $ar:ty)?;)* mutable:
        $(fn $unique:ident(&mut self $(, $b:ident: $bt:ty)*) $(-> $br:ty)?;)* unchecked:
        $(fn $unsafe:ident(&mut self $(, $c:ident: $ct:ty)*) -> $cr:ty;)*
    ) => {
        /// [`Transport`], as a trait object. Each method has the contract that it has there.
        pub(super) trait Way: Send {
            $(fn $shared(&self $(, $a: $at)*) $(-> $ar)?;)*
            $(fn $unique(&mut self $(, $b: $bt)*) $(-> $br)?;)*
            $(unsafe fn $unsafe(&mut self $(, $c: $ct)*) -> $cr;)*
            fn detach(&mut self, link: LinkId) -> Option<Pending>;
            fn accept(&mut self, link: LinkId, pending: Pending) -> Result<(), Fault>;
            fn poll(&mut self, sink: &mut dyn Sink);
        }

        impl<T: Transport> Way for Erased<T> {
            $(fn $shared(&self $(, $a: $at)*) $(-> $ar)? { self.0.$shared($($a),*) })*
            $(fn $unique(&mut self $(, $b: $bt)*) $(-> $br)? { self.0.$unique($($b),*) })*
            $(unsafe fn $unsafe(&mut self $(, $c: $ct)*) -> $cr {
                // SAFETY: the caller's promise is the same.
                unsafe { self.0.$unsafe($($c),*) }
            })*

            fn detach(&mut self, link: LinkId) -> Option<Pending> {
                Some(Box::new(self.0.detach(link)?))
            }

            fn accept(&mut self, link: LinkId, pending: Pending) -> Result<(), Fault> {
                self.0.accept(link, *pending.downcast().expect("a connection of the same provider"))
            }

            fn poll(&mut self, sink: &mut dyn Sink) {
                self.0.poll(&mut Erased(sink));
            }
        }
    };
}

pub(super) struct Erased<T>(pub(super) T);

way! {
    fn is_rejecting(&self, link: LinkId) -> bool;
    fn path(&self, link: LinkId) -> Path;
    fn held(&self, link: LinkId) -> usize;
    fn descriptor(&self) -> BorrowedFd<'_>;
    fn issuer(&self) -> u64;
    fn statistics(&self, statistics: &mut Statistics);
    fn now(&self) -> Duration;
    fn is_short_of_descriptors(&self) -> bool;
mutable:
    fn listen(&mut self, listener: ListenerId, address: &Address) -> Result<Address>;
    fn unlisten(&mut self, listener: ListenerId);
    fn connect(&mut self, link: LinkId, from: Option<&Address>, to: &Address, greeting: &[u8]) -> Result<(), Fault>;
    fn reject(&mut self, link: LinkId, parting: &[u8]);
    fn close(&mut self, link: LinkId) -> bool;
    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<usize>;
    fn flush(&mut self, link: LinkId);
    fn in_transit(&mut self, link: LinkId) -> usize;
    fn arm(&mut self) -> bool;
    fn admit(&mut self, link: LinkId) -> Result<(), Fault>;
    fn local(&mut self) -> Option<&mut dyn Local>;
    fn bind_datagrams(&mut self, address: &Address) -> Result<Box<dyn DatagramSocket>>;
    fn skip(&mut self, most: Option<Duration>) -> Option<Duration>;
    fn entropy(&mut self) -> io::Result<[u8; 32]>;
unchecked:
    fn send_shared(&mut self, link: LinkId, head: &[u8], body: *const [u8]) -> Option<usize>;
    fn register(&mut self, ptr: *mut u8, len: usize, writable: bool, remote: Access) -> Result<Registration>;
    fn expose(&mut self, ptr: *mut u8, len: usize) -> Option<Registration>;
    fn post(&mut self, link: LinkId, operation: &OneSided<'_>) -> Posted;
}

// SAFETY: each call is the same call on the sink within.
unsafe impl Sink for Erased<&mut dyn Sink> {
    fn incoming(&mut self, listener: ListenerId, from: Address) -> LinkId {
        self.0.incoming(listener, from)
    }

    fn crowded(&mut self) {
        self.0.crowded();
    }

    unsafe fn received_shared(&mut self, link: LinkId, ptr: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.0.received_shared(link, ptr, len) }
    }

    fn destination(&mut self, link: LinkId) -> Option<(*mut u8, usize)> {
        self.0.destination(link)
    }

    unsafe fn placed(&mut self, link: LinkId, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.0.placed(link, len) }
    }

    unsafe fn finished(&mut self, link: LinkId, token: u32, status: Result<(), Fault>) {
        // SAFETY: the caller's promise.
        unsafe { self.0.finished(link, token, status) }
    }

    fn closed(&mut self, link: LinkId, fault: Fault) {
        self.0.closed(link, fault);
    }
}
