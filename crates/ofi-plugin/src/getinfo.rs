//! `fi_getinfo`: what each of ferrofab's offers is in libfabric's terms, and whether it fits the hints.

use std::ffi::{c_char, c_int};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr::null_mut;

use ferrofab::{Capabilities, ErrorKind, Hints, Info};
use ferrofab_ofi_sys::*;

use crate::abi::{Fid, entry, pointer, put, text};
use crate::cm::Passive;
use crate::disguise::{self, Disguise};
use crate::errors::{NO_DATA, Outcome, log, say};
use crate::info::Description;
use crate::resolve::resolve;
use crate::scalable::MAX_CONTEXTS;
use crate::{receive, send};

/// Set when a utility provider looks for something to layer on. ferrofab needs none.
const LAYERING: u64 = 1 << 59;

const PRIMARY: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const MESSAGE_WAYS: u64 = FI_SEND | FI_RECV;
const RMA_WAYS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
/// These change what calls mean, so a caller who names capabilities gets them only by asking.
const ON_REQUEST: u64 = FI_DIRECTED_RECV | FI_SOURCE | FI_RMA_EVENT;
const TRANSMIT: u64 = PRIMARY | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_TRIGGER;
const RECEIVE: u64 =
    PRIMARY | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_MULTI_RECV | FI_TRIGGER | ON_REQUEST;

/// A read may see a later write, except among atomics.
const ORDER: u64 = FI_ORDER_SAS
    | FI_ORDER_SAW
    | FI_ORDER_RAW
    | FI_ORDER_WAW
    | FI_ORDER_RMA_RAW
    | FI_ORDER_RMA_WAW
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;

const ONE_SIDED: c_int = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
/// Objects are limited only by memory and descriptors.
const MANY: usize = 1 << 16;

/// The offers of the transport that `FERROFAB_PROVIDER` names, or else of auto.
pub(crate) fn offers(hints: Hints) -> Outcome<Vec<Info>> {
    let named = hints.settings.text(&ferrofab::settings::PROVIDER).to_ascii_lowercase();
    if named.starts_with("ofi") {
        // Its own discovery asks libfabric, and so leads here.
        log("FERROFAB_PROVIDER names libfabric itself, so the plug-in offers nothing");
        return Err(NO_DATA);
    }
    let hints = hints.provider(if named.is_empty() { "auto" } else { &named });
    ferrofab::discover(&hints).map_err(|error| {
        let mistyped =
            error.kind() == ErrorKind::InvalidArgument || error.message().starts_with("there is no");
        if mistyped {
            say(error)
        } else {
            log(error)
        }
        NO_DATA
    })
}

/// One name for each offer, since `fi_fabric` is given nothing else.
pub(crate) fn fabric_name(offer: &Info) -> String {
    format!("{}@{}", offer.fabric, offer.device)
}

fn capabilities(offer: &Info, wanted: u64) -> Option<u64> {
    let reach = [(Capabilities::LOCAL_COMM, FI_LOCAL_COMM), (Capabilities::REMOTE_COMM, FI_REMOTE_COMM)];
    let reach: u64 =
        reach.iter().filter(|(ours, _)| offer.capabilities.contains(*ours)).map(|pair| pair.1).sum();
    let all = TRANSMIT | RECEIVE | FI_SHARED_AV | reach;
    if wanted == 0 {
        return Some(all);
    }
    let primary = if wanted & PRIMARY == 0 { PRIMARY } else { wanted & PRIMARY };
    let ways = |kinds, ways| if primary & kinds != 0 && wanted & ways == 0 { ways } else { 0 };
    let ways = ways(FI_MSG | FI_TAGGED, MESSAGE_WAYS) | ways(FI_RMA | FI_ATOMIC, RMA_WAYS);
    // This makes errors of successes, so not even a caller who names nothing gets it unasked.
    let source_errors = if wanted & FI_SOURCE == 0 { 0 } else { FI_SOURCE_ERR };
    // Each transmit context is a sender of its own, which has no place in the address vector.
    let contexts = if wanted & (FI_SOURCE | FI_DIRECTED_RECV) == 0 { FI_NAMED_RX_CTX } else { 0 };
    // Collectives take a thread and the next port, which a scalable endpoint uses itself.
    let collectives = if wanted & FI_NAMED_RX_CTX == 0 { FI_COLLECTIVE } else { 0 };
    (wanted & !(all | FI_REMOTE_CQ_DATA | source_errors | contexts | collectives) == 0)
        .then_some(wanted | primary | ways | reach | FI_MULTI_RECV | FI_FENCE)
}

fn or<T: Default + PartialEq>(asked: T, otherwise: T) -> T {
    if asked == T::default() { otherwise } else { asked }
}

