//! What the chores share: running programs, installing packages, the workspace and the guest.

#![forbid(unsafe_code)]

pub mod apt;
pub mod conda;
pub mod history;
pub mod process;
pub mod published;
pub mod vm;
pub mod workspace;
