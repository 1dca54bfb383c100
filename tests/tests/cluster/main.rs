//! Tests that send real traffic through a lab. One binary, since each takes long to link.

#[macro_use]
mod harness;

mod clean_up;
mod forwarding;
mod inspection;
mod lab_options;
mod manifests;
mod port_reuse;
mod services;
mod uninstall;
