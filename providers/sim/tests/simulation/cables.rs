//! Runs whose links are bonds, and the resets and dead cables that those must outlive.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use ferrofab_core::Hints;

use crate::run::{Run, TIMEOUT};

#[derive(Debug)]
pub struct Cables {
    count: u8,
    pub replay_buffer: usize,
    /// Links have all the time to resume that they need, so no reset excuses anything.
    patient: bool,
    unplugged: BTreeSet<(usize, u8)>,
    /// Since when something has been cut off without a break, if a first cable has been among that.
    since: Option<Duration>,
}

impl Cables {
    pub fn new(rng: &mut Rng, hints: &mut Hints) -> Self {
        let (count, replay_buffer) = (rng.u8(1..=3), [256, 1000, 20_000, 8 << 20][rng.usize(..4)]);
        let timeout =
            ["100000s", "100000s", "100000s", "1s", if count > 1 { "0s" } else { "40s" }][rng.usize(..5)];
        let rails = ["", "sim0,sim1", "sim2,sim0,sim1"][usize::from(count) - 1];
        *hints = hints
            .clone()
            .set("resume_timeout", timeout)
            .set("rails", rails)
            .set("replay_buffer", replay_buffer);
        Self { count, replay_buffer, patient: timeout == "100000s", unplugged: BTreeSet::new(), since: None }
    }
}

impl Run {
    fn sever_all(&mut self) {
        let hosts = self.hosts.len();
        self.ledger.severed.extend((0..hosts).flat_map(|one| (one..hosts).map(move |other| [one, other])));
        self.ledger.any_fault = true;
    }

    /// Perhaps resets, unplugs or plugs in a cable.
    pub fn meddle(&mut self) {
        let Some(cables) = &mut self.cables else { return };
        let (host, cable) = (self.rng.usize(..self.hosts.len()), self.rng.u8(..cables.count));
        let patient = cables.patient;
        match self.rng.u8(..64) {
            0..4 => {
                note!(self, "host {host} resets cable {cable}");
                self.hosts[host].reset(cable);
                self.counts.add("resets", 1);
                // A MSG connection that is still being made has no link to resume.
                let unmade = self.ledger.lives.iter().filter(|life| !life.connected && cable == 0);
                for place in
                    Vec::from_iter(unmade.flat_map(|life| Some([life.place, life.partner?])).flatten())
                {
                    self.ledger.disturb(place);
                }
            }
            4 => {
                note!(self, "host {host} unplugs cable {cable}");
                self.hosts[host].unplug(cable);
                cables.unplugged.insert((host, cable));
                let earliest = self.partitions.values().copied().chain([self.network.now()]).min();
                cables.since = cables.since.or(earliest.filter(|_| cable == 0));
            }
            5..8 => {
                note!(self, "host {host} plugs in cable {cable}");
                self.hosts[host].plug(cable);
                cables.unplugged.remove(&(host, cable));
                return;
            }
            8 => return self.advance(Duration::from_millis(300)),
            _ => return,
        }
        if !patient {
            self.sever_all();
        }
    }

    /// Links are made by the first cable, so a dial can time out on it.
    pub fn notice_cables(&mut self) {
        let Some(cables) = &mut self.cables else { return };
        let overdue = cables.since.is_some_and(|since| self.network.now() >= since + TIMEOUT);
        if self.partitions.is_empty() && cables.unplugged.iter().all(|(_, cable)| *cable != 0) {
            cables.since = None;
        }
        if overdue {
            self.sever_all();
        }
    }

    /// The first cables are plugged in again. Any other may stay dead for a patient run's calm.
    pub fn mend_cables(&mut self) {
        let Some(cables) = &mut self.cables else { return };
        let all = !cables.patient || self.rng.bool();
        let (mended, left) =
            cables.unplugged.iter().partition::<BTreeSet<_>, _>(|(_, cable)| all || *cable == 0);
        cables.unplugged = left;
        mended.into_iter().for_each(|(host, cable): (usize, u8)| self.hosts[host].plug(cable));
    }
}
