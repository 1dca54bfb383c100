//! The TC hooks. They write through helpers, which know about offloaded checksums; a program that
//! wrote in place would also have the kernel unshare every cloned packet that it sees.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_RECOMPUTE_CSUM, TC_ACT_SHOT, TC_ACT_UNSPEC},
    helpers::*,
    programs::TcContext,
};
use nodeport_common::{Family, Flow, LOOPBACK_IFINDEX, Route, Side, Transmit, Verdict};

use crate::{
    checksum::Delta,
    fragment,
    hook::{ETHERNET, Hook, context_field, family_of_ethertype},
    hop::{self, Gateway},
    interest::Ends,
    parse::{self, Parsed},
    plain, rewrite, stamp,
    work::Work,
};

const VLAN_ID_MASK: u32 = 0xfff;
const PACKET_HOST: u32 = 0;

#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

/// Each write tells whether it succeeded.
impl Skb {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        Self(aya_ebpf::EbpfContext::as_ptr(context).cast())
    }

    #[inline(always)]
    pub fn load<T>(self, offset: u32, into: &mut T) -> bool {
        let into = ptr::from_mut(into).cast();
        // SAFETY: the helper writes the size of `T`, into `T`.
        unsafe { bpf_skb_load_bytes(self.0.cast(), offset, into, size_of::<T>() as u32) == 0 }
    }

    /// For bytes whose change a checksum field in the packet cancels.
    #[inline(always)]
    pub fn store<T>(self, offset: u32, value: &T) -> bool {
        self.store_with(offset, value, 0)
    }

    /// Also corrects the sum of the whole packet, where the device has supplied one.
    #[inline(always)]
    pub fn store_summed<T>(self, offset: u32, value: &T) -> bool {
        self.store_with(offset, value, BPF_F_RECOMPUTE_CSUM.into())
    }

    #[inline(always)]
    fn store_with<T>(self, offset: u32, value: &T, flags: u64) -> bool {
        let value = ptr::from_ref(value).cast();
        // SAFETY: the helper reads the size of `T`, from `T`.
        unsafe { bpf_skb_store_bytes(self.0, offset, value, size_of::<T>() as u32, flags) == 0 }
    }

    #[inline(always)]
    pub fn patch_checksum(self, offset: u32, delta: Delta, flags: u32) -> bool {
        // SAFETY: the helper takes no pointer but the context.
        unsafe { bpf_l4_csum_replace(self.0, offset, 0, delta.folded().into(), flags.into()) == 0 }
    }

    /// Corrects the sum of the whole packet, where the device has supplied one.
    #[inline(always)]
    pub fn add_to_sum(self, delta: Delta) {
        // SAFETY: the helper takes no pointer but the context.
        unsafe { bpf_csum_update(self.0, delta.folded().into()) };
    }

    #[inline(always)]
    pub fn hash(self) -> u32 {
        context_field!(self.0, hash)
    }

    #[inline(always)]
    pub fn set_hash(self, hash: u32) {
        // SAFETY: the helper takes no pointer but the context.
        unsafe { bpf_set_hash(self.0, hash) };
    }

    #[inline(always)]
    fn add_link_header(self) -> bool {
        let ethertype = context_field!(self.0, protocol) as u16;
        // SAFETY: the helper takes no pointer but the context.
        let has_room = unsafe { bpf_skb_change_head(self.0, ETHERNET, 0) == 0 };
        has_room && self.store(ETHERNET - 2, &ethertype)
    }

    #[inline(always)]
    fn redirect(self, work: Work, flow: &Flow) -> i32 {
        let ifindex = flow.hop.ifindex;
        let gateway = ptr::from_ref(&work.gateway).cast_mut().cast();
        // SAFETY: `Gateway` has the layout of the helper's parameters, which it only reads.
        let action = unsafe {
            match flow.hop.transmit {
                // A packet that has waited for its neighbour goes by the route that it carries, and
                // this one's leads to `lo`. With no gateway the helper replaces it.
                Transmit::Neighbour
                    if matches!(flow.route, Route::Loopback) && hop::is_unresolved(&flow.hop) =>
                {
                    bpf_redirect_neigh(ifindex, ptr::null_mut(), 0, 0)
                }
                Transmit::Neighbour => {
                    hop::note_probe(work, ifindex);
                    bpf_redirect_neigh(ifindex, gateway, size_of::<Gateway>() as i32, 0)
                }
                // With no gateway the helper attaches a local route, without which the stack would
                // take this host's own address for a martian source.
                Transmit::Host => {
                    bpf_skb_change_type(self.0, PACKET_HOST);
                    bpf_redirect_neigh(LOOPBACK_IFINDEX, ptr::null_mut(), 0, 0)
                }
                _ => bpf_redirect(ifindex, 0),
            }
        };
        action as i32
    }
}

