//! A throw-away QEMU guest with a Soft-RoCE device, which sees the host's files and has no network.

mod image;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, io, thread};

use anyhow::{Context, Result, bail};

use crate::process::{Run, TIMED_OUT, quote};
use crate::{apt, command};

/// What the host needs in order to run a guest.
pub const PACKAGES: &[&str] =
    &["qemu-system-x86", "cpio", "kmod", "xz-utils", "iproute2", "ibverbs-providers", "librdmacm1"];

/// Set to 1 in the guest.
const MARK: &str = "FERROFAB_TEST_GUEST";

/// An oops ends the guest, so that a fault in the kernel fails the run. The rest shortens the boot.
const KERNEL_OPTIONS: &str = "console=ttyS0 loglevel=4 panic=-1 oops=panic mitigations=off no_timer_check cryptomgr.notests dummy.numdummies=0";

/// Whether this process runs in the guest.
pub fn inside() -> bool {
    env::var_os(MARK).is_some()
}

/// Installs what a guest needs, and returns the folder of its kernel. Call it before starting several at once.
pub fn prepare() -> Result<PathBuf> {
    apt::install(PACKAGES)?;
    image::prepare()
}

/// The shape of a guest.
pub struct Guest {
    /// How long it may live, boot included.
    pub timeout: Duration,
    /// Its processors.
    pub cpus: u32,
    /// Its memory, as QEMU writes sizes.
    pub memory: String,
    /// Where to keep its kernel's console.
    pub log: Option<PathBuf>,
}

/// One processor, because with more, QEMU can run code that another has just patched, and the kernel oopses.
impl Default for Guest {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(600), cpus: 1, memory: "2G".into(), log: None }
    }
}

impl Guest {
    /// Runs a program and its arguments as root, in the current folder, where alone its writes are kept.
    /// Returns its exit status, or [`TIMED_OUT`]. An error means that the guest itself failed.
    pub fn run(&self, command: &[OsString]) -> Result<u8> {
        let image = prepare()?;
        let folder = env::current_dir()?;
        let job = tempfile::Builder::new().prefix("ferrofab-guest-").tempdir()?;
        let job = job.path();
        fs::write(job.join("folder"), folder.as_os_str().as_encoded_bytes())?;
        fs::write(job.join("job.sh"), include_str!("../../guest/job.sh"))?;
        fs::write(job.join("command"), script(env::vars_os(), command))?;
        let log = self.log.clone().unwrap_or(job.join("console"));

        let mut qemu = self.qemu(&image, &folder, job, &log).bounded(self.timeout);
        // QEMU opens its outputs afresh, which would truncate a file, so it gets pipes.
        let mut qemu =
            qemu.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().context("cannot start QEMU")?;
        let (out, err) = (qemu.stdout.take().expect("piped"), qemu.stderr.take().expect("piped"));
        thread::scope(|scope| {
            scope.spawn(|| relay(out, io::stdout()));
            relay(err, io::stderr());
        });
        let ended = qemu.wait()?;

        if let Ok(Ok(status)) = fs::read_to_string(job.join("status")).map(|text| text.trim().parse()) {
            return Ok(status);
        }
        let console = String::from_utf8_lossy(&fs::read(&log).unwrap_or_default()).into_owned();
        let lines: Vec<_> = console.lines().collect();
        lines[lines.len().saturating_sub(60)..].iter().for_each(|line| eprintln!("{line}"));
        // `timeout` has no status of its own if it had to kill its whole group.
        if ended.code().is_none_or(|code| code == i32::from(TIMED_OUT)) {
            eprintln!("The guest timed out after {} s", self.timeout.as_secs());
            return Ok(TIMED_OUT);
        }
        bail!("the guest stopped before the command finished")
    }

    fn qemu(&self, image: &Path, folder: &Path, job: &Path, log: &Path) -> Command {
        let value = |path: &Path| path.to_string_lossy().replace(',', ",,");
        let mut qemu = command!("qemu-system-x86_64", "-accel", "tcg");
        qemu.args(["-cpu", "max", "-smp", &self.cpus.to_string(), "-m", &self.memory]);
        qemu.args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]);
        qemu.arg("-kernel").arg(image.join("vmlinuz")).arg("-initrd").arg(image.join("initrd"));
        qemu.args(["-append", KERNEL_OPTIONS, "-serial", "chardev:console"]);
        qemu.args(["-chardev", &format!("file,id=console,path={}", value(log))]);
        for (tag, path, mode) in
            [("host", Path::new("/"), "on"), ("folder", folder, "off"), ("job", job, "off")]
        {
            let share = format!("local,mount_tag={tag},path={},readonly={mode}", value(path));
            qemu.args(["-virtfs", &format!("{share},security_model=none,multidevs=remap")]);
        }
        qemu.args(["-device", "virtio-serial-pci"]);
        for fd in [1, 2] {
            qemu.args(["-chardev", &format!("file,id=fd{fd},path=/proc/self/fd/{fd}")]);
            qemu.args(["-device", &format!("virtserialport,chardev=fd{fd}")]);
        }
        qemu
    }
}

/// Keeps reading when nobody wants the output any more, so that the guest can finish.
fn relay(mut from: impl io::Read, mut to: impl io::Write) {
    if io::copy(&mut from, &mut to).is_err() {
        let _ = io::copy(&mut from, &mut io::sink());
    }
}

/// A script that runs `command` with the part of `environment` that a guest inherits.
fn script(environment: impl Iterator<Item = (OsString, OsString)>, command: &[OsString]) -> String {
    let mut script = String::new();
    for (name, value) in environment {
        let name = name.to_string_lossy();
        if ["PATH", "HOME", "LD_LIBRARY_PATH"].contains(&&*name)
            || ["FI_", "FERROFAB_", "RUST"].iter().any(|prefix| name.starts_with(prefix))
        {
            script += &format!("export {}={}\n", quote(&*name), quote(value));
        }
    }
    let words: Vec<_> = command.iter().map(quote).collect();
    format!("{script}export {MARK}=1\nexec -- {}\n", words.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_inherits_only_the_chosen_variables() {
        let environment = [("FERROFAB_X", "it's $two words"), ("RUST_LOG", "debug"), ("TOKEN", "private")];
        let environment = environment.into_iter().map(|(name, value)| (name.into(), value.into()));
        let command = ["/bin/sh", "-c", "echo \"$FERROFAB_X|$RUST_LOG|$TOKEN|$FERROFAB_TEST_GUEST\""];
        let script = script(environment, &command.map(OsString::from));
        let output = command!("/bin/bash", "-c", script).env_clear().read().unwrap();
        assert_eq!(output, "it's $two words|debug||1\n");
    }
}
