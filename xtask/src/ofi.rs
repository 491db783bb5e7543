//! The suite on the provider `ofi`, which skips what libfabric lacks.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use xtask::command;
use xtask::process::Run;
use xtask::workspace::{self, Workspace};

use crate::checklist::Checklist;
use crate::{plugin, tally};

const LIMIT: Duration = Duration::from_secs(20 * 60);

/// Cases that keep to one endpoint for each domain that has windows.
const UNDER_STRICT_MODES: &str =
    "rdm,inject_test,mr_pools,mr_raw,recv_cancel,rma_read_write,rdm_tagged_bw,dom_outlive";

/// Cases that need no cancel and no unexpected message, which libfabric's verbs lacks without rxm.
const ON_BARE_VERBS: &str = "msg,large_msg,buffer_kinds,inject_test,cm_data,msg_sockets,mr_pools,mr_raw";

fn run(fabtest: &Path, provider: &str) -> Command {
    command!(fabtest, "run", "-p", provider)
}

/// Fails unless nothing fails and `least` cases pass, so that a capability cannot go missing unnoticed.
fn passes(run: &mut Command, least: u64) -> Result<()> {
    let passed = tally::count(&run.bounded(LIMIT).tee()?, "passed");
    ensure!(passed >= least, "only {passed} cases passed, of at least {least}");
    Ok(())
}

pub fn on_host(list: &mut Checklist, fabtest: &Path) {
    list.step("suite on ofi:tcp", || {
        // What is excused under libfabric 2 must pass under 1.17.
        let old = command!("fi_info", "--version").read()?.contains("libfabric: 1.17.");
        passes(&mut run(fabtest, "ofi:tcp"), if old { 141 } else { 135 })
    });
    list.step("ofi under strict modes", || {
        let source = workspace::provider("ofi").join("tests/strict.c");
        let library = Workspace::read()?.target.join("libstrict.so");
        command!("cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-Wall", "-Werror", source, "-o", &library)
            .run()?;
        let mut run = run(fabtest, "ofi:tcp");
        run.args(["--exact", UNDER_STRICT_MODES, "-e", "rdm"]).env("FERROFAB_OFI_LIBRARY", library);
        tally::all_ran(&run.bounded(LIMIT).tee()?)
    });
    list.step("suite on ofi:tcp under libfabric 2.6", || {
        let Some(prefix) = plugin::conda_prefix(plugin::MPICH)? else { return Ok(()) };
        // Some of its known failures are waits that never end.
        passes(
            run(fabtest, "ofi:tcp").args(["--timeout", "10s"]).env("LD_LIBRARY_PATH", prefix.join("lib")),
            135,
        )
    });
}

pub fn on_device(list: &mut Checklist, fabtest: &Path) {
    // rxm sizes its completion queue by this, and Soft-RoCE cannot make one of the default size.
    let rxm = || {
        let mut run = run(fabtest, "ofi:verbs;ofi_rxm");
        run.env("FI_UNIVERSE_SIZE", "16");
        run
    };
    // The manual asks for a shared receive queue, without which a message that races a close crashes rxm. The
    // default one is slow to fill in the guest.
    let shared = [("FI_OFI_RXM_USE_SRX", "1"), ("FI_OFI_RXM_MSG_RX_SIZE", "128")];
    list.step("suite on ofi:verbs;ofi_rxm", || passes(rxm().envs(shared), 84));
    list.step("closing on rxm without a shared receive queue", || {
        tally::all_ran(&rxm().args(["--exact", "dom_close_unread"]).bounded(LIMIT).tee()?)
    });
    list.step("ofi under FI_MR_LOCAL", || {
        let mut run = run(fabtest, "ofi:verbs");
        tally::all_ran(&run.args(["--exact", ON_BARE_VERBS, "-e", "msg"]).bounded(LIMIT).tee()?)
    });
}