fn describe(offer: &Info, ep_type: fi_ep_type, hints: &Description) -> Option<Description> {
    let (limits, source) = (&offer.attributes, offer.address.socket()?);
    let counts =
        [hints.ep.tx_ctx_cnt, hints.ep.rx_ctx_cnt, hints.domain.max_ep_tx_ctx, hints.domain.max_ep_rx_ctx];
    let several = counts.iter().any(|count| (2..FI_SHARED_CONTEXT).contains(count));
    let asked = hints.caps | hints.tx.caps | hints.rx.caps | if several { FI_NAMED_RX_CTX } else { 0 };
    let mut caps = capabilities(offer, if asked == 0 { 0 } else { asked | hints.domain.caps })?;
    let is_datagram = ep_type == FI_EP_DGRAM && asked & (FI_RMA | FI_ATOMIC) == 0;
    if is_datagram {
        caps &= !(FI_RMA | FI_ATOMIC | FI_RMA_EVENT | RMA_WAYS);
    }
    let longest = if is_datagram { limits.max_datagram } else { limits.max_message };
    if longest == 0 || (caps & (FI_NAMED_RX_CTX | FI_COLLECTIVE) != 0 && ep_type != FI_EP_RDM) {
        return None;
    }
    let order = if is_datagram { 0 } else { ORDER };
    let most_contexts = if caps & FI_NAMED_RX_CTX == 0 { 1 } else { MAX_CONTEXTS };
    // Programs divide a message by this, so they get more only by asking.
    let parts = |asked: usize| asked.max(4).min(limits.max_parts);
    // Atomics and remote counters need the owner's processor, so their windows cannot be one-sided.
    let one_sided = limits.device_windows
        && hints.domain.mr_mode & ONE_SIDED == ONE_SIDED
        && caps & (FI_RMA | FI_ATOMIC | FI_RMA_EVENT) == FI_RMA;
    let contexts =
        |asked| if asked == FI_SHARED_CONTEXT { asked } else { usize::clamp(asked, 1, most_contexts) };
    let progress = |asked| if asked == FI_PROGRESS_AUTO { asked } else { FI_PROGRESS_MANUAL };
    Some(Description {
        caps,
        format: if source.is_ipv4() { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 },
        source: Some(source),
        destination: hints.destination,
        handle: hints.handle,
        fabric_name: Some(fabric_name(offer)),
        domain_name: None,
        tx: fi_tx_attr {
            caps: caps & (TRANSMIT | FI_NAMED_RX_CTX | FI_COLLECTIVE),
            op_flags: hints.tx.op_flags,
            msg_order: order,
            inject_size: limits.max_inject.min(longest),
            size: limits.transmit_depth,
            iov_limit: parts(hints.tx.iov_limit),
            rma_iov_limit: 1,
            ..Default::default()
        },
        rx: fi_rx_attr {
            caps: caps & (RECEIVE | FI_SOURCE_ERR | FI_COLLECTIVE),
            op_flags: hints.rx.op_flags,
            msg_order: order,
            // Programs size arrays by this, so the whole depth is reported only to one who asks for it.
            size: hints.rx.size.max(MANY).min(limits.receive_depth),
            iov_limit: parts(hints.rx.iov_limit),
            ..Default::default()
        },
        ep: fi_ep_attr {
            type_: ep_type,
            protocol: disguise::get().map_or(0, |disguise| disguise.protocol),
            protocol_version: 1,
            max_msg_size: longest,
            max_order_raw_size: limits.max_message,
            max_order_war_size: limits.max_atomic,
            max_order_waw_size: limits.max_message,
            mem_tag_format: if hints.ep.mem_tag_format >> 16 == 0 {
                0xAAAA_AAAA_AAAA_AAAA
            } else {
                hints.ep.mem_tag_format
            },
            tx_ctx_cnt: contexts(hints.ep.tx_ctx_cnt),
            rx_ctx_cnt: contexts(hints.ep.rx_ctx_cnt),
            ..Default::default()
        },
        domain: fi_domain_attr {
            threading: or(hints.domain.threading, FI_THREAD_SAFE),
            control_progress: or(hints.domain.control_progress, FI_PROGRESS_MANUAL),
            __bindgen_anon_1: fi_domain_attr__bindgen_ty_1 { progress: progress(hints.progress()) },
            resource_mgmt: FI_RM_ENABLED,
            av_type: hints.domain.av_type,
            mr_mode: match hints.domain.mr_mode {
                mode @ (FI_MR_BASIC | FI_MR_SCALABLE) => mode,
                _ if one_sided => ONE_SIDED,
                _ => 0,
            },
            mr_key_size: 8,
            cq_data_size: 8,
            cq_cnt: MANY,
            ep_cnt: MANY,
            tx_ctx_cnt: MANY,
            rx_ctx_cnt: MANY,
            max_ep_tx_ctx: most_contexts,
            max_ep_rx_ctx: most_contexts,
            max_ep_stx_ctx: MANY,
            max_ep_srx_ctx: MANY,
            cntr_cnt: MANY,
            mr_iov_limit: 1,
            caps: caps & (FI_LOCAL_COMM | FI_REMOTE_COMM | FI_SHARED_AV),
            max_err_data: limits.max_private_data,
            mr_cnt: u32::MAX as usize,
            max_cntr_value: u64::MAX,
            max_err_cntr_value: u64::MAX,
            ..Default::default()
        },
    })
}

