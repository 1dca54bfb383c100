//! The programs' own NAT: source ports, and writing translations into packets.

pub mod abort;
pub mod clash;
pub mod detour;
mod encapsulate;
mod icmp;
mod plain;
pub mod reroute;
mod rewrite;
pub mod sample;
mod sctp;
pub mod snat;
pub mod stamp;
pub mod tag;
mod tc;
mod tc_tunnel;
mod xdp;

use nodeport_common::{Flow, Verdict};

use crate::{
    hook::Hook,
    scratch::{Gateway, Headers, Packet},
};

pub trait Translate: Hook {
    /// Translates the packet and sends it on. Returns what was done, and the program's return value.
    fn translate(
        self,
        packet: &Packet,
        flow: &Flow,
        gateway: &Gateway,
        room: &mut Headers,
    ) -> (Verdict, i32);
}
