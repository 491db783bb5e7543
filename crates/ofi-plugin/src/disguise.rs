//! Answering as another provider, for programs that know only libfabric's own.

use std::ffi::CString;
use std::sync::OnceLock;

use ferrofab::settings::{Setting, Settings};
use ferrofab_ofi_sys::*;

use crate::errors::say;

static NAME: Setting = Setting::new(
    "plugin_name",
    "",
    "The provider whose place the plug-in takes: tcp, sockets, verbs, efa or cxi.",
);

/// Each name with the protocol of its RDM endpoints.
const KNOWN: [(&str, u32); 5] = [
    ("tcp", FI_PROTO_XNET),
    ("sockets", FI_PROTO_SOCK_TCP),
    ("verbs", FI_PROTO_RXM),
    ("efa", FI_PROTO_EFA),
    ("cxi", FI_PROTO_CXI),
];

pub(crate) struct Disguise {
    pub(crate) name: CString,
    pub(crate) protocol: u32,
}

impl Disguise {
    /// Whether that provider names its domains after network interfaces, and not after RDMA devices.
    pub(crate) fn names_interfaces(&self) -> bool {
        [FI_PROTO_XNET, FI_PROTO_SOCK_TCP].contains(&self.protocol)
    }
}

pub(crate) fn get() -> Option<&'static Disguise> {
    static CHOSEN: OnceLock<Option<Disguise>> = OnceLock::new();
    let read = || {
        let name = Settings::default().text(&NAME).to_ascii_lowercase();
        let found = KNOWN.iter().find(|(known, _)| *known == name);
        if found.is_none() && !["", "ferrofab"].contains(&&*name) {
            let known = KNOWN.map(|(known, _)| known).join(", ");
            say(format_args!(
                "FERROFAB_PLUGIN_NAME is {name:?}, which is none of {known}; the name stays ferrofab"
            ));
        }
        Some(Disguise { name: CString::new(name).ok()?, protocol: found?.1 })
    };
    CHOSEN.get_or_init(read).as_ref()
}

/// The name that libfabric knows the plug-in by.
pub(crate) fn name() -> String {
    get().map_or("ferrofab".into(), |disguise| disguise.name.to_string_lossy().into_owned())
}
