//! The provider on a real device, mostly without the engine. With no device, these tests fail.

mod cache;
mod connecting;
mod discovery;
mod engine;
mod failure;
mod network;
mod node;
mod one_sided;
mod quirks;
mod resources;
mod stream;
