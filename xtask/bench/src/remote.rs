//! The second host. It dials the leader and is told which trials to serve, never which programs to run.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xtask::process::quote;
use xtask::{command, workspace};

use crate::host::{self, Helper, Host, Server};
use crate::machine::Machine;
use crate::tools::{Side, Tools};
use crate::trial::{Provider, Trial};

const LONGEST_MESSAGE: u64 = 16 << 10;

/// How long a caller may take to say who it is.
const GREETING_TIME: Duration = Duration::from_secs(5);

/// Tells the second host where the leader is, and tells the leader that it is the host that was asked.
#[derive(Clone)]
pub struct Ticket {
    leader: SocketAddr,
    secret: String,
}

impl std::str::FromStr for Ticket {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = |(secret, leader): (&str, &str)| {
            Some(Self { leader: leader.parse().ok()?, secret: secret.into() })
        };
        text.trim().split_once('@').and_then(read).ok_or("copy it whole from what the leader printed")
    }
}

#[derive(Serialize, Deserialize)]
enum Request {
    Start(Trial),
    Finish,
    Done,
}

/// Lines of JSON.
struct Channel(BufReader<TcpStream>);

impl Channel {
    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        Ok(self.0.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
    }

    fn receive<T: DeserializeOwned>(&mut self, within: Duration) -> Result<T> {
        self.0.get_ref().set_read_timeout(Some(within))?;
        let mut line = String::new();
        match self
            .0
            .by_ref()
            .take(LONGEST_MESSAGE)
            .read_line(&mut line)
            .context("the other host is silent")?
        {
            0 => bail!("the other host has stopped"),
            _ => serde_json::from_str(&line).context("the other host runs another version"),
        }
    }
}

/// The leader's handle on the second host.
pub struct Remote {
    channel: Channel,
    ssh: Option<Helper>,
}

impl Remote {
    /// Waits on `address` for the second host, which `ssh` or the user starts.
    pub fn invite(
        provider: Provider,
        address: IpAddr,
        ssh: Option<&str>,
        core: usize,
    ) -> Result<(Self, Machine)> {
        let listener =
            TcpListener::bind((address, 0)).with_context(|| format!("cannot listen on {address}"))?;
        let secret = format!("{:016x}", u64::from_ne_bytes(ferrofab_os::random()?));
        let ticket = quote(format!("{secret}@{}", listener.local_addr()?));
        let line = format!("cargo xtask bench {} --cores {core},{core} --follow {ticket}", provider.name());
        let mut ssh = ssh.map(|destination| start_over_ssh(destination, &line)).transpose()?;
        if ssh.is_none() {
            eprintln!("On the other host, in a checkout of the same revision, run:\n\n    {line}\n");
        }
        listener.set_nonblocking(true)?;
        loop {
            match listener.accept() {
                Ok((stream, from)) => match greet(stream, &secret) {
                    Some((channel, machine)) => return Ok((Self { channel, ssh }, machine)),
                    None => eprintln!("Ignored {from}, which does not have this run's ticket."),
                },
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    std::thread::sleep(Duration::from_millis(50))
                }
                Err(error) => return Err(error.into()),
            }
            if let Some(status) = ssh.as_mut().and_then(|ssh| ssh.0.try_wait().ok()?) {
                bail!("ssh ended before the other host joined ({status})");
            }
        }
    }

    fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        self.channel.send(&request)?;
        let answer: Result<T, String> = self.channel.receive(2 * host::LIMIT)?;
        answer.map_err(|why| anyhow!("on the other host: {why:?}"))
    }
}

fn greet(stream: TcpStream, secret: &str) -> Option<(Channel, Machine)> {
    let mut channel = Channel::new(stream).ok()?;
    let (given, machine): (String, Machine) = channel.receive(GREETING_TIME).ok()?;
    (given == secret).then_some((channel, machine))
}

/// `destination` is `HOST`, or `HOST:FOLDER` if the checkout there has another path.
fn start_over_ssh(destination: &str, line: &str) -> Result<Helper> {
    let here = workspace::root().to_string_lossy();
    let (host, folder) = destination.split_once(':').unwrap_or((destination, &here));
    // ssh starts in the home folder. Only a login shell has cargo on its path.
    let script = format!("cd {} && {line}", quote(folder.strip_prefix("~/").unwrap_or(folder)));
    let mut ssh = command!("ssh", "--", host, format!("bash -lc {}", quote(script)));
    Ok(Helper(ssh.stdin(Stdio::null()).spawn().context("cannot start ssh")?))
}

impl Server for Remote {
    fn start(&mut self, trial: Trial) -> Result<SocketAddr> {
        let port = self.ask(Request::Start(trial))?;
        Ok(SocketAddr::new(self.channel.0.get_ref().peer_addr()?.ip(), port))
    }

    fn finish(&mut self) -> Result<()> {
        self.ask(Request::Finish)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        if let (Ok(()), Some(ssh)) = (self.ask(Request::Done), &mut self.ssh) {
            let _ = ssh.0.wait();
        }
    }
}

/// Serves the leader's trials until it is done.
pub fn follow(ticket: &Ticket, tools: &Tools, core: usize) -> Result<()> {
    let machine = Machine::describe(tools)?;
    let stream =
        TcpStream::connect(ticket.leader).with_context(|| format!("cannot reach {}", ticket.leader))?;
    let mut host = Host::new(tools, Side { address: stream.local_addr()?.ip(), core });
    let mut channel = Channel::new(stream)?;
    channel.send(&(&ticket.secret, machine))?;
    let words = |error: anyhow::Error| format!("{error:#}");
    loop {
        match channel.receive(2 * host::LIMIT)? {
            Request::Start(trial) => channel.send(&host.start(trial).map(|at| at.port()).map_err(words))?,
            Request::Finish => channel.send(&host.finish().map_err(words))?,
            Request::Done => return channel.send(&Ok::<(), String>(())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_holder_of_the_ticket_joins() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let joins = |greeting: &str| {
            TcpStream::connect(listener.local_addr().unwrap())
                .unwrap()
                .write_all(greeting.as_bytes())
                .unwrap();
            greet(listener.accept().unwrap().0, "right").is_some()
        };
        let greeting = "[\"right\", {\"description\": \"a host\", \"emulated\": false}]\n";
        assert!(joins(greeting));
        assert!(!joins(&greeting.replace("right", "wrong")));
        assert!(!joins("GET / HTTP/1.1\r\n"));
        assert!(!joins(""));
    }

    #[test]
    fn a_ticket_holds_an_address_of_either_family() {
        assert_eq!("ab@[::1]:7\r\n".parse::<Ticket>().unwrap().leader.port(), 7);
        assert_eq!("ab@127.0.0.1:7".parse::<Ticket>().unwrap().secret, "ab");
        assert!("127.0.0.1:7".parse::<Ticket>().is_err());
    }
}
