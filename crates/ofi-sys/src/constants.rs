//! The macros and nameless enums of the headers, in the types that they are used with.

use core::ffi::c_int;

macro_rules! constants {
    ($($ty:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $ty = $value;)*)*

        /// Every constant, for the test that compares them with the headers.
        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, u64)] = &[$($((stringify!($name), $name as u64)),*),*];
    };
}

constants! {
    // Capabilities, and the flags of operations and completions.
    u64 {
        FI_MSG = 1 << 1, FI_RMA = 1 << 2, FI_TAGGED = 1 << 3, FI_ATOMIC = 1 << 4, FI_COLLECTIVE = 1 << 6,
        FI_READ = 1 << 8, FI_WRITE = 1 << 9, FI_RECV = 1 << 10, FI_SEND = 1 << 11, FI_TRANSMIT = 1 << 11,
        FI_REMOTE_READ = 1 << 12, FI_REMOTE_WRITE = 1 << 13,
        FI_MULTI_RECV = 1 << 16, FI_REMOTE_CQ_DATA = 1 << 17, FI_MORE = 1 << 18, FI_PEEK = 1 << 19,
        FI_TRIGGER = 1 << 20, FI_FENCE = 1 << 21, FI_PRIORITY = 1 << 22, FI_COMPLETION = 1 << 24, FI_INJECT = 1 << 25,
        FI_INJECT_COMPLETE = 1 << 26, FI_TRANSMIT_COMPLETE = 1 << 27, FI_DELIVERY_COMPLETE = 1 << 28,
        FI_AFFINITY = 1 << 29, FI_MATCH_COMPLETE = 1 << 31,
        FI_SOURCE_ERR = 1 << 50, FI_LOCAL_COMM = 1 << 51, FI_REMOTE_COMM = 1 << 52,
        FI_SHARED_AV = 1 << 53, FI_RMA_EVENT = 1 << 56, FI_SOURCE = 1 << 57, FI_NAMED_RX_CTX = 1 << 58,
        FI_DIRECTED_RECV = 1 << 59,
        FI_DISCARD = 1 << 58, FI_CLAIM = 1 << 59, FI_SELECTIVE_COMPLETION = 1 << 59,
        FI_SYNC_ERR = 1 << 58, FI_SYMMETRIC = 1 << 59,
    }
    // Flags of an address vector's sets.
    u64 { FI_BARRIER_SET = 1 << 40, FI_GATHER_SET = 1 << 48, FI_UNIVERSE = 1 << 57 }
    // Modes.
    u64 { FI_CONTEXT2 = 1 << 52, FI_ASYNC_IOV = 1 << 57, FI_CONTEXT = 1 << 59 }
    u64 {
        FI_ORDER_RAW = 1 << 1, FI_ORDER_WAW = 1 << 4, FI_ORDER_SAW = 1 << 7, FI_ORDER_SAS = 1 << 8,
        FI_ORDER_RMA_RAW = 1 << 33, FI_ORDER_RMA_WAW = 1 << 35,
        FI_ORDER_ATOMIC_RAR = 1 << 36, FI_ORDER_ATOMIC_RAW = 1 << 37,
        FI_ORDER_ATOMIC_WAR = 1 << 38, FI_ORDER_ATOMIC_WAW = 1 << 39,
    }
    u64 { FI_ADDR_UNSPEC = u64::MAX, FI_ADDR_NOTAVAIL = u64::MAX, FI_KEY_NOTAVAIL = u64::MAX }
    u64 { FI_FETCH_ATOMIC = 1 << 58, FI_COMPARE_ATOMIC = 1 << 59 }
    usize { FI_SHARED_CONTEXT = usize::MAX }
    c_int {
        FI_MR_BASIC = 1, FI_MR_SCALABLE = 1 << 1, FI_MR_LOCAL = 1 << 2, FI_MR_VIRT_ADDR = 1 << 4,
        FI_MR_ALLOCATED = 1 << 5, FI_MR_PROV_KEY = 1 << 6, FI_MR_ENDPOINT = 1 << 9,
    }
    u32 { FI_FORMAT_UNSPEC = 0, FI_SOCKADDR = 1, FI_SOCKADDR_IN = 2, FI_SOCKADDR_IN6 = 3 }
    u32 { FI_PROTO_SOCK_TCP = 6, FI_PROTO_RXM = 11, FI_PROTO_EFA = 20 }
    usize {
        FI_CLASS_FABRIC = 1, FI_CLASS_DOMAIN = 2, FI_CLASS_EP = 3, FI_CLASS_SEP = 4,
        FI_CLASS_SRX_CTX = 6, FI_CLASS_STX_CTX = 8,
        FI_CLASS_PEP = 9, FI_CLASS_AV = 11, FI_CLASS_MR = 12, FI_CLASS_EQ = 13, FI_CLASS_CQ = 14,
        FI_CLASS_CNTR = 15, FI_CLASS_CONNREQ = 18, FI_CLASS_MC = 19, FI_CLASS_AV_SET = 21,
    }
    // Commands of `fi_control`.
    c_int { FI_ALIAS = 4 }
    c_int { FI_GETOPSFLAG = 2, FI_SETOPSFLAG = 3, FI_GETWAIT = 5, FI_ENABLE = 6, FI_BACKLOG = 7, FI_GETWAITOBJ = 16 }
    c_int { FI_OPT_ENDPOINT = 0, FI_OPT_MIN_MULTI_RECV = 0, FI_OPT_CM_DATA_SIZE = 1 }
    // Events.
    u32 { FI_CONNREQ = 1, FI_CONNECTED = 2, FI_SHUTDOWN = 3, FI_JOIN_COMPLETE = 6 }
    // The errors that are not Linux's own.
    c_int {
        FI_EOTHER = 256, FI_ETOOSMALL = 257, FI_EOPBADSTATE = 258, FI_EAVAIL = 259, FI_EBADFLAGS = 260,
        FI_ENOEQ = 261, FI_ENOCQ = 263, FI_ETRUNC = 265, FI_ENOKEY = 266, FI_ENOAV = 267,
    }
}

// What Debian's 1.17 headers lack.
pub const FI_PROTO_CXI: u32 = 24;
pub const FI_PROTO_XNET: u32 = 25;
pub const FI_SOCKADDR_IP: u32 = 17;
pub const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
pub const FI_OPT_MAX_MSG_SIZE: c_int = 12;
pub const FI_OPT_MAX_RMA_SIZE: c_int = 14;
pub const FI_OPT_MAX_ATOMIC_SIZE: c_int = 15;
pub const FI_OPT_INJECT_MSG_SIZE: c_int = 16;
pub const FI_OPT_INJECT_ATOMIC_SIZE: c_int = 19;
