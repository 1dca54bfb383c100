//! Why a packet that concerned us was not simply forwarded.

macro_rules! reasons {
    ($($variant:ident, $name:literal, $effect:ident, $meaning:literal;)*) => {
        stored! {
            /// Indexes the `reasons` map, so new ones go at the end.
            #[repr(u8)]
            pub enum Reason {
                None,
                $(#[doc = $meaning] $variant,)*
            }
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub const fn name(self) -> &'static str {
                match self {
                    Self::None => "none",
                    $(Self::$variant => $name,)*
                }
            }

            pub const fn meaning(self) -> &'static str {
                match self {
                    Self::None => "",
                    $(Self::$variant => $meaning,)*
                }
            }

            pub const fn effect(self) -> Effect {
                match self {
                    Self::None => Effect::Forwarded,
                    $(Self::$variant => Effect::$effect,)*
                }
            }
        }
    };
}

/// Entries of the `reasons` map, with room to grow within one layout.
pub const MAX_REASONS: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Dropped,
    Refused,
    /// Left to the host, unchanged.
    Passed,
    Forwarded,
}

reasons! {
    NoBackend, "no_backend", Refused, "the Service has no usable endpoint";
    NoLocalBackend, "no_local_backend", Dropped, "the policy is Local and every endpoint is on another node";
    Released, "released", Refused, "the Service was deleted less than a minute ago";
    TableFull, "table_full", Refused, "the Service has used up its share of the flow table";
    NoSourcePort, "no_source_port", Refused, "every source port to the backend is in use";
    NoSourceAddress, "no_source_address", Dropped, "the node has no address to reach the backend from";
    Martian, "martian", Dropped, "the source address cannot have come in by this device";
    Forged, "forged", Passed, "a packet of a tracked flow came from a workload that does not own its source";
    NoRoute, "no_route", Dropped, "the node has no route for its own packet, or for an ICMP error";
    TooBig, "too_big", Dropped, "the node's own packet is larger than the path to the backend allows";
    EarlyFragment, "early_fragment", Passed, "a fragment for this host came before its first fragment";
    SctpFragment, "sctp_fragment", Dropped, "the checksum of a fragmented SCTP packet cannot be corrected";
    Malformed, "malformed", Passed, "the IPv4 header checksum is wrong";
    RewriteFailed, "rewrite_failed", Dropped, "the kernel could not make the packet writable";
    Bypassed, "bypassed", Passed, "bypass is on";
    Stale, "stale", Passed, "the agent has been gone for longer than --stale-after";
    Ipsec, "ipsec", Passed, "an IPsec policy covers the backend of a flow from the node itself";
    IpsecStarted, "ipsec_started", Dropped, "an IPsec policy now covers a flow that was opened in clear";
    Detour, "detour", Forwarded, "a packet of a direct flow crossed the stack: too big, last hop, options or no route";
    DetourClash, "detour_clash", Dropped, "another flow holds the tuple that a packet needed to cross the stack";
    SourcePortChanged, "source_port_changed", Forwarded, "somebody else's flow to a backend got another source port, to keep clear of ours";
    Busy, "busy", Dropped, "the Service changed repeatedly while a backend was being chosen";
    NoReplyPort, "no_reply_port", Dropped, "no source port was free for a flow that could not be refused, as when it had crossed the stack";
    NoHostRoute, "no_host_route", Passed, "the flow needs the host route, and its nftables table is not in place";
    Untranslatable, "untranslatable", Dropped, "the host route's table has yet to learn the Service's backends";
    Superseded, "superseded", Dropped, "the flow's backend is gone, and conntrack has yet to forget it";
    Spoofed, "spoofed", Dropped, "a packet of a host-route flow came from a workload that does not own its source";
    HostNat, "host_nat", Passed, "one of the host's NAT rules comes before kube-proxy's, and may claim the port";
    SourcePortTaken, "source_port_taken", Dropped, "the backend already had a connection on the source port, so the client's next SYN gets another";
    Failover, "failover", Forwarded, "a SYN got no answer, and its repetition went to another backend";
    SourceRange, "source_range", Dropped, "the client is outside the port's source ranges";
    HiddenPort, "hidden_port", Dropped, "some port has source ranges, and this packet's port is hidden by a tiny fragment or by many extension headers";
    HostSocket, "host_socket", Passed, "the node itself listens on the port at this address, or reserves it";
}
