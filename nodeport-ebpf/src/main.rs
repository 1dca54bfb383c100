//! The XDP and TC programs. `pipeline` is the way in; docs/architecture.md has the reasoning.
#![no_std]
#![no_main]

mod admit;
mod backend;
mod checksum;
mod claim;
mod clock;
mod detour;
mod foreign;
mod fragment;
mod hook;
mod hop;
mod icmp;
mod interest;
mod maps;
mod parse;
mod pipeline;
mod plain;
mod report;
mod rewrite;
mod route;
mod sctp;
mod shortcut;
mod skb;
mod socket;
mod stamp;
mod tables;
mod tracking;
mod work;
mod xdp;

use aya_ebpf::{
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};

use crate::{
    hook::ETHERNET,
    skb::{Skb, Tc},
    xdp::Xdp,
};

#[xdp]
pub fn nodeport_xdp(context: XdpContext) -> u32 {
    pipeline::process(Xdp::new(&context)) as u32
}

#[classifier]
pub fn nodeport_in(context: TcContext) -> i32 {
    pipeline::process(Tc::<false, ETHERNET>::new(&context))
}

#[classifier]
pub fn nodeport_out(context: TcContext) -> i32 {
    pipeline::process(Tc::<true, ETHERNET>::new(&context))
}

/// For devices with no link header, such as tun, WireGuard and IPIP.
#[classifier]
pub fn nodeport_in_l3(context: TcContext) -> i32 {
    pipeline::process(Tc::<false, 0>::new(&context))
}

#[classifier]
pub fn nodeport_out_l3(context: TcContext) -> i32 {
    pipeline::process(Tc::<true, 0>::new(&context))
}

/// Never attached. The agent runs it on a frame that holds a flow's key, so that the check and the
/// removal are not two system calls with a reused tuple between them. Returns 1 if it removed the flow.
#[classifier]
pub fn nodeport_expire(context: TcContext) -> i32 {
    let Some(mut work) = work::Work::apart_from_packets() else {
        return 0;
    };
    let has_key = Skb::new(&context).load(ETHERNET, &mut work.packet.tuple);
    (has_key && tracking::expire(work)).into()
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Puts the name `char` among the BTF strings, for the build to give to `i8`.
#[unsafe(export_name = "char")]
#[expect(non_upper_case_globals, reason = "the name is what matters")]
static char: i8 = 1;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that could panic never loads.
    loop {}
}
