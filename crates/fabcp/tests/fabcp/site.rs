//! A running server with its root, and a client's folder beside it.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs};

use ferrofab::Hints;
use ferrofab_services::stream::{Listener, Options, Stream};

/// Cargo's path to the program is absolute, so it holds in the guest too.
pub const FABCP: &str = env!("CARGO_BIN_EXE_fabcp");
pub const KEY: &str = "the tests' key";

/// It is killed when it is dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

impl Process {
    /// Its exit status, and what it said.
    pub fn finish(mut self) -> (Option<i32>, String) {
        let said = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        (self.0.wait().unwrap().code(), said)
    }
}

pub struct Site {
    pub server: Process,
    /// The program that clients run.
    pub client: PathBuf,
    pub provider: String,
    pub address: SocketAddr,
    pub root: PathBuf,
    pub here: PathBuf,
    folder: tempfile::TempDir,
}

pub const PLAINLY: &str = "exec \"$@\" --clients 3";

pub fn sites() -> impl Iterator<Item = Site> {
    sites_under(PLAINLY)
}

/// The server is started by a shell script, which has its command line in `"$@"`.
pub fn sites_under(script: &str) -> impl Iterator<Item = Site> {
    let names = env::var("FERROFAB_PROVIDER").unwrap_or("tcp shm".into());
    names
        .split(' ')
        .map(String::from)
        .collect::<Vec<_>>()
        .into_iter()
        .map(|provider| Site::open(provider, script))
}

fn serve(program: &Path, script: &str, provider: &str, folder: &Path) -> (Process, SocketAddr) {
    let hints = Hints::new().provider(provider);
    let offers =
        ferrofab::discover(&hints.clone().source("127.0.0.1")).or_else(|_| ferrofab::discover(&hints));
    let host = offers.unwrap()[0].address.socket().unwrap().ip().to_string();
    let mut serve = Command::new("sh");
    serve.args(["-c", script, "sh"]).arg(program).args(["serve", "--root", "root", "--key-file", "key"]);
    serve.args(["--port", "0", "--bind", &host, "-p", provider]).current_dir(folder);
    let mut server = Process(serve.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let line =
        BufReader::new(server.0.stdout.take().unwrap()).lines().next().expect("the server starts").unwrap();
    (server, line.rsplit(' ').next().unwrap().parse().unwrap())
}

impl Site {
    fn open(provider: String, script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [root, here] = ["root", "here"].map(|name| folder.path().join(name));
        fs::create_dir(&root).and(fs::create_dir(&here)).unwrap();
        fs::write(folder.path().join("key"), format!("{KEY}\r\n")).unwrap();
        let (server, address) = serve(FABCP.as_ref(), script, &provider, folder.path());
        Self { server, client: FABCP.into(), provider, address, root, here, folder }
    }

    /// Kills the server, and starts `program` in its place.
    pub fn restart(&mut self, program: impl AsRef<Path>, script: &str) {
        let (server, address) = serve(program.as_ref(), script, &self.provider, self.folder.path());
        self.server = server;
        self.address = address;
    }

    /// For a test that plays one side itself.
    pub fn options(&self) -> Options {
        Hints::new().provider(&self.provider).set("job_key", KEY).set("unexpected_bytes", "1MiB").into()
    }

    /// A listener beside the server, and its port.
    pub fn listen(&self) -> (Listener, u16) {
        let listener =
            Listener::bind(&SocketAddr::new(self.address.ip(), 0).to_string(), &self.options()).unwrap();
        let port = listener.address().socket().unwrap().port();
        (listener, port)
    }

    pub fn connect(&self) -> Stream {
        Stream::connect(&self.address.to_string(), &self.options()).unwrap()
    }

    /// The folders that a push or a pull goes from and to.
    pub fn ends(&self, push: bool) -> [PathBuf; 2] {
        if push { [&self.here, &self.root] } else { [&self.root, &self.here] }.map(PathBuf::clone)
    }

    /// Starts a client. A word that starts with `@` is a path on the server.
    pub fn start(&self, line: &str) -> Process {
        self.start_at(self.address.port(), line)
    }

    pub fn start_at(&self, port: u16, line: &str) -> Process {
        let mut client = Command::new(&self.client);
        for word in line.split(' ') {
            client.arg(
                word.strip_prefix('@').map_or(word.into(), |path| format!("{}:{path}", self.address.ip())),
            );
        }
        client.args(["--port", &port.to_string(), "-p", &self.provider.to_uppercase()]);
        client.env("FERROFAB_JOB_KEY", KEY).current_dir(&self.here);
        Process(client.stderr(Stdio::piped()).spawn().unwrap())
    }

    #[track_caller]
    pub fn copy(&self, line: &str) {
        assert_eq!(self.start(line).finish(), (Some(0), String::new()), "{line}");
    }

    #[track_caller]
    pub fn refuse(&self, line: &str, cause: &str) {
        let (status, said) = self.start(line).finish();
        assert!(status == Some(1) && said.contains(cause), "{line}: {status:?} {said}");
    }
}

pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).and_then(|()| fs::write(&path, bytes)).unwrap();
}

pub fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned())
        .collect();
    names.sort();
    names
}

pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// The command line that pushes or pulls `from` to `to`.
pub fn line(push: bool, flags: &str, from: &str, to: &str) -> String {
    if push { format!("{flags} {from} @{to}") } else { format!("{flags} @{from} {to}") }
}

/// Each entry's path, mode and time, and its contents or its target.
pub fn snapshot(top: &Path) -> Vec<(PathBuf, u32, SystemTime, Vec<u8>)> {
    let mut all = Vec::new();
    let mut rest = vec![top.to_owned()];
    while let Some(path) = rest.pop() {
        let metadata = fs::symlink_metadata(&path).unwrap();
        let contents = if metadata.is_dir() {
            rest.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            Vec::new()
        } else if metadata.is_symlink() {
            fs::read_link(&path).unwrap().into_os_string().into_vec()
        } else {
            fs::read(&path).unwrap()
        };
        all.push((
            path.strip_prefix(top).unwrap().into(),
            metadata.mode(),
            metadata.modified().unwrap(),
            contents,
        ));
    }
    all.sort();
    all
}

/// Writes `count` small files, spread over enough folders to take several rounds.
pub fn results(top: &Path, count: usize) {
    for number in 0..count {
        write(top.join(format!("{}/{}/{number}", number % 7, number % 10)), noise(number * 37 % 3000));
    }
}

pub fn until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}
