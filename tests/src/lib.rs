//! A cluster in private namespaces.
//!
//! [`Lab`] is the whole of it: two nodes with pods, an outside client and a control plane. Its
//! layers also work alone: a [`Sandbox`] holds [`Namespace`]s, and a [`ControlPlane`], an
//! [`Agent`], a [`KubeProxy`] or a [`Server`] runs in any of them.
//!
//! Everything is held by this process's file descriptors or dies with it, so there is nothing to
//! clean up, however it ends.

pub mod address;
pub mod agent;
pub mod blockage;
pub mod churn;
pub mod differential;
pub mod image;
pub mod kubelet;
pub mod kubernetes;
pub mod lab;
pub mod ledger;
pub mod link;
pub mod namespace;
pub mod network;
mod pace;
pub mod pins;
pub mod process;
pub mod rig;
mod run;
pub mod sandbox;
pub mod setup;
pub mod soak;
pub mod standby;
pub mod terminal;
pub mod tools;
pub mod traffic;
mod tun;
pub mod wait;
pub mod wire;

pub use address::{Addresses, Family, Protocol, Subnet};
pub use agent::{Agent, Listing, Mode, Source};
pub use kubernetes::{
    Api, Cluster, ControlPlane, Endpoint, KubeProxy, Manifests, ProxyMode, Service,
};
pub use lab::{Feed, Lab, LabOptions};
pub use namespace::Namespace;
pub use network::{Access, Cni, Host, Network, NetworkOptions, Node, Pod, PodNetwork};
pub use process::{CommandExt, Process};
pub use run::Run;
pub use sandbox::Sandbox;
pub use setup::Setup;
pub use traffic::{Answer, Connection, Dial, Load, Outcome, Server, Target, fresh_source_port};
pub use wait::{eventually, wait_for_line};
