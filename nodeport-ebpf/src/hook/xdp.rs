//! The XDP hook.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::{xdp_action, xdp_md},
    helpers::{bpf_redirect, bpf_xdp_adjust_head},
    programs::XdpContext,
};
use nodeport_common::{Family, Side};

use super::{ETHERNET, Hook, context_field, family_of_ethertype, skb::Skb};

#[derive(Clone, Copy)]
pub struct Xdp(*mut xdp_md);

impl Xdp {
    #[inline(always)]
    pub fn new(context: &XdpContext) -> Self {
        Self(context.ctx)
    }

    #[inline(always)]
    pub fn write<T>(self, offset: u32, value: T) -> Option<()> {
        // SAFETY: the bytes are within the frame, which at XDP nobody else has.
        self.place(offset).map(|place| unsafe { *place = value })
    }

    /// Drops so many bytes from the start of the frame, or makes room there.
    #[inline(always)]
    pub fn move_start(self, bytes: i32) -> Option<()> {
        // SAFETY: the helper takes no pointer but the context.
        (unsafe { bpf_xdp_adjust_head(self.0, bytes) } == 0).then_some(())
    }

    /// Returns the program's return value.
    #[inline(always)]
    pub fn send(self, ifindex: u32) -> i32 {
        if ifindex == self.ifindex() {
            return xdp_action::XDP_TX as i32;
        }
        // SAFETY: the helper takes no pointers.
        unsafe { bpf_redirect(ifindex, 0) as i32 }
    }
}

impl Hook for Xdp {
    const IS_XDP: bool = true;
    const SIDE: Side = Side::Ingress;
    const LINK_HEADER: u32 = ETHERNET;
    const NEXT: i32 = xdp_action::XDP_PASS as i32;
    /// TC comes to the same decision, and counts it.
    const DROP: i32 = Self::NEXT;
    const DISCARD: i32 = xdp_action::XDP_DROP as i32;

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    #[inline(always)]
    fn skb(self) -> Option<Skb> {
        None
    }

    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        let start = context_field!(self.0, data);
        let end = context_field!(self.0, data_end);
        (start as usize, end as usize)
    }

    #[inline(always)]
    fn family(self) -> Option<Family> {
        family_of_ethertype(self.read(ETHERNET - 2)?)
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
}
