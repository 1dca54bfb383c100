//! What the cluster knows about a port: the range that node ports come from, the Services and pods
//! that claim it, and whether the allocator would hand it out.
//!
//! Each question is a method of [`Cluster`] that fails or answers "unknown" by itself, so that a
//! command can still report the others. Nothing here changes the cluster.

mod cluster;
mod host_ports;
mod owners;
mod probe;
mod range;

pub use cluster::Cluster;
pub use host_ports::HostPort;
pub use owners::{Origin, Owner, Owners, Role};
pub use probe::Probe;
pub use range::{KnownRange, PortRange, RangeFlag, RangeSource};
