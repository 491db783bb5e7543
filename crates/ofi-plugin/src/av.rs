//! `fid_av`. An `fi_addr_t` is the index of a [`Peer`], for both kinds of address vector.

use std::collections::hash_map::{Entry, HashMap};
use std::ffi::{c_char, c_int, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use ferrofab::settings::Value;
use ferrofab::{Address, AddressVector, Endpoint, Peer, Sharing};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::domain::Domain;
use crate::errors::{BAD_FLAGS, Errno, INVALID, Outcome, UNSUPPORTED};
use crate::resolve::resolve;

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
    /// How many of an address's top bits name a receive context.
    context_bits: u32,
    /// For an endpoint that names contexts: the program's vector, and the peer of each context that has been named.
    contexts: Option<(Arc<Vector>, Mutex<Contexts>)>,
    /// What `fi_av_attr::map_addr` shows of a shared vector.
    map: Box<[fi_addr_t]>,
    read_only: bool,
}

type Contexts = HashMap<(Peer, u64), Peer>;

// SAFETY: it starts with its head.
unsafe impl Object for Vector {
    const CLASS: usize = FI_CLASS_AV;
}

#[inline(always)]
fn first_at(address: fi_addr_t) -> Peer {
    Peer::from_index(address.try_into().unwrap_or(u32::MAX))
}

/// `node` and those that follow it: by address, or by the number that a name ends with.
fn nth_node(node: &str, step: usize) -> Option<String> {
    let digits = node.len() - node.trim_end_matches(|each: char| each.is_ascii_digit()).len();
    let (stem, number) = node.split_at(node.len() - digits);
    Some(match node.parse() {
        _ if step == 0 => node.into(),
        Ok(IpAddr::V4(v4)) => {
            Ipv4Addr::from_bits(v4.to_bits().checked_add(step.try_into().ok()?)?).to_string()
        }
        Ok(IpAddr::V6(v6)) => Ipv6Addr::from_bits(v6.to_bits().checked_add(step as u128)?).to_string(),
        Err(_) => format!("{stem}{:0digits$}", number.parse::<usize>().ok()?.checked_add(step)?),
    })
}

impl Vector {
    /// An address that was never inserted gives a peer that the library refuses.
    #[inline(always)]
    pub(crate) fn peer(&self, address: fi_addr_t) -> Peer {
        if self.reused.load(Ordering::Acquire) { self.current(address) } else { first_at(address) }
    }

    #[cold]
    fn current(&self, address: fi_addr_t) -> Peer {
        let Some((base, known)) = &self.contexts else {
            return locked(&self.entries).get(address as usize).map_or(first_at(address), |entry| entry.0);
        };
        let index = address.checked_shr(64 - base.context_bits).unwrap_or(0);
        let peer = base.peer(address << base.context_bits >> base.context_bits);
        let insert = || self.inner.insert(&base.inner.lookup(peer)?.of_context(index as usize)?);
        match locked(known).entry((peer, index)) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => insert().map_or(first_at(FI_ADDR_NOTAVAIL), |peer| *entry.insert(peer)),
        }
    }

    fn new(domain: Arc<Domain>, inner: Arc<dyn AddressVector>, context: *mut c_void) -> Self {
        let head = Head::new(fid_av { fid: Self::fid(context), ops: table(&OPS) });
        let (entries, reused, aborting, context_bits, contexts, map, read_only) = Default::default();
        Self { head, inner, domain, entries, reused, aborting, context_bits, contexts, map, read_only }
    }

    /// A vector for one endpoint, in which each context of this one's addresses is a peer.
    pub(crate) fn of_contexts(self: &Arc<Self>) -> Outcome<Arc<Self>> {
        let plain =
            Self::new(Arc::clone(&self.domain), self.domain.inner.address_vector()?, std::ptr::null_mut());
        Ok(Arc::new(Self {
            reused: true.into(),
            contexts: Some((Arc::clone(self), Mutex::default())),
            ..plain
        }))
    }

    pub(crate) fn lookup(&self, address: fi_addr_t) -> Outcome<Address> {
        Ok(self.inner.lookup(self.peer(address))?)
    }

    /// Those that are in use. In a shared vector, other processes may have added some.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = fi_addr_t> {
        let known = locked(&self.entries).len() as fi_addr_t;
        let is_used = |address: &fi_addr_t| self.inner.lookup(self.peer(*address)).is_ok();
        (0..known).filter(is_used).chain((known..).take_while(is_used))
    }

    pub(crate) fn serve(&self, endpoint: &Arc<dyn Endpoint>) {
        if let Some(mut endpoints) = self.aborting.as_ref().map(locked) {
            endpoints.retain(|other| other.strong_count() > 0);
            endpoints.push(Arc::downgrade(endpoint));
        }
    }

    fn insert(&self, address: SocketAddr) -> Outcome<fi_addr_t> {
        (!self.read_only).then_some(()).ok_or(Errno(libc::EACCES))?;
        let mut entries = locked(&self.entries);
        let peer = self.inner.insert(&address.into())?;
        // Other processes may have inserted those in between.
        let known = entries.len() as u32;
        entries.extend((known..=peer.index()).map(|index| (Peer::from_index(index), 0)));
        let entry = &mut entries[peer.index() as usize];
        *entry = (peer, entry.1 + 1);
        self.reused.fetch_or(peer.generation() > 0, Ordering::Release);
        Ok(peer.index().into())
    }

    fn remove(&self, address: fi_addr_t) -> Outcome {
        self.map.is_empty().then_some(()).ok_or(UNSUPPORTED)?;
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

    /// The address of a node and a service that is most like the domain's.
    fn resolve(&self, node: Option<&str>, service: Option<&str>) -> Outcome<SocketAddr> {
        resolve(node, service, &[])?
            .into_iter()
            .min_by_key(|address| address.is_ipv6() != self.is_ipv6())
            .ok_or(INVALID)
    }

    fn is_ipv6(&self) -> bool {
        self.domain.description.format == FI_SOCKADDR_IN6
    }
}

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insertsvc),
    insertsym: Some(insertsym),
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(straddr),
    av_set: Some(crate::collective::open_set),
    insert_auth_key: Some(no5),
    lookup_auth_key: Some(no4),
    set_user_id: Some(no4),
};

