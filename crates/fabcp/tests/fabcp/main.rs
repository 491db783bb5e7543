//! The `fabcp` program, on `FERROFAB_PROVIDER` or else on tcp and shm.

mod confinement;
mod copying;
mod failing;
mod relay;
mod resuming;
mod site;
mod trees;
mod versions;
