//! The XDP hook: forwards plain packets of direct flows, and passes all else untouched to TC.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::{xdp_action, xdp_md},
    helpers::bpf_redirect,
    programs::XdpContext,
};
use nodeport_common::{Family, Flow, Side, Transmit, Verdict};

use crate::{
    checksum::{self, Delta},
    hook::{ETHERNET, Hook, context_field, family_of_ethertype},
    interest::Ends,
    parse::Parsed,
    rewrite::{self, TCP_CHECKSUM, UDP_CHECKSUM},
    work::{Packet, Work},
};

#[derive(Clone, Copy)]
pub struct Xdp(*mut xdp_md);

impl Xdp {
    #[inline(always)]
    pub fn new(context: &XdpContext) -> Self {
        Self(context.ctx)
    }

    #[inline(always)]
    fn translate_ipv4(self, packet: &Packet, flow: &Flow) -> Option<()> {
        let addresses = Delta::of_ipv4_addresses(&packet.tuple, &flow.to);
        self.translate_transport(ETHERNET + 20, packet, flow, addresses)?;
        let header = self.in_place::<[u32; 5]>(ETHERNET)?;
        header[2] = rewrite::ipv4_hop_word(packet.hop_word, addresses, true);
        header[3] = flow.to.source.0[3];
        header[4] = flow.to.destination.0[3];
        Some(())
    }

    #[inline(always)]
    fn translate_ipv6(self, packet: &Packet, flow: &Flow) -> Option<()> {
        let addresses = Delta::of_addresses(&packet.tuple, &flow.to);
        self.translate_transport(ETHERNET + 40, packet, flow, addresses)?;
        *self.in_place(ETHERNET + 24)? = flow.to.destination;
        *self.in_place(ETHERNET + 8)? = flow.to.source;
        *self.in_place(ETHERNET + 7)? = packet.hops_left - 1;
        Some(())
    }

    /// Reaches furthest into the frame, so if any write fails it is the first.
    #[inline(always)]
    fn translate_transport(
        self,
        offset: u32,
        packet: &Packet,
        flow: &Flow,
        addresses: Delta,
    ) -> Option<()> {
        let delta = addresses + Delta::of_word(packet.tuple.ports(), flow.to.ports());
        if packet.is_udp() {
            let field = self.in_place::<u16>(offset + UDP_CHECKSUM)?;
            *field = checksum::patch_udp(*field, delta);
        } else {
            let field = self.in_place::<u16>(offset + TCP_CHECKSUM)?;
            *field = checksum::patch(*field, delta);
        }
        *self.in_place(offset)? = flow.to.ports();
        Some(())
    }

    #[inline(always)]
    fn redirect(self, work: Work, flow: &Flow) -> Option<i32> {
        let ifindex = flow.hop.ifindex;
        match work.packet.is_ipv4() {
            true => self.translate_ipv4(&work.packet, flow)?,
            false => self.translate_ipv6(&work.packet, flow)?,
        }
        *self.in_place(0)? = flow.hop.link_addresses;
        if ifindex == work.arrival {
            return Some(xdp_action::XDP_TX as i32);
        }
        // SAFETY: the helper takes no pointers.
        Some(unsafe { bpf_redirect(ifindex, 0) } as i32)
    }
}

impl Hook for Xdp {
    const IS_XDP: bool = true;
    const SIDE: Side = Side::Ingress;
    const LINK_HEADER: u32 = ETHERNET;
    const NEXT: i32 = xdp_action::XDP_PASS as i32;
    /// TC comes to the same decision, and counts it.
    const DROP: i32 = Self::NEXT;

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        let start = context_field!(self.0, data);
        let end = context_field!(self.0, data_end);
        (start as usize, end as usize)
    }

    #[inline(always)]
    fn family(self) -> Option<Family> {
        family_of_ethertype(*self.in_place(ETHERNET - 2)?)
    }

    #[inline(always)]
    fn frame_length(self) -> u32 {
        let (start, end) = self.bounds();
        // Narrowing the pointers before subtracting them would be refused.
        core::hint::black_box(end - start) as u32
    }

    #[inline(always)]
    fn segment_size(self) -> u32 {
        0
    }

    #[inline(always)]
    fn ifindex(self) -> u32 {
        context_field!(self.0, ingress_ifindex)
    }

    #[inline(always)]
    fn arrival(self) -> u32 {
        self.ifindex()
    }

    #[inline(always)]
    fn parse_unusual(self, _: Work, _: Family) -> Parsed {
        Parsed::Foreign
    }

    #[inline(always)]
    fn is_translated(self, _: Ends) -> bool {
        false
    }

    #[inline(always)]
    fn forward(self, work: Work, flow: &Flow) -> (Verdict, i32) {
        if matches!(flow.hop.transmit, Transmit::Xdp)
            && let Some(action) = self.redirect(work, flow)
        {
            return (Verdict::Redirected, action);
        }
        (Verdict::Passed, Self::NEXT)
    }
}
