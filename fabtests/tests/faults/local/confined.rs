//! Processes that lack files, system calls, memory or a common user. Where shm fails, auto takes the network.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use ferrofab::ErrorKind;
use rustix::process::Uid;
use socket2::{Domain, SockAddr, Socket, Type};

use super::confine::{Refusal, is_isolated};
use super::memory::resident_in_links;
use super::{assert_works, segments, wait_until};
use crate::host::{Host, PATIENCE, provider};
use crate::network::run;
use crate::peers::{self, Echo, LARGE, Route, first_send};
use crate::process::{self, Process};
use crate::resources::UNPRIVILEGED;

pub fn kill_leaves_nothing() {
    if !is_isolated() {
        return;
    }
    // A mount must not hide this program.
    let program = env::current_exe().unwrap();
    let folders: Vec<_> =
        ["/dev/shm", "/tmp"].into_iter().filter(|each| !program.starts_with(each)).collect();
    for folder in &folders {
        run(&[], &format!("mount -t tmpfs empty {folder}"));
    }
    let rows =
        |table| fs::read_to_string(table).unwrap().lines().skip(1).map(String::from).collect::<Vec<_>>();

    let echo = Echo::start(&[]);
    // The echo never matches this client's message, so the client stays.
    let client =
        Process::start(peers::command(&[], "clients", &[]).args([&echo.address.to_string(), "1", "1"]));
    wait_until("the link", || [echo.process.id(), client.id()].iter().all(|id| segments(*id).len() == 1));
    assert!(rows("/proc/net/unix").iter().any(|row| row.contains("@ferrofab/")));
    // Neither can react to the other's death.
    echo.process.stop();
    client.stop();
    drop((echo, client));

    for folder in folders {
        let left: Vec<_> = fs::read_dir(folder).unwrap().collect();
        assert!(left.is_empty(), "{left:?}");
    }
    for table in ["/proc/net/unix", "/proc/sysvipc/shm"] {
        assert_eq!(rows(table), [""; 0], "{table}");
    }
}

fn assert_a_new_pair_shares_memory() {
    assert_works(&Route::open(&Host::open(&[]), &Echo::start(&[])), "shm");
}

pub fn no_dev_shm() {
    if !is_isolated() {
        return;
    }
    run(&[], "mount -t tmpfs -o size=4k tiny /dev/shm");
    assert_eq!(fs::write("/dev/shm/full", vec![1; LARGE]).unwrap_err().kind(), io::ErrorKind::StorageFull);
    assert_a_new_pair_shares_memory();
    run(&[], "mount -t tmpfs empty /dev");
    assert!(!fs::exists("/dev/shm").unwrap());
    assert_a_new_pair_shares_memory();
}

pub fn no_cross_memory_calls() {
    for call in [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev] {
        Refusal::of(call, libc::EPERM).impose();
        // SAFETY: it names no memory. Without the filter, it succeeds.
        let outcome =
            unsafe { libc::syscall(call, libc::getpid(), 0_usize, 0_usize, 0_usize, 0_usize, 0_usize) };
        assert_eq!(outcome, -1);
    }
    assert_a_new_pair_shares_memory();
}

/// shm fails with `kind` and an error that has `words`, and auto goes by tcp.
#[track_caller]
fn assert_cannot_share(echo: &Echo, kind: ErrorKind, words: &str) {
    let host = Host::open(&[]);
    if provider() == "auto" {
        return assert_works(&Route::open(&host, echo), "tcp");
    }
    let fault = first_send(&host, &host.endpoint(), echo).unwrap_err();
    assert!(fault.kind() == kind && fault.to_string().contains(words), "{fault}");
    echo.assert_named_by(fault);
}

fn echo_command() -> std::process::Command {
    let mut command = peers::command(&[], "echo", &[]);
    command.arg(LARGE.to_string());
    command
}

pub fn no_memory_for_a_link() {
    let no_mapping = || Refusal::when(libc::SYS_mmap, (3, libc::MAP_SHARED), libc::ENOMEM);
    for refusal in [
        Refusal::of(libc::SYS_memfd_create, libc::EPERM),
        Refusal::of(libc::SYS_memfd_create, libc::ENOMEM),
        Refusal::of(libc::SYS_fallocate, libc::ENOSPC),
        no_mapping(),
    ] {
        let mut echo = Echo::from(refusal.impose_on(&mut echo_command()));
        assert_cannot_share(&echo, ErrorKind::Exhausted, "link's memory");
        assert!(!echo.process.has_finished());
    }

    let mut echo = peers::command(&["prlimit", "--fsize=1000000"], "echo", &[]);
    let mut echo = Echo::from(echo.arg(LARGE.to_string()));
    assert_cannot_share(&echo, ErrorKind::Exhausted, "File too large");
    assert!(!echo.process.has_finished());

    let echo = Echo::start(&[]);
    thread::scope(|scope| {
        scope.spawn(|| {
            no_mapping().impose();
            assert_cannot_share(&echo, ErrorKind::Exhausted, "cannot map the link's memory");
        });
    });
    assert_works(&Route::open(&Host::open(&[]), &echo), "shm");
}

