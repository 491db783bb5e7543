//! `fid_av`. An `fi_addr_t` is the index of a [`Peer`], for both kinds of address vector.

use std::ffi::{c_char, c_int, c_void};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use ferrofab::settings::Value;
use ferrofab::{AddressVector, Endpoint, Peer};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::domain::Domain;
use crate::errors::{BAD_FLAGS, INVALID, Outcome, UNSUPPORTED};
use crate::getinfo::resolve;

#[repr(C)]
pub(crate) struct Vector {
    head: Head<fid_av>,
    pub(crate) inner: Arc<dyn AddressVector>,
    domain: Arc<Domain>,
    /// By index, the entry and how many insertions have not been removed.
    entries: Mutex<Vec<(Peer, usize)>>,
    /// Until an index is used again, it says all that there is to know of its peer.
    reused: AtomicBool,
    /// With `FI_AV_REMOVE_CLEANUP`, the endpoints that abort a peer when it is removed.
    aborting: Option<Mutex<Vec<Weak<dyn Endpoint>>>>,
}

// SAFETY: it starts with its head.
unsafe impl Object for Vector {
    const CLASS: usize = FI_CLASS_AV;
}

impl Vector {
    /// An address that was never inserted gives a peer that the library refuses.
    #[inline(always)]
    pub(crate) fn peer(&self, address: fi_addr_t) -> Peer {
        let first = Peer::from_index(address.try_into().unwrap_or(u32::MAX));
        if self.reused.load(Ordering::Acquire) { self.current(first) } else { first }
    }

    #[cold]
    fn current(&self, first: Peer) -> Peer {
        locked(&self.entries).get(first.index() as usize).map_or(first, |entry| entry.0)
    }

    pub(crate) fn serve(&self, endpoint: &Arc<dyn Endpoint>) {
        if let Some(mut endpoints) = self.aborting.as_ref().map(locked) {
            endpoints.retain(|other| other.strong_count() > 0);
            endpoints.push(Arc::downgrade(endpoint));
        }
    }

    fn insert(&self, address: SocketAddr) -> Outcome<fi_addr_t> {
        let mut entries = locked(&self.entries);
        let peer = self.inner.insert(&address.into())?;
        match entries.get_mut(peer.index() as usize) {
            Some(entry) => *entry = (peer, entry.1 + 1),
            None => entries.push((peer, 1)),
        }
        self.reused.fetch_or(peer.generation() > 0, Ordering::Release);
        Ok(peer.index().into())
    }

    fn remove(&self, address: fi_addr_t) -> Outcome {
        let mut entries = locked(&self.entries);
        let (peer, uses) = entries.get_mut(address as usize).filter(|entry| entry.1 > 0).ok_or(INVALID)?;
        *uses -= 1;
        if *uses > 0 {
            return Ok(());
        }
        if let Some(endpoints) = self.aborting.as_ref().map(locked) {
            // One that is closing refuses, and has nothing left to abort.
            endpoints.iter().filter_map(Weak::upgrade).for_each(|endpoint| _ = endpoint.abort(Some(*peer)));
        }
        Ok(self.inner.remove(*peer)?)
    }

    /// Inserts each, reports on it, and returns how many went in.
    ///
    /// # Safety
    ///
    /// `out`, and with `FI_SYNC_ERR` also `errors`, is null or has a place for each.
    unsafe fn insert_all(
        &self,
        addresses: impl Iterator<Item = Outcome<SocketAddr>>,
        out: *mut fi_addr_t,
        (flags, errors): (u64, *mut c_void),
    ) -> Outcome<c_int> {
        if flags & !(FI_MORE | FI_SYNC_ERR) != 0 {
            return Err(BAD_FLAGS);
        }
        let mut count = 0;
        for (index, address) in addresses.enumerate() {
            let inserted = address.and_then(|address| self.insert(address));
            count += c_int::from(inserted.is_ok());
            if !out.is_null() {
                // SAFETY: the caller's promise.
                unsafe { out.add(index).write(inserted.unwrap_or(FI_ADDR_NOTAVAIL)) };
            }
            if flags & FI_SYNC_ERR != 0 && !errors.is_null() {
                // SAFETY: the caller's promise.
                unsafe { errors.cast::<c_int>().add(index).write(inserted.err().map_or(0, |errno| errno.0)) };
            }
        }
        Ok(count)
    }

