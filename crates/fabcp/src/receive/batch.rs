//! The three steps that make a batch durable: sync the files, name them, and sync their folders.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};

use super::attributes::Attributes;
use super::folder::Folder;
use super::staging::{Staged, put_link};
use super::sync;
use crate::place::sync_folder;

const UNSYNCED: &str = "cannot sync it";
const UNPLACED: &str = "cannot put it in place";

/// A name in a folder of the destination. An empty one stands for the folder itself.
#[derive(Clone)]
pub struct Spot {
    pub folder: Arc<Folder>,
    pub name: OsString,
}

impl Spot {
    pub fn path(&self) -> PathBuf {
        if self.name.is_empty() { self.folder.path() } else { self.folder.path().join(&self.name) }
    }
}

pub enum Work {
    /// It is whole, checked and has its attributes.
    File(Staged),
    Link(Vec<u8>, Attributes),
    /// All that goes in the folder came before this.
    Leave(Option<Attributes>),
    /// It only keeps its turn among the outcomes.
    Failed(anyhow::Error),
}

pub struct Job {
    pub spot: Spot,
    pub work: Work,
}

pub struct Outcome {
    pub is_folder: bool,
    pub failure: Option<(Spot, anyhow::Error)>,
}

fn sync_files(jobs: &mut [Job]) {
    let mut indices = Vec::new();
    let mut files = Vec::new();
    for (index, job) in jobs.iter().enumerate() {
        if let Work::File(staged) = &job.work {
            indices.push(index);
            files.push((job.spot.folder.device, &*staged.file));
        }
    }
    for (index, error) in sync::all(&files, File::sync_all) {
        jobs[indices[index]].work = Work::Failed(anyhow!(error).context(UNSYNCED));
    }
}

fn put_in_place(spot: &Spot, work: Work) -> Result<()> {
    match work {
        Work::File(staged) => staged.put_in_place(&spot.name).context(UNPLACED),
        Work::Link(target, attributes) => {
            put_link(&spot.folder.file, &spot.name, &target, attributes).context(UNPLACED)
        }
        Work::Leave(attributes) => attributes.map_or(Ok(()), |it| it.set(&spot.folder.file)),
        Work::Failed(error) => Err(error),
    }
}

fn sync_folders(placed: &mut [(Spot, Result<()>)]) {
    let mut indices = HashMap::new();
    let mut folders = Vec::new();
    for folder in
        placed.iter().filter(|(_, result)| result.is_ok()).flat_map(|(spot, _)| spot.folder.to_sync())
    {
        indices.entry(std::ptr::from_ref(folder)).or_insert_with(|| {
            folders.push((folder.device, &*folder.file));
            folders.len() - 1
        });
    }
    let failures = sync::all(&folders, sync_folder);
    for (spot, result) in placed.iter_mut().filter(|(_, result)| result.is_ok()) {
        let failure =
            spot.folder.to_sync().find_map(|it| failures.get(indices.get(&std::ptr::from_ref(it))?));
        match failure {
            Some(error) => *result = Err(anyhow!("cannot sync its folder: {error}")),
            None => spot.folder.anchor(),
        }
    }
}

/// Gives an outcome for each job, in order. It names nothing more once the batch is not `wanted`.
pub fn commit(mut jobs: Vec<Job>, wanted: impl Fn() -> bool) -> Vec<Outcome> {
    sync_files(&mut jobs);
    let mut placed = Vec::with_capacity(jobs.len());
    for Job { spot, work } in jobs.into_iter().take_while(|_| wanted()) {
        let result = put_in_place(&spot, work);
        placed.push((spot, result));
    }
    sync_folders(&mut placed);
    let outcome = |(spot, result): (Spot, Result<()>)| Outcome {
        is_folder: spot.name.is_empty(),
        failure: result.err().map(|error| (spot, error)),
    };
    placed.into_iter().map(outcome).collect()
}
