//! Services: which packets open a flow, to which backend, and by which route.

pub mod admit;
mod affinity;
pub mod backend;
mod failover;
pub mod frontend;
pub mod guard;
pub mod handshake;
pub mod host_flow;
pub mod offload;
mod outcomes;
mod route;
