//! The packet at TC. It is written through helpers, which know about offloaded checksums; a program
//! that wrote in place would also have the kernel unshare every cloned packet that it sees.

use core::ptr;

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_INGRESS, BPF_F_RECOMPUTE_CSUM, bpf_adj_room_mode::BPF_ADJ_ROOM_MAC,
        bpf_hdr_start_off::BPF_HDR_START_NET,
    },
    helpers::*,
    programs::TcContext,
};

use super::{ETHERNET, context_field};
use crate::scratch::Gateway;

const PACKET_HOST: u32 = 0;
const PACKET_OTHERHOST: u32 = 3;

#[derive(Clone, Copy)]
pub struct Skb(pub(super) *mut __sk_buff);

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

    #[inline(always)]
    pub fn load_from_network_header<T>(self, into: &mut T) -> bool {
        let (into, size) = (ptr::from_mut(into).cast(), size_of::<T>() as u32);
        // SAFETY: the helper writes the size of `T`, into `T`.
        unsafe { bpf_skb_load_bytes_relative(self.0.cast(), 0, into, size, BPF_HDR_START_NET) == 0 }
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
    pub fn patch_checksum(self, offset: u32, delta: u16, flags: u32) -> bool {
        // SAFETY: the helper takes no pointer but the context.
        unsafe { bpf_l4_csum_replace(self.0, offset, 0, delta.into(), flags.into()) == 0 }
    }

    /// Corrects the sum of the whole packet, where the device has supplied one.
    #[inline(always)]
    pub fn add_to_sum(self, delta: u16) {
        // SAFETY: the helper takes no pointer but the context.
        unsafe { bpf_csum_update(self.0, delta.into()) };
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

    /// A bridge's port says so of frames for the bridge, too.
    #[inline(always)]
    pub fn is_for_another_host(self) -> bool {
        context_field!(self.0, pkt_type) == PACKET_OTHERHOST
    }

    #[inline(always)]
    pub fn tc_index(self) -> u32 {
        context_field!(self.0, tc_index)
    }

    #[inline(always)]
    pub fn set_tc_index(self, index: u32) {
        // SAFETY: the kernel's context is valid for the whole run.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(index) }
    }

    #[inline(always)]
    pub fn priority(self) -> u32 {
        context_field!(self.0, priority)
    }

    /// Inlined, two such writes would share an address, which the verifier forbids for a context.
    #[inline(never)]
    pub fn set_priority(self, priority: u32) {
        // SAFETY: the kernel's context is valid for the whole run, and TC may write this field.
        unsafe { (&raw mut (*self.0).priority).write_volatile(priority) };
    }

    #[inline(always)]
    pub fn mark(self) -> u32 {
        context_field!(self.0, mark)
    }

    #[inline(never)]
    pub fn set_mark(self, mark: u32) {
        // SAFETY: as for `set_priority`.
        unsafe { (&raw mut (*self.0).mark).write_volatile(mark) };
    }

    #[inline(always)]
    pub fn add_link_header(self) -> bool {
        let ethertype = context_field!(self.0, protocol) as u16;
        // SAFETY: the helper takes no pointer but the context.
        let has_room = unsafe { bpf_skb_change_head(self.0, ETHERNET, 0) == 0 };
        has_room && self.store(ETHERNET - 2, &ethertype)
    }

    /// Adds or removes bytes just behind the link header.
    #[inline(always)]
    pub fn adjust_room(self, bytes: i32, flags: u64) -> bool {
        // SAFETY: the helper takes no pointer but the context.
        unsafe { bpf_skb_adjust_room(self.0, bytes, BPF_ADJ_ROOM_MAC, flags) == 0 }
    }

    /// The copy comes in by that device once the stack has dealt with this packet.
    #[inline(always)]
    pub fn receive_copy(self, ifindex: u32) -> bool {
        // SAFETY: the helper takes no pointer but the context.
        unsafe { bpf_clone_redirect(self.0, ifindex, BPF_F_INGRESS.into()) == 0 }
    }

    #[inline(always)]
    pub fn address_to_this_host(self) {
        // SAFETY: the helper takes no pointer but the context.
        unsafe { bpf_skb_change_type(self.0, PACKET_HOST) };
    }
}

/// Each returns the program's return value.
#[inline(always)]
pub fn redirect(ifindex: u32) -> i32 {
    // SAFETY: the helper takes no pointers.
    unsafe { bpf_redirect(ifindex, 0) as i32 }
}

/// On a device with no link header, the kernel first removes whatever precedes the network header.
#[inline(always)]
pub fn receive_again(ifindex: u32) -> i32 {
    // SAFETY: the helper takes no pointers.
    unsafe { bpf_redirect(ifindex, BPF_F_INGRESS.into()) as i32 }
}

/// The kernel replaces the link header with the gateway's.
#[inline(always)]
pub fn redirect_to_gateway(ifindex: u32, gateway: &Gateway) -> i32 {
    let parameters = ptr::from_ref(gateway).cast_mut().cast();
    // SAFETY: `Gateway` has the layout of the helper's parameters, which it only reads.
    unsafe { bpf_redirect_neigh(ifindex, parameters, size_of::<Gateway>() as i32, 0) as i32 }
}

/// The kernel finds a route by that device, gives it to the packet, and replaces the link header.
#[inline(always)]
pub fn redirect_by_route(ifindex: u32) -> i32 {
    // SAFETY: the helper takes null for no gateway.
    unsafe { bpf_redirect_neigh(ifindex, ptr::null_mut(), 0, 0) as i32 }
}