#[derive(Clone, Copy)]
pub struct Tc<const EGRESS: bool, const LINK_HEADER: u32>(Skb);

impl<const EGRESS: bool, const LINK_HEADER: u32> Tc<EGRESS, LINK_HEADER> {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        Self(Skb::new(context))
    }
}

impl<const EGRESS: bool, const LINK_HEADER: u32> Hook for Tc<EGRESS, LINK_HEADER> {
    const IS_XDP: bool = false;
    const SIDE: Side = if EGRESS { Side::Egress } else { Side::Ingress };
    const LINK_HEADER: u32 = LINK_HEADER;
    const NEXT: i32 = TC_ACT_UNSPEC;
    const DROP: i32 = TC_ACT_SHOT;

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.0.0.cast()
    }

    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        let start = context_field!(self.0.0, data);
        let end = context_field!(self.0.0, data_end);
        (start as usize, end as usize)
    }

    #[inline(always)]
    fn family(self) -> Option<Family> {
        if context_field!(self.0.0, vlan_present) != 0
            && context_field!(self.0.0, vlan_tci) & VLAN_ID_MASK != 0
        {
            return None;
        }
        family_of_ethertype(context_field!(self.0.0, protocol) as u16)
    }

    #[inline(always)]
    fn frame_length(self) -> u32 {
        context_field!(self.0.0, len)
    }

    #[inline(always)]
    fn segment_size(self) -> u32 {
        context_field!(self.0.0, gso_size)
    }

    #[inline(always)]
    fn ifindex(self) -> u32 {
        context_field!(self.0.0, ifindex)
    }

    #[inline(always)]
    fn arrival(self) -> u32 {
        match EGRESS {
            true => context_field!(self.0.0, ingress_ifindex),
            false => self.ifindex(),
        }
    }

    #[inline(never)]
    fn parse_unusual(self, work: Work, family: Family) -> Parsed {
        match parse::parse(self, parse::Copied(self.0, work), work, family) {
            Parsed::Complete => fragment::complete::<Self>(work),
            _ => Parsed::Foreign,
        }
    }

    #[inline(always)]
    fn is_translated(self, ends: Ends) -> bool {
        stamp::is_done::<EGRESS>(self.0, ends)
    }

    #[inline(always)]
    fn forward(self, work: Work, flow: &Flow) -> (Verdict, i32) {
        let skb = self.0;
        let transmit = flow.hop.transmit;
        let is_redirected = !EGRESS && !matches!(transmit, Transmit::Continue | Transmit::Detour);
        let needs_link_header = is_redirected && !matches!(transmit, Transmit::Bare);
        let is_written =
            plain::translate(self, skb, work, flow, needs_link_header).unwrap_or_else(|| {
                rewrite::translate(skb, work, flow, LINK_HEADER)
                    && (!needs_link_header
                        || ((LINK_HEADER != 0 || skb.add_link_header())
                            && skb.store(0, &flow.hop.link_addresses)))
            });
        if !is_written {
            return (Verdict::Dropped, Self::DROP);
        }
        stamp::apply::<EGRESS>(skb, flow);
        match is_redirected {
            true => (Verdict::Redirected, skb.redirect(work, flow)),
            false => (Verdict::Translated, Self::NEXT),
        }
    }
}
