//! Who holds a port: the work behind `explain`, `audit` and `wait`.
//!
//! A `survey` gathers each `view` that is in reach, from the cluster and from nodes. `risks` turns
//! it into findings, which `explain` and `audit` present for one port or for all.

pub mod audit;
mod drift;
pub mod explain;
mod finding;
mod listeners;
mod node;
pub mod question;
mod risks;
pub mod survey;
mod view;
pub mod wait;
