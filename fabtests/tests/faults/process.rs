//! Starting, signalling and measuring processes.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fs};

use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions};

use crate::scaled;

/// The variable that names what a process of this program runs.
pub const ROLE: &str = "FAULTS_ROLE";

pub const MIB: usize = 1 << 20;

/// This program in `role`, run through the `wrapper` command if there is one.
pub fn command(wrapper: &[&str], role: &str) -> Command {
    let program = env::current_exe().unwrap();
    let mut words = wrapper.iter().map(Into::into).chain([program.into_os_string()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).env(ROLE, role);
    command
}

/// Bounds this process in time and memory, so that a fault in the library cannot take the machine.
pub fn prepare() {
    die_with_parent();
    // SAFETY: it only sets a timer, whose signal ends the process.
    unsafe { libc::alarm(scaled(1800, 240, 600)) };
    let cap = process::getrlimit(Resource::As).current.unwrap_or(u64::MAX).min(4 << 30);
    set_limit(Resource::As, Some(cap));
    set_limit(Resource::Nofile, process::getrlimit(Resource::Nofile).maximum);
}

pub fn die_with_parent() {
    process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

pub fn set_limit(resource: Resource, current: Option<u64>) {
    process::setrlimit(resource, Rlimit { current, ..process::getrlimit(resource) }).unwrap();
}

/// A child, which is killed when this is dropped.
pub struct Process {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The next line that it prints.
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.output.read_line(&mut line).unwrap() > 0, "a peer ended: {:?}", self.child.wait());
        line.trim_end().to_owned()
    }

    pub fn signal(&self, signal: Signal) {
        process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns once it has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        process::waitid(WaitId::Pid(Pid::from_child(&self.child)), WaitIdOptions::STOPPED).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }

    /// Whether it has ended, which it must have done well.
    pub fn has_finished(&mut self) -> bool {
        self.child
            .try_wait()
            .unwrap()
            .inspect(|status| assert!(status.success(), "a peer: {status}"))
            .is_some()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn status_bytes(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

pub fn resident() -> usize {
    status_bytes("VmRSS:")
}

pub fn peak_resident() -> usize {
    status_bytes("VmHWM:")
}

/// The bytes that are allocated, which show a leak far too small to show in pages.
pub fn heap() -> usize {
    // SAFETY: it only reads the allocator's counts.
    let counts = unsafe { libc::mallinfo2() };
    counts.uordblks + counts.hblkhd
}

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

pub fn mappings() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

pub fn processor_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}
