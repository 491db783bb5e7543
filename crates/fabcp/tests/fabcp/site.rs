//! A running server with its root, and a client's folder beside it.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use ferrofab::Hints;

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
    pub provider: String,
    pub address: SocketAddr,
    pub root: PathBuf,
    pub here: PathBuf,
    _folder: tempfile::TempDir,
}

pub fn sites() -> impl Iterator<Item = Site> {
    sites_under("exec \"$@\"")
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

impl Site {
    fn open(provider: String, script: &str) -> Self {
        let hints = Hints::new().provider(&provider);
        let offers =
            ferrofab::discover(&hints.clone().source("127.0.0.1")).or_else(|_| ferrofab::discover(&hints));
        let host = offers.unwrap()[0].address.socket().unwrap().ip().to_string();
        let folder = tempfile::tempdir().unwrap();
        let [root, here] = ["root", "here"].map(|name| folder.path().join(name));
        fs::create_dir(&root).and(fs::create_dir(&here)).unwrap();
        fs::write(folder.path().join("key"), format!("{KEY}\r\n")).unwrap();

        let mut serve = Command::new("sh");
        serve.args([
            "-c",
            script,
            "sh",
            FABCP,
            "serve",
            "--root",
            "root",
            "--key-file",
            "key",
            "--clients",
            "3",
        ]);
        serve.args(["--port", "0", "--bind", &host, "-p", &provider]).current_dir(&folder);
        let mut server = Process(serve.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
        let line = BufReader::new(server.0.stdout.take().unwrap())
            .lines()
            .next()
            .expect("the server starts")
            .unwrap();
        let address = line.rsplit(' ').next().unwrap().parse().unwrap();
        Self { server, provider, address, root, here, _folder: folder }
    }

    /// Starts a client. A word that starts with `@` is a path on the server.
    pub fn start(&self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Process {
        let mut client = Command::new(FABCP);
        for word in words {
            let remote = word.as_ref().to_str().and_then(|word| word.strip_prefix('@'));
            client.arg(remote.map_or(word.as_ref().into(), |path| {
                std::ffi::OsString::from(format!("{}:{path}", self.address.ip()))
            }));
        }
        client.args(["--port", &self.address.port().to_string(), "-p", &self.provider.to_uppercase()]);
        Process(
            client
                .env("FERROFAB_JOB_KEY", KEY)
                .current_dir(&self.here)
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    #[track_caller]
    pub fn copy(&self, line: &str) {
        assert_eq!(self.start(line.split(' ')).finish(), (Some(0), String::new()), "{line}");
    }

    #[track_caller]
    pub fn refuse(&self, line: &str, cause: &str) {
        let (status, said) = self.start(line.split(' ')).finish();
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
