//! Peers that are not async: an endpoint that moves only when it is told to, and a process.

use std::process::{Child, Command, Stdio};

use super::*;

pub struct Plain {
    pub endpoint: Arc<dyn ferrofab::Endpoint>,
    pub peers: Arc<dyn AddressVector>,
    pub queue: Arc<dyn CompletionQueue>,
    pub domain: Arc<dyn Domain>,
}

impl Plain {
    pub fn open(fabric: &Arc<dyn Fabric>) -> Self {
        let domain = fabric.domain().unwrap();
        let peers = domain.address_vector().unwrap();
        let queue = domain.completion_queue().unwrap();
        let endpoint = domain.endpoint(&EndpointConfig::rdm(&peers, &queue)).unwrap();
        Self { endpoint, peers, queue, domain }
    }

    /// Has `sender` make a link to it, and gives its name there.
    pub async fn link(&self, driver: &Driver, sender: &Endpoint, peers: &Arc<dyn AddressVector>) -> Peer {
        let peer = peers.insert(&self.endpoint.address().unwrap()).unwrap();
        self.endpoint.recv(Memory::empty(), &ANY()).unwrap();
        let mut sent = sender.send(Memory::empty(), &SendOptions::to(peer));
        while self.queue.next(Some(Duration::from_millis(1))).unwrap().is_none() {
            driver.turn().unwrap();
        }
        while future::poll_once(&mut sent).await.is_none() {
            self.domain.progress();
        }
        peer
    }

    pub fn next(&self) -> Completion {
        self.queue.next(Some(PATIENCE)).unwrap().expect("it hangs")
    }

    pub fn receive(&self) -> Completion {
        self.endpoint.recv(Vec::with_capacity(1024).into(), &ANY()).unwrap();
        self.next().success().unwrap()
    }
}

/// The running test, run again in a process of its own, where [`Process::role`] gives the words. Dropping it kills it.
pub struct Process(pub Child);

impl Process {
    const ROLE: &str = "AIO_TEST_ROLE";

    pub fn start(test: &str, words: &[&str]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", test, "--nocapture"]).env(Self::ROLE, words.join(" "));
        Self(command.stdout(Stdio::piped()).spawn().unwrap())
    }

    pub fn role() -> Option<Vec<String>> {
        Some(std::env::var(Self::ROLE).ok()?.split(' ').map(String::from).collect())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