fn fits(ours: &Description, hints: &Description) -> bool {
    macro_rules! enough {
        ($($part:ident: $($field:ident)*;)*) => { true $($(&& hints.$part.$field <= ours.$part.$field)*)* };
    }
    let within = |asked: u64, offered: u64| asked & !offered == 0;
    let named = |asked: &Option<String>, name: &Option<String>| asked.is_none() || asked == name;
    let same_family = |address: Option<SocketAddr>| {
        address.is_none_or(|address| address.is_ipv4() == (ours.format == FI_SOCKADDR_IN))
    };
    [FI_FORMAT_UNSPEC, FI_SOCKADDR, FI_SOCKADDR_IP, ours.format].contains(&hints.format)
        && [FI_EP_UNSPEC, ours.ep.type_].contains(&hints.ep.type_)
        && same_family(hints.destination)
        && named(&hints.fabric_name, &ours.fabric_name)
        && named(&hints.domain_name, &ours.domain_name)
        && within(hints.domain.caps, ours.domain.caps)
        && within(hints.tx.msg_order | hints.rx.msg_order, ours.tx.msg_order)
        && within(hints.tx.op_flags, send::FLAGS)
        && within(hints.rx.op_flags, receive::DEFAULT_FLAGS)
        && enough! {
            tx: comp_order inject_size size iov_limit rma_iov_limit;
            rx: comp_order size iov_limit;
            ep: protocol protocol_version max_msg_size tx_ctx_cnt rx_ctx_cnt auth_key_size;
            ep: max_order_raw_size max_order_war_size max_order_waw_size;
            domain: mr_key_size cq_data_size cq_cnt ep_cnt cntr_cnt mr_cnt mr_iov_limit auth_key_size;
            domain: tx_ctx_cnt rx_ctx_cnt max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx max_ep_srx_ctx;
        }
}

/// Everything that fits hints whose addresses are settled.
fn matches(hints: &Description) -> Vec<Description> {
    let mut wanted = Hints::new();
    wanted.source = hints.source.map(|address| address.to_string());
    wanted.destination = hints.destination.map(|address| address.to_string());
    let offers = offers(wanted).unwrap_or_default();
    let each = |offer: &Info| {
        // The last offer at an address has no RDMA port, so its device is the interface.
        let plain = offers.iter().rfind(|other| other.address == offer.address);
        let device = &plain
            .filter(|_| disguise::get().is_some_and(Disguise::names_interfaces))
            .unwrap_or(offer)
            .device;
        let named = |ours| Description { domain_name: Some(device.clone()), ..ours };
        [FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM].map(|ep_type| describe(offer, ep_type, hints).map(named))
    };
    offers.iter().flat_map(each).flatten().filter(|ours| fits(ours, hints)).collect()
}

entry! {
    pub(crate) fn getinfo(
        api: u32, node: *const c_char, service: *const c_char, flags: u64, hints: *const fi_info, out: *mut *mut fi_info,
    ) -> c_int {
        if flags & LAYERING != 0 || api < version(1, 5) {
            return Err(NO_DATA);
        }
        let mut hints = if hints.is_null() { Description::default() } else { Description::read(hints).or(Err(NO_DATA))? };
        if Passive::exists(hints.handle) && let Some(passive) = Fid::new(pointer(hints.handle)).get::<Passive>() {
            hints.source = passive.address().ok();
        }
        let (node, service, local) = (text(node), text(service), flags & FI_SOURCE != 0);
        let mut found = Vec::new();
        if node.is_none() && service.is_none() {
            found = matches(&hints);
        } else {
            let absent = match local {
                true => [(Ipv4Addr::UNSPECIFIED, 0).into(), (Ipv6Addr::UNSPECIFIED, 0).into()],
                false => [(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()],
            };
            for address in resolve(node.as_deref(), service.as_deref(), &absent).or(Err(NO_DATA))? {
                *(if local { &mut hints.source } else { &mut hints.destination }) = Some(address);
                found.extend(matches(&hints));
            }
        }
        if found.is_empty() {
            return Err(NO_DATA);
        }
        put(out, found.iter().rev().try_fold(null_mut(), |next, each| each.to_c(next, None))?)?;
        Ok(0)
    }
}
