//! Starting `fabtest`, and reading what it says.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread;

use serde_json::Value;

/// `fabtest` with the words of `line`, and none of the settings of whoever runs the tests.
pub fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fabtest"));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("FERROFAB_")) {
        command.env_remove(name);
    }
    command.args(line.split_whitespace()).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn run(line: &str) -> Ended {
    Running::start(&mut command(line)).wait()
}

/// A process that is killed if its test fails.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// A server on a free port of `host`, and its address.
    pub fn server(line: &str, host: &str) -> (Self, String) {
        let mut server = Self::start(&mut command(&format!("{line} -s {host} -B 0")));
        let note = first_line(server.0.stderr.as_mut().unwrap());
        let address =
            note.strip_prefix("fabtest: waiting for a client at ").unwrap_or_else(|| panic!("{note}"));
        (server, address.trim().to_owned())
    }

    /// Waits for the next line of its standard output.
    pub fn line(&mut self) -> String {
        first_line(self.0.stdout.as_mut().unwrap())
    }

    /// Waits until it has exited and every process that shares its output has too.
    pub fn wait(mut self) -> Ended {
        let (out, err) = (self.0.stdout.take(), self.0.stderr.take().unwrap());
        let err = thread::spawn(|| std::io::read_to_string(err).unwrap());
        let out = out.map(|out| std::io::read_to_string(out).unwrap()).unwrap_or_default();
        Ended { code: self.0.wait().unwrap().code(), out, err: err.join().unwrap() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Reads no further than the end of the line.
fn first_line(from: impl Read) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, from).read_line(&mut line).unwrap();
    line
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ended {
    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn said(self, text: &str) -> Self {
        assert!(self.out.contains(text) || self.err.contains(text), "no {text:?} in {self:#?}");
        self
    }

    /// Its standard output, every line of which must be JSON.
    pub fn objects(&self) -> Vec<Value> {
        self.out
            .lines()
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{self:#?}")))
            .collect()
    }

    /// One field of every line.
    pub fn column(&self, field: &str) -> Vec<Value> {
        self.objects().iter().map(|object| object[field].clone()).collect()
    }
}

/// Runs `line` as the client of a stand-in server, which answers `reply` and then only listens.
pub fn against(line: &str, reply: Vec<u8>) -> Ended {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!("{line} {}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let (mut client, _): (TcpStream, _) = listener.accept().unwrap();
        client.write_all(&reply).unwrap();
        let _ = std::io::copy(&mut client, &mut std::io::sink());
    });
    run(&line)
}

/// What a server of version 1 sends when its side of the first case fails.
pub fn failure_of_version_1(weight: &str, message: &str) -> Vec<u8> {
    let body = serde_json::json!({"Err": {"weight": weight, "message": message}}).to_string();
    [&b"fabtest\x01\x05"[..], &(body.len() as u32).to_le_bytes(), body.as_bytes()].concat()
}