/// A page that is first touched by a store is where `SIGBUS` would come from.
pub fn no_memory_to_grow() {
    let after_traffic = || {
        let (host, echo) = (Host::open(&[]), Echo::start(&[]));
        let route = Route::open(&host, &echo);
        assert_works(&route, "shm");
        resident_in_links()
    };
    let grown = after_traffic();
    Refusal::when(libc::SYS_madvise, (2, libc::MADV_POPULATE_WRITE), libc::ENOMEM).impose();
    let stunted = after_traffic();
    println!("a busy link holds {} KiB, or {} KiB if it cannot grow", grown >> 10, stunted >> 10);
    assert!(stunted <= (48 << 10) + 4 * rustix::param::page_size() && stunted < grown);
}

/// A connection to the echo's listener, from a dialler that does not mind whose it is.
fn knock(echo: &Echo) -> Socket {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    socket.connect(&SockAddr::unix(format!("\0ferrofab/{}/{}", provider(), echo.address)).unwrap()).unwrap();
    socket
}

pub fn another_user() {
    if !rustix::process::geteuid().is_root() {
        return println!("NOT RUN: only root can be two users");
    }
    let (ours, theirs) = (Echo::start(&[]), Echo::from(echo_command().env(UNPRIVILEGED, "1")));
    assert_cannot_share(&theirs, ErrorKind::Unauthorised, "another user");
    let become_user = |user| rustix::thread::set_thread_res_uid(Uid::ROOT, user, Uid::ROOT).unwrap();
    become_user(Uid::from_raw(65_533));
    assert_cannot_share(&ours, ErrorKind::Unauthorised, "another user");
    let from_another_user = knock(&ours);
    become_user(Uid::ROOT);
    process::die_with_parent();

    // The listener checks too, and does not wait for a greeting as it does with its own user.
    for mut refused in [from_another_user, knock(&theirs)] {
        refused.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(refused.read(&mut [0]).unwrap(), 0);
    }
    let mut admitted = knock(&ours);
    assert_works(&Route::open(&Host::open(&[]), &ours), "shm");
    admitted.set_nonblocking(true).unwrap();
    assert_eq!(admitted.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
}

/// From inside a container, its peer has no process id.
pub fn pid_namespaces() {
    if !is_isolated() {
        return;
    }
    let contained = |user: &[&str]| {
        let wrapper = [&["unshare", "--pid", "--kill-child"], user].concat();
        let mut command = peers::command(&wrapper, "echo", &[]);
        // SAFETY: it only makes a system call.
        unsafe {
            command.pre_exec(|| {
                process::die_with_parent();
                Ok(())
            })
        };
        Echo::from(command.arg(LARGE.to_string()))
    };
    assert_works(&Route::open(&Host::open(&[]), &contained(&[])), "shm");
    assert_works(&Route::open(&Host::open(&[]), &contained(&["--map-user=1000"])), "shm");

    // Every user that a container does not map shows as `nobody`, so its own `nobody` cannot tell who knocks.
    let nobody = contained(&["--map-user=65534"]);
    let mut refused = knock(&nobody);
    refused.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(refused.read(&mut [0]).unwrap(), 0);
}

/// The suite's cases for long messages and for windows, between two processes that cannot read each other's memory.
pub fn suite() {
    const CASES: &str = "large_msg,truncation,unexpected_msg,sweep,stuck_cancel,stuck_sender,rma_read_write,rma_order,\
        rma_refused,rma_stopped_owner,rma_close_during_writes,atomic_words,atomic_mixed";
    if !is_isolated() {
        return;
    }
    for contained in [false, true] {
        let side = |place: &[&str]| {
            let mut command = Command::new(if contained { "unshare" } else { "env" });
            command
                .args(["--pid", "--kill-child"].iter().filter(|_| contained))
                .arg(env!("CARGO_BIN_EXE_fabtest"));
            command.args(["run", "--exact", CASES, "--timeout", "60", "-s", "127.0.0.1"]).args(place);
            if !contained {
                Refusal::of(libc::SYS_process_vm_readv, libc::EPERM).impose_on(&mut command);
            }
            command
        };
        let mut server =
            side(&["--server", "-B", "0"]).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut notes = BufReader::new(server.stderr.take().unwrap()).lines();
        let banner = notes.next().unwrap().unwrap();
        let client = side(&[banner.rsplit(' ').next().unwrap()]).output().unwrap();
        let said = String::from_utf8_lossy(&client.stdout);
        assert!(client.status.success() && said.contains(" 0 failed, 0 skipped"), "{client:?}");
        assert!(server.wait().unwrap().success());
    }
}
