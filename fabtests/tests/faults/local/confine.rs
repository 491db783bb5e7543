//! What a container does to a process: namespaces, and refused system calls.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::network::run;
use crate::process;

const ISOLATED: &str = "FAULTS_ISOLATED";

/// Whether this process has network, mount and IPC namespaces of its own. If not, the scenario has been run
/// again in one that has, and the caller has nothing left to do.
pub fn is_isolated() -> bool {
    if env::var_os(ISOLATED).is_some() {
        run(&[], "ip link set lo up");
        return true;
    }
    let mut unshare = vec!["unshare", "--net", "--mount", "--ipc"];
    unshare.extend((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
    let probe = Command::new(unshare[0]).args(&unshare[1..]).args(["ip", "link"]).env("PATH", &path).output();
    if probe.as_ref().is_ok_and(|output| output.status.success()) {
        let mut again = process::command(&unshare, &env::var(process::ROLE).unwrap());
        assert!(again.env("PATH", path).env(ISOLATED, "1").status().unwrap().success());
    } else {
        crate::not_run(&format!("it needs namespaces of its own, and iproute2: {probe:?}"));
    }
    false
}

/// A seccomp filter that makes one system call fail.
pub struct Refusal(BpfProgram);

impl Refusal {
    pub fn of(call: libc::c_long, errno: i32) -> Self {
        Self::new(call, Vec::new(), errno)
    }

    /// Only the calls whose argument at `index` is `value`.
    pub fn when(call: libc::c_long, (index, value): (u8, i32), errno: i32) -> Self {
        let equal = SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64);
        Self::new(call, vec![SeccompRule::new(vec![equal.unwrap()]).unwrap()], errno)
    }

    fn new(call: libc::c_long, rules: Vec<SeccompRule>, errno: i32) -> Self {
        let (refuse, machine) = (SeccompAction::Errno(errno as u32), env::consts::ARCH.try_into().unwrap());
        let filter = SeccompFilter::new([(call, rules)].into(), SeccompAction::Allow, refuse, machine);
        Self(filter.unwrap().try_into().unwrap())
    }

    /// Binds this thread, and the processes that it starts, for good.
    pub fn impose(&self) {
        seccompiler::apply_filter(&self.0).unwrap();
    }

    pub fn impose_on(self, command: &mut Command) -> &mut Command {
        let impose = move || seccompiler::apply_filter(&self.0).map_err(|_| std::io::Error::last_os_error());
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(impose) }
    }
}
