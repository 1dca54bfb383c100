//! The agent and the commands of `nodeport`.

pub mod allocation;
pub mod check;
pub mod cli;
pub mod commands;
pub mod manifest;
pub mod output;
pub mod ports;
pub mod sockets;