    fn is_ipv6(&self) -> bool {
        self.domain.description.format == FI_SOCKADDR_IN6
    }
}

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insertsvc),
    insertsym: Some(no8),
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(straddr),
    av_set: Some(no4),
    insert_auth_key: Some(no5),
    lookup_auth_key: Some(no4),
    set_user_id: Some(no4),
};

entry! {
    pub(crate) fn open(
        domain: *mut fid_domain, attr: *mut fi_av_attr, out: *mut *mut fid_av, context: *mut c_void,
    ) -> c_int {
        let (domain, attr) = (Domain::share(domain)?, attr.as_mut().ok_or(INVALID)?);
        if !attr.name.is_null() || attr.rx_ctx_bits != 0 || attr.flags & !FI_SYMMETRIC != 0 {
            return Err(UNSUPPORTED);
        }
        if attr.type_ == FI_AV_UNSPEC {
            attr.type_ = FI_AV_TABLE;
        }
        let head = Head::new(fid_av { fid: Vector::fid(context), ops: table(&OPS) });
        let (entries, reused) = Default::default();
        let cleanup = std::env::var("FI_AV_REMOVE_CLEANUP").is_ok_and(|text| bool::parse(&text) == Ok(true));
        let aborting = cleanup.then(Mutex::default);
        Vector { head, inner: domain.inner.address_vector()?, domain, entries, reused, aborting }.give(out)
    }

    fn insert(
        av: *mut fid_av, addresses: *const c_void, count: usize, out: *mut fi_addr_t, flags: u64, context: *mut c_void,
    ) -> c_int {
        let (vector, mut next) = (Vector::at(av)?, addresses);
        plausible(addresses.cast::<u8>(), count)?;
        let usual = if vector.is_ipv6() { sockaddr::V6_LEN } else { sockaddr::V4_LEN };
        let each = |_| {
            let found = sockaddr::read(next);
            next = next.byte_add(found.map_or(usual, |(_, len)| len));
            Ok(found.ok_or(INVALID)?.0)
        };
        vector.insert_all((0..count).map(each), out, (flags, context))
    }

    fn insertsvc(
        av: *mut fid_av, node: *const c_char, service: *const c_char, out: *mut fi_addr_t, flags: u64, context: *mut c_void,
    ) -> c_int {
        let vector = Vector::at(av)?;
        let best = resolve(text(node).as_deref(), text(service).as_deref(), &[]).and_then(|found| {
            found.into_iter().min_by_key(|address| address.is_ipv6() != vector.is_ipv6()).ok_or(INVALID)
        });
        vector.insert_all([best].into_iter(), out, (flags, context))
    }

    fn remove(av: *mut fid_av, addresses: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
        let vector = Vector::at(av)?;
        (flags == 0).then_some(()).ok_or(BAD_FLAGS)?;
        array(addresses, count)?.iter().map(|each| vector.remove(*each)).fold(Ok(()), Outcome::and)?;
        Ok(0)
    }

    fn lookup(av: *mut fid_av, address: fi_addr_t, out: *mut c_void, len: *mut usize) -> c_int {
        let vector = Vector::at(av)?;
        let found = vector.inner.lookup(vector.peer(address))?.socket().ok_or(INVALID)?;
        // A short buffer is no error here: the length says so.
        present(len)?;
        let _ = put_bytes(&sockaddr::encode(found), out, len);
        Ok(0)
    }

    fn straddr(_: *mut fid_av, address: *const c_void, out: *mut c_char, len: *mut usize) -> *const c_char {
        let (address, _) = sockaddr::read(address).ok_or(INVALID)?;
        let text = format!("fi_sockaddr_in{}://{address}", if address.is_ipv6() { "6" } else { "" });
        put_text(&text, out, *given(len)?);
        put(len, text.len() + 1)?;
        Ok(out.cast_const())
    }
}
