//! The client's side of PMI-1's wire protocol: a line of `name=value` words each way.
//!
//! Slurm's `pmi2` plug-in speaks this version too.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use ferrofab::{Error, ErrorKind, Result};

use super::store::Store;

/// Launchers keep their values to 1 KiB.
const LONGEST_LINE: u64 = 4096;

pub struct Pmi {
    /// An inherited one is a Unix socket. This type's reads and writes suit any stream, and raise no `SIGPIPE`.
    socket: BufReader<TcpStream>,
    timeout: Duration,
    /// The name of the job's store.
    store: String,
    rank: u32,
    size: u32,
}

struct Reply(String);

impl Reply {
    fn find(&self, name: &str) -> Option<&str> {
        self.0.split_ascii_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    /// It leaves out any value, which may be the job key.
    fn refusal(&self, why: &str) -> Error {
        let shown = self.0.split("value=").next().unwrap_or_default().trim();
        Error::new(ErrorKind::Protocol, format!("the launcher's answer {shown:?} {why}"))
    }

    fn field<T: std::str::FromStr>(&self, name: &str) -> Result<T> {
        self.find(name)
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| self.refusal(&format!("has no {name}")))
    }
}

impl Pmi {
    /// On the socket that `PMI_FD` names.
    pub fn inherited(socket: TcpStream, rank: u32, size: u32, timeout: Duration) -> Result<Self> {
        Self { rank, size, ..Self::new(socket, timeout)? }.start()
    }

    /// On a connection to `PMI_PORT`, where the launcher tells the rank and the size.
    pub fn dialled(socket: TcpStream, id: u32, timeout: Duration) -> Result<Self> {
        let mut pmi = Self::new(socket, timeout)?;
        pmi.ask(&format!("initack pmiid={id}"), "initack")?;
        pmi.size = pmi.reply("set")?.field("size")?;
        pmi.rank = pmi.reply("set")?.field("rank")?;
        // The third is a debugging level.
        pmi.reply("set")?;
        pmi.start()
    }

    fn new(socket: TcpStream, timeout: Duration) -> Result<Self> {
        let limit = Some(timeout.max(Duration::from_millis(1)));
        (socket.set_nonblocking(false).and_then(|()| socket.set_read_timeout(limit)))
            .map_err(|error| Error::os("preparing the launcher's socket", error))?;
        Ok(Self { socket: BufReader::new(socket), timeout, store: String::new(), rank: 0, size: 0 })
    }

    fn start(mut self) -> Result<Self> {
        self.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        self.store = self.ask("get_my_kvsname", "my_kvsname")?.field("kvsname")?;
        Ok(self)
    }

    /// The command goes in one write, since Slurm takes one read for one command.
    fn ask(&mut self, command: &str, expected: &str) -> Result<Reply> {
        let written = self.socket.get_mut().write_all(format!("cmd={command}\n").as_bytes());
        written.map_err(|error| Error::os("writing to the launcher", error))?;
        self.reply(expected)
    }

    fn reply(&mut self, expected: &str) -> Result<Reply> {
        let mut line = Vec::new();
        let read = (&mut self.socket).take(LONGEST_LINE).read_until(b'\n', &mut line);
        let failure = |kind, why: &str| Err(Error::new(kind, format!("the launcher {why}")));
        match read {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return failure(ErrorKind::TimedOut, &format!("sent no {expected} in {:?}", self.timeout));
            }
            Err(error) => return Err(Error::os("reading from the launcher", error)),
            Ok(_) if line.ends_with(b"\n") => {}
            Ok(len) if len as u64 == LONGEST_LINE => {
                return failure(ErrorKind::Protocol, "sent too long a line");
            }
            Ok(_) => return failure(ErrorKind::PeerLost, "has closed its connection"),
        }
        let reply = Reply(String::from_utf8_lossy(&line).into_owned());
        match (reply.find("cmd") == Some(expected), reply.find("rc")) {
            (true, None | Some("0")) => Ok(reply),
            (true, Some(_)) => Err(reply.refusal("is a refusal")),
            (false, _) => Err(reply.refusal(&format!("is no {expected}"))),
        }
    }
}

impl Store for Pmi {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, name: &str, value: &str) -> Result<()> {
        self.ask(&format!("put kvsname={} key={name} value={value}", self.store), "put_result").map(drop)
    }

    fn get(&mut self, _: u32, name: &str) -> Result<String> {
        let reply = self.ask(&format!("get kvsname={} key={name}", self.store), "get_result");
        reply.map_err(|error| error.advise(format_args!("no rank may have shared {name}")))?.field("value")
    }

    fn barrier(&mut self) -> Result<()> {
        self.ask("barrier_in", "barrier_out").map(drop).map_err(|error| match error.kind() {
            ErrorKind::TimedOut => error.advise("some rank has not joined the job"),
            _ => error,
        })
    }

    fn finalize(&mut self) -> Result<()> {
        self.ask("finalize", "finalize_ack").map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    const WELCOME: &str = "cmd=response_to_init rc=0 pmi_version=1\ncmd=my_kvsname kvsname=job_7\n";

    /// A client whose launcher has said all of this already.
    fn client(script: &str) -> (Pmi, UnixStream) {
        let (ours, mut launcher) = UnixStream::pair().unwrap();
        launcher.write_all(format!("{WELCOME}{script}").as_bytes()).unwrap();
        (Pmi::inherited(OwnedFd::from(ours).into(), 1, 2, Duration::from_millis(20)).unwrap(), launcher)
    }

    #[test]
    fn a_value_is_found_among_other_words() {
        let (mut pmi, mut launcher) = client("cmd=get_result rc=0 msg=success value=a=b found=TRUE\r\n");
        assert_eq!(pmi.get(0, "name").unwrap(), "a=b");
        drop(pmi);
        let said = io::read_to_string(&mut launcher).unwrap();
        assert!(said.ends_with("\ncmd=get kvsname=job_7 key=name\n"), "{said}");
    }

    #[test]
    fn a_bad_answer_is_an_error_that_shows_no_secret_and_no_control_byte() {
        for (answer, cause) in [
            ("cmd=get_result rc=1 msg=\x1b[2J value=secret\n", "msg=\\u{1b}[2J\" is a refusal"),
            ("cmd=put_result rc=0\n", "is no get_result"),
            ("cmd=get_result rc=0\n", "has no value"),
            (&"x".repeat(10_000), "too long a line"),
        ] {
            let error = client(answer).0.get(0, "name").unwrap_err();
            assert!(error.message().contains(cause) && !error.message().contains("secret"), "{error}");
        }
    }

    #[test]
    fn a_launcher_that_is_silent_or_gone_ends_the_wait() {
        let (mut pmi, launcher) = client("");
        assert_eq!(pmi.barrier().unwrap_err().kind(), ErrorKind::TimedOut);
        launcher.shutdown(Shutdown::Write).unwrap();
        assert_eq!(pmi.barrier().unwrap_err().kind(), ErrorKind::PeerLost);
    }
}
