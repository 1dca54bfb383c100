//! The ways in beside node ports, and who may use a way in.

mod addresses;
mod claims;
mod commands;
mod localhost;
mod source_ranges;
mod support;
