//! The agent and the commands of `nodeport`.

pub mod agent;
pub mod allocation;
pub mod check;
pub mod cli;
pub mod collisions;
pub mod commands;
pub mod dataplane;
pub mod diagnosis;
pub mod firewall;
pub mod forwarding;
pub mod host;
pub mod manifest;
pub mod output;
pub mod plugin;
pub mod ports;
pub mod preflight;
pub mod services;
pub mod sockets;
pub mod source;
pub mod status;
