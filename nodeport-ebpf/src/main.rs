//! The XDP and TC programs. `pipeline` is the way in; docs/architecture.md has the reasoning.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod clock;
mod conntrack;
mod counters;
mod decision;
mod exposed_tunnel;
mod fast_path;
mod hook;
mod maps;
mod nat;
mod packet;
mod pipeline;
mod relevance;
mod routing;
mod scratch;
mod service;
mod shared;
mod slow_path;
mod trace;

use aya_ebpf::{
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};

use crate::{
    hook::{ETHERNET, Hook, skb::Skb, tc::Tc, xdp::Xdp},
    scratch::User,
};

#[xdp(frags)]
pub fn nodeport_xdp(context: XdpContext) -> u32 {
    pipeline::run::<_, true>(Xdp::new(&context)).unwrap_or(Xdp::NEXT) as u32
}

/// For kernels before 5.18, where a frame is one buffer.
#[xdp]
pub fn nodeport_xdp_1(context: XdpContext) -> u32 {
    pipeline::process(Xdp::new(&context)) as u32
}

#[classifier]
pub fn nodeport_in(context: TcContext) -> i32 {
    let hook = Tc::<false, ETHERNET>::new(&context);
    nat::reroute::finish(hook).unwrap_or_else(|| pipeline::process(hook))
}

#[classifier]
pub fn nodeport_out(context: TcContext) -> i32 {
    pipeline::process(Tc::<true, ETHERNET>::new(&context))
}

/// For devices with no link header, such as tun, WireGuard and IPIP.
#[classifier]
pub fn nodeport_in_l3(context: TcContext) -> i32 {
    let hook = Tc::<false, 0>::new(&context);
    exposed_tunnel::strip_outer_header(hook).unwrap_or_else(|| pipeline::process(hook))
}

#[classifier]
pub fn nodeport_out_l3(context: TcContext) -> i32 {
    pipeline::process(Tc::<true, 0>::new(&context))
}

/// Never attached. The agent runs it on a frame that holds a flow's key, so that the check and the
/// removal are not two system calls with a reused tuple between them. The flow goes if it has been idle
/// for too long, or if a further byte is not zero. Returns 1 if it is gone.
#[classifier]
pub fn nodeport_expire(context: TcContext) -> i32 {
    // SAFETY: this is the program's only call.
    let Some(scratch) = (unsafe { scratch::borrow(User::Agent) }) else {
        return 0;
    };
    let packet = &mut scratch.packet;
    clock::update(&mut packet.now, &mut scratch.jiffies);
    let (skb, mut is_forced) = (Skb::new(&context), 0_u8);
    skb.load(ETHERNET + size_of_val(&packet.tuple) as u32, &mut is_forced);
    let has_key = skb.load(ETHERNET, &mut packet.tuple);
    (has_key && conntrack::state::expire(packet, &mut scratch.connection, is_forced != 0)).into()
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
