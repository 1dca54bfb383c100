//! The host's network: reading it, deciding what it means for the programs, and hooking its devices.

pub mod clsact;
pub mod follower;
pub mod hooks;
pub mod ipsec;
pub mod netlink;
pub mod options;
pub mod plan;
pub mod snapshot;
mod sources;
