//! The transport on a real device, without the engine. With no device, these tests fail.

mod connecting;
mod discovery;
mod failure;
mod network;
mod node;
mod one_sided;
mod resources;
mod stream;
