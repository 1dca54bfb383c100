//! The kernel's side: pinned maps, programs and links.

pub mod clock;
pub mod flow_table;
pub(crate) mod frontends;
pub(crate) mod host_route;
pub mod maps;
mod memlock;
pub(crate) mod offloads;
pub(crate) mod outcomes;
pub mod pins;
pub mod ports;
pub mod programs;
pub(crate) mod room;
pub(crate) mod route;
pub mod sys;
pub mod table;
pub mod text;
pub mod tracer;
pub mod usage;

#[doc(hidden)]
pub use crate::released::in_dataplane::*;
