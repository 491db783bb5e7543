//! The bindings against the headers that are installed, whichever version they are.

use std::mem::offset_of;
use std::process::Command;

use crate::*;

/// The last field that 1.17 has. A structure only ever grows, so its offset vouches for those before it.
macro_rules! ends {
    ($($name:ident.$field:ident),* $(,)?) => {
        [$((stringify!($name), stringify!($field), offset_of!($name, $field), size_of::<$name>())),*]
    };
}

#[test]
fn offsets_and_constants_match_the_headers() {
    let ends = ends!(
        fi_info.nic,
        fi_tx_attr.tclass,
        fi_rx_attr.iov_limit,
        fi_ep_attr.auth_key,
        fi_domain_attr.tclass,
        fi_fabric_attr.api_version,
        fi_provider.cleanup,
        fid.ops,
        fid_fabric.api_version,
        fid_domain.mr,
        fid_ep.collective,
        fid_pep.cm,
        fid_mr.key,
        fi_av_attr.flags,
        fi_cq_attr.wait_set,
        fi_eq_attr.wait_set,
        fi_cntr_attr.flags,
        fi_mr_attr.device,
        fi_cq_tagged_entry.tag,
        fi_cq_err_entry.err_data_size,
        fi_eq_err_entry.err_data_size,
        fi_eq_cm_entry.data,
        fi_msg.data,
        fi_msg_tagged.data,
        fi_msg_rma.data,
        fi_msg_atomic.data,
        fi_ops.ops_set,
        fi_ops_fabric.domain2,
        fi_ops_domain.endpoint2,
        fi_ops_mr.regattr,
        fi_ops_av.av_set,
        fi_ops_cq.strerror,
        fi_ops_eq.strerror,
        fi_ops_cntr.seterr,
        fi_ops_ep.tx_size_left,
        fi_ops_cm.join,
        fi_ops_msg.injectdata,
        fi_ops_tagged.injectdata,
        fi_ops_rma.injectdata,
        fi_ops_atomic.compwritevalid,
        fi_ops_collective.msg,
        fi_ops_av_set.addr,
        fi_av_set_attr.flags,
        fi_collective_attr.mode,
        fi_collective_addr.coll_addr,
        fid_mc.fi_addr,
        fi_eq_entry.data,
    );
    let mut source = include_str!("../headers.h").to_owned();
    let mut check = |claim: String| source += &format!("_Static_assert({claim}, \"{claim}\");\n");
    for (name, field, offset, size) in ends {
        check(format!("offsetof(struct {name}, {field}) == {offset}"));
        check(format!("FI_MAJOR_VERSION * 100 + FI_MINOR_VERSION > 206 || sizeof(struct {name}) <= {size}"));
    }
    CONSTANTS.iter().for_each(|(name, value)| check(format!("(uint64_t) {name} == {value}ULL")));

    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().expect("a C compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
