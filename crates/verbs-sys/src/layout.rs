//! The bindings against the headers that are installed, whichever version they are.

use std::mem::offset_of;
use std::process::Command;

use crate::*;

/// A late field of each structure, whose offset vouches for those before it.
macro_rules! fields {
    ($($name:ident.$field:ident),* $(,)?) => {
        [$((stringify!($name), stringify!($field), offset_of!($name, $field), size_of::<$name>())),*]
    };
}

macro_rules! constants {
    ($($($module:ident)?: $($name:ident)*;)*) => {
        [$({ $(use $module::*;)? vec![$((stringify!($name), $name as u64)),*] }),*].concat()
    };
}

#[test]
fn offsets_sizes_and_constants_match_the_headers() {
    // ferrofab allocates these, so their sizes count too.
    let ours = fields!(
        ibv_async_event.event_type,
        ibv_device_attr.phys_port_cnt,
        ibv_gid_entry.ndev_ifindex,
        ibv_qp_attr.rate_limit,
        ibv_qp_init_attr.sq_sig_all,
        ibv_recv_wr.num_sge,
        ibv_send_wr.qp_type,
        ibv_sge.lkey,
        ibv_srq_init_attr.attr,
        ibv_wc.dlid_path_bits,
        rdma_conn_param.qp_num,
    );
    let theirs = fields!(
        ibv_comp_channel.fd,
        ibv_context.async_fd,
        ibv_context_ops.poll_cq,
        ibv_context_ops.req_notify_cq,
        ibv_context_ops.post_srq_recv,
        ibv_context_ops.post_send,
        ibv_context_ops.post_recv,
        ibv_cq.cqe,
        ibv_device.name,
        ibv_mr.rkey,
        ibv_port_attr.link_layer,
        ibv_qp.qp_num,
        rdma_addr.addr,
        rdma_cm_event.param,
        rdma_cm_id.port_num,
        rdma_event_channel.fd,
    );
    let constants = constants! {
        : RDMA_OPTION_ID RDMA_OPTION_ID_TOS;
        ibv_access_flags: IBV_ACCESS_REMOTE_ATOMIC IBV_ACCESS_RELAXED_ORDERING;
        ibv_event_type: IBV_EVENT_QP_LAST_WQE_REACHED;
        ibv_qp_attr_mask: IBV_QP_DEST_QPN;
        ibv_wc_opcode: IBV_WC_RECV;
        ibv_wc_status: IBV_WC_GENERAL_ERR;
        ibv_wr_opcode: IBV_WR_ATOMIC_FETCH_AND_ADD;
        rdma_cm_event_type: RDMA_CM_EVENT_DEVICE_REMOVAL;
    };
    let mut source = include_str!("../headers.h").to_owned();
    let mut check = |claim: String| source += &format!("_Static_assert({claim}, \"{claim}\");\n");
    for (name, field, offset, _) in ours.iter().chain(&theirs) {
        check(format!("offsetof(struct {name}, {field}) == {offset}"));
    }
    ours.iter().for_each(|(name, .., size)| check(format!("sizeof(struct {name}) == {size}")));
    constants.iter().for_each(|(name, value)| check(format!("{name} == {value}")));

    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().expect("a C compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
