//! Which of a host's active ports comes first: the fastest, and among equal ones on its network the nearest, in turns.
//!
//! Ports of another network may not reach the first one's peers, so the ranks of a job never spread over those.

use std::cmp::Reverse;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::Device;

/// What launchers call a process's place among those of its job on its host.
const LOCAL_RANK: [&str; 4] =
    ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID", "PALS_LOCAL_RANKID"];

#[derive(Clone, Debug, Default, PartialEq)]
struct Merits {
    /// An Ethernet port with no address has probably not been set up at all.
    doubtful: bool,
    megabits: u32,
    network: (String, Option<[u8; 8]>),
    distance: u32,
}

/// Sorts the devices, which come in the order of their interfaces.
pub(crate) fn rank(devices: &mut Vec<Device>) {
    if devices.len() > 1 {
        let sys = Path::new("/sys");
        let nodes = own_nodes(sys, &sched_getaffinity(None).unwrap_or_default());
        let merits = Vec::from_iter(devices.iter().map(|device| merits(sys, device, &nodes)));
        *devices = order(&merits, turn()).into_iter().map(|index| devices[index].clone()).collect();
    }
}

fn order(merits: &[Merits], turn: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..merits.len());
    order.sort_by_key(|index| (merits[*index].doubtful, Reverse(merits[*index].megabits)));
    let first = &merits[order[0]];
    let is_alike = |index: &usize| Merits { distance: first.distance, ..merits[*index].clone() } == *first;
    let (mut alike, others): (Vec<_>, Vec<_>) = order.into_iter().partition(is_alike);
    alike.sort_by_key(|index| merits[*index].distance);
    let nearest = alike.partition_point(|index| merits[*index].distance == merits[alike[0]].distance);
    alike[..nearest].rotate_left(turn % nearest);
    [alike, others].concat()
}

fn turn() -> usize {
    LOCAL_RANK.iter().find_map(|name| std::env::var(name).ok()?.trim().parse().ok()).unwrap_or_else(|| {
        // Process ids often come in steps of two.
        let mut hasher = DefaultHasher::new();
        std::process::id().hash(&mut hasher);
        hasher.finish() as usize
    })
}

fn numbers(file: &Path) -> Vec<f64> {
    let text = fs::read_to_string(file).unwrap_or_default();
    text.split_whitespace().map_while(|word| word.parse().ok()).collect()
}

/// For each NUMA node in order, whether this thread may run on it.
fn own_nodes(sys: &Path, allowed: &CpuSet) -> Vec<bool> {
    let folder = sys.join("devices/system/node");
    let names = fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut nodes =
        Vec::from_iter(names.filter_map(|name| name.to_str()?.strip_prefix("node")?.parse::<u32>().ok()));
    nodes.sort_unstable();
    let processors = || (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu));
    nodes
        .iter()
        .map(|node| processors().any(|cpu| folder.join(format!("node{node}/cpu{cpu}")).exists()))
        .collect()
}

/// The sum over those nodes, or zero for a device that is on none.
fn distance(sys: &Path, name: &str, own_nodes: &[bool]) -> u32 {
    let node = numbers(&sys.join(format!("class/infiniband/{name}/device/numa_node"))).pop().unwrap_or(-1.0);
    let distances = numbers(&sys.join(format!("devices/system/node/node{node}/distance")));
    distances.iter().zip(own_nodes).filter(|(_, own)| **own).map(|(distance, _)| *distance as u32).sum()
}

fn merits(sys: &Path, device: &Device, own_nodes: &[bool]) -> Merits {
    let Device { name, port, .. } = device;
    let gigabits =
        numbers(&sys.join(format!("class/infiniband/{name}/ports/{port}/rate"))).pop().unwrap_or(0.0);
    let subnet = device.gid.first_chunk().copied().filter(|_| device.connects_over_tcp());
    // Without their own addresses, nothing tells which ports reach each other on Ethernet, or under the default prefix.
    let alone =
        device.connects_over_tcp() && (device.state.lid == 0 || device.gid.starts_with(&[0xfe, 0x80]));
    Merits {
        doubtful: device.bare && device.state.lid == 0,
        megabits: (gigabits * 1000.0) as u32,
        network: (if alone { format!("{name}/{port}") } else { device.interface.network.clone() }, subnet),
        distance: distance(sys, name, own_nodes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(gigabits: u32, network: &str, distance: u32) -> Merits {
        Merits { megabits: gigabits * 1000, network: (network.into(), None), distance, doubtful: false }
    }

    #[test]
    fn speed_comes_first_and_ranks_share_the_nearest_ports_of_one_network() {
        let unplanned = Merits { doubtful: true, ..port(400, "c", 10) };
        let ports = [
            port(25, "m", 10),
            unplanned,
            port(200, "a", 32),
            port(200, "b", 10),
            port(200, "a", 10),
            port(200, "a", 10),
        ];
        assert_eq!(order(&ports, 0), [4, 5, 2, 3, 0, 1]);
        assert_eq!(order(&ports, 3), [5, 4, 2, 3, 0, 1]);
    }

    #[test]
    fn distance_is_from_the_nodes_that_the_thread_may_run_on() {
        let sys = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("devices/system/node/node0/cpu0", ""),
            ("devices/system/node/node0/distance", "10 32\n"),
            ("devices/system/node/node2/cpu1", ""),
            ("devices/system/node/node2/distance", "32 10\n"),
            ("class/infiniband/far/device/numa_node", "0\n"),
            ("class/infiniband/near/device/numa_node", "2\n"),
            ("class/infiniband/soft/device/numa_node", "-1\n"),
        ] {
            let file = sys.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let mut allowed = CpuSet::new();
        for (cpu, expected) in [(1, [32, 10, 0]), (0, [42, 42, 0])] {
            allowed.set(cpu);
            let nodes = own_nodes(sys.path(), &allowed);
            assert_eq!(["far", "near", "soft"].map(|name| distance(sys.path(), name, &nodes)), expected);
        }
    }
}