entry! {
    pub(crate) fn open(
        domain: *mut fid_domain, attr: *mut fi_av_attr, out: *mut *mut fid_av, context: *mut c_void,
    ) -> c_int {
        let (domain, attr) = (Domain::share(domain)?, attr.as_mut().ok_or(INVALID)?);
        let (name, read_only) = (text(attr.name), attr.flags & FI_READ != 0);
        if attr.flags & !(FI_SYMMETRIC | FI_READ) != 0 {
            return Err(UNSUPPORTED);
        }
        if !(0..=32).contains(&attr.rx_ctx_bits) || (read_only && name.is_none()) {
            return Err(INVALID);
        }
        if attr.type_ == FI_AV_UNSPEC {
            attr.type_ = FI_AV_TABLE;
        }
        let (inner, mut map) = match &name {
            Some(name) => {
                let places = attr.count.clamp(1 << 10, 1 << 24) as fi_addr_t;
let sharing = if read_only { Sharing::Open } else { Sharing::OpenOrCreate };
(domain.inner.shared_address_vector(name, sharing)?, (0..places).collect())
            }
            None => (domain.inner.address_vector()?, Box::<[fi_addr_t]>::default()),
        };
        if name.is_some() {
            attr.map_addr = map.as_mut_ptr().cast();
        }
        let cleanup = std::env::var("FI_AV_REMOVE_CLEANUP").is_ok_and(|text| bool::parse(&text) == Ok(true));
        let aborting = cleanup.then(Mutex::default);
        let context_bits = attr.rx_ctx_bits as u32;
        Vector { aborting, context_bits, map, read_only, ..Vector::new(domain, inner, context) }.give(out)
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
        let best = vector.resolve(text(node).as_deref(), text(service).as_deref());
        vector.insert_all([best].into_iter(), out, (flags, context))
    }

    fn insertsym(
        av: *mut fid_av, node: *const c_char, nodes: usize, service: *const c_char, services: usize, out: *mut fi_addr_t,
        flags: u64, context: *mut c_void,
    ) -> c_int {
        let (vector, node, service) = (Vector::at(av)?, text(node).ok_or(INVALID)?, text(service));
        nth_node(&node, nodes.saturating_sub(1)).ok_or(INVALID)?;
        let of_node = |step| {
            let first = nth_node(&node, step).ok_or(INVALID).and_then(|node| vector.resolve(Some(&node), service.as_deref()));
            (0..services).map(move |index| Address::from(first?).of_context(index)?.socket().ok_or(INVALID))
        };
        vector.insert_all((0..nodes).flat_map(of_node), out, (flags, context))
    }

    fn remove(av: *mut fid_av, addresses: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
        let vector = Vector::at(av)?;
        (flags == 0).then_some(()).ok_or(BAD_FLAGS)?;
        array(addresses, count)?.iter().map(|each| vector.remove(*each)).fold(Ok(()), Outcome::and)?;
        Ok(0)
    }

    fn lookup(av: *mut fid_av, address: fi_addr_t, out: *mut c_void, len: *mut usize) -> c_int {
        let vector = Vector::at(av)?;
        let found = vector.lookup(address)?.socket().ok_or(INVALID)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_count_up_by_address_or_by_their_last_number() {
        for (node, third) in
            [("10.0.0.255", "10.0.1.1"), ("fd00::f", "fd00::11"), ("node008", "node010"), ("n9", "n11")]
        {
            assert_eq!(nth_node(node, 2).as_deref(), Some(third));
        }
        assert_eq!([0, 1].map(|step| nth_node("host", step)), [Some("host".into()), None]);
    }
}
