//! Tracked flows. Each has two entries, one for each direction, and either can rebuild the other.

use crate::{Address, Protocol, Tick, Ticks, Timeouts, Tuple};

/// How long an entry is trusted before a packet takes the slow path again.
pub const RECHECK_PERIOD: Ticks = Ticks::from_secs(2);

/// How long a TCP flow is kept once one end has stopped answering, as by conntrack.
const UNANSWERED_TIMEOUT: Ticks = Ticks(Ticks::from_secs(300).0 - RECHECK_PERIOD.0);

/// Indexes of `flow_tables`. The previous table is there only while the table is being resized.
pub const CURRENT_TABLE: u32 = 0;
pub const PREVIOUS_TABLE: u32 = 1;

pub const TUPLE_WORDS: usize = size_of::<Tuple>() / 8;
pub const SHORTCUT_FLOW_WORDS: usize = core::mem::offset_of!(Flow, generation) / 8;
const _: () = assert!(size_of::<Shortcut>() == 128);

stored! {
    #[repr(u8)]
    pub enum Route {
        /// Both ends are translated at ingress, and the packet is redirected.
        Direct,
        /// The destination is translated at ingress, and restored in replies at egress. New
        /// flows have this route only on `lo`, or to be refused.
        Stack,
        /// As `Direct`, for a client that is the node itself.
        Loopback,
        /// The source is translated at egress, and restored in replies at ingress.
        Masquerade,
        /// Finishes, at egress, a packet of a direct flow that had to cross the stack.
        Detour,
        /// Not for this hook to translate. Only a [`Shortcut`] has this route; with a slot, it sums up a
        /// [`HostFlow`](crate::HostFlow).
        Foreign,
    }

    #[repr(u8)]
    pub enum Direction {
        Request,
        Reply,
    }

    /// What this direction has done so far.
    #[repr(u8)]
    pub enum State {
        Opening,
        /// The backend has answered, but the client has not yet shown that it heard.
        Answered,
        Established,
        Finished,
        Reset,
    }

    /// What this direction of a TCP flow sent when the slow path last saw it.
    #[repr(u8)]
    pub enum Sent {
        /// Nothing that needs an answer.
        Nothing,
        Data,
        Finish,
        /// A reset that is genuine only if much data was in flight.
        DoubtfulReset,
    }

    /// How a translated packet leaves the program.
    #[repr(u8)]
    pub enum Transmit {
        /// It goes on its way, up the stack or out of the device.
        Continue,
        /// Redirected with the cached MAC addresses, by XDP or TC.
        Xdp,
        /// The same, to a device that only TC can reach.
        Ethernet,
        /// Redirected to a device that has no link header.
        Bare,
        /// Redirected through the kernel's neighbour code.
        Neighbour,
        /// Handed to a socket of this host through `lo`.
        Host,
        /// It cannot be redirected, so the stack must route, split or reject it.
        Detour,
    }

    #[repr(C)]
    pub struct Hop {
        pub ifindex: u32,
        /// Destination and source MAC, as they start the frame.
        pub link_addresses: [u32; 3],
        /// The longest packet known to fit.
        pub mtu: u16,
        pub transmit: Transmit,
        /// The device is an IP tunnel, which takes its outer destination from the packet's route.
        pub needs_route: bool,
    }

    /// One direction of a flow, stored under the tuple that its packets arrive with.
    #[repr(C)]
    pub struct Flow {
        /// The translated tuple. Reversed, it is the key of the other direction, `side` included.
        pub to: Tuple,
        pub hop: Hop,
        /// The last visit to the slow path, which is also the last packet to within a recheck period.
        pub checked: Tick,
        /// The device that this direction's packets come in by.
        pub arrival: u32,
        /// The Service revision that last vouched for the backend.
        pub revision: u32,
        pub slot: u32,
        pub route: Route,
        pub direction: Direction,
        pub state: State,
        /// A stack flow whose source is also translated, by a `Masquerade` flow.
        pub masquerade: bool,
        /// The network generation that `hop` and `arrival` were checked in; zero if they were not.
        pub generation: u32,
        /// The last TCP acknowledgement or SCTP tag. Before that, the sequence to acknowledge.
        pub acknowledged: u32,
        pub created: Tick,
        pub closed: bool,
        /// The client is this node or one of its pods.
        pub internal: bool,
        pub sent: Sent,
        /// The first thing that came back was a reset or an ICMP error.
        pub was_refused: bool,
    }

    /// A busy flow's entry, copied to where it is cheaper to find. It fills two cache lines. These
    /// are plain words because two CPUs may have written parts of them.
    #[repr(C)]
    pub struct Shortcut {
        /// A [`Tuple`]. The last word is zero in a free shortcut.
        pub key: [u64; TUPLE_WORDS],
        /// A [`Flow`], up to its generation.
        pub flow: [u64; SHORTCUT_FLOW_WORDS],
        /// The generation, xor a hash of the words above: a mix of two writes is of no generation.
        pub seal: u32,
        /// Newer than the flow's own, and written back when the shortcut goes. Zero for none. For the
        /// route `Foreign` it counts packets instead.
        pub acknowledged: u32,
    }

    /// Somebody else's flow, stored under its reply tuple so that ours keep clear of it.
    #[repr(C)]
    pub struct ForeignFlow {
        pub seen: Tick,
        pub lifetime: Ticks,
    }

    #[repr(C)]
    pub struct DatagramKey {
        pub source: Address,
        pub destination: Address,
        pub id: u32,
        pub protocol: u32,
    }

    /// What a first fragment tells the later ones.
    #[repr(C)]
    pub struct Datagram {
        pub ports: u32,
        pub seen: Tick,
        pub detoured: bool,
        pub reserved: [u8; 3],
    }
}

impl Flow {
    /// Whether this direction is past the handshake.
    pub const fn is_confirmed(&self) -> bool {
        matches!(self.state, State::Established | State::Finished)
    }

    /// Whether this direction of a UDP flow has gone on after an answer, and for longer than a moment.
    const fn is_stream(&self) -> bool {
        matches!(
            (self.to.protocol, self.state),
            (Protocol::UDP, State::Established)
        ) && !self.checked.is_within(RECHECK_PERIOD, self.created)
    }

    /// The idle time that this direction's state allows.
    pub const fn timeout(&self, timeouts: &Timeouts) -> Ticks {
        let allowed = match self.route {
            Route::Masquerade => self.timeout_of_state(&Timeouts::NETFILTER),
            _ => self.timeout_of_state(timeouts),
        };
        Ticks(allowed.0 + RECHECK_PERIOD.0)
    }

    const fn timeout_of_state(&self, timeouts: &Timeouts) -> Ticks {
        match (self.to.protocol, self.state) {
            _ if self.closed => timeouts.closed,
            (Protocol::UDP, _) if self.is_stream() => timeouts.udp_established,
            (Protocol::UDP, _) => timeouts.udp_unconfirmed,
            (_, State::Established) => timeouts.established,
            (_, State::Finished) => timeouts.half_closed,
            _ => timeouts.opening,
        }
    }

    /// The same, if what it last sent has had no answer.
    pub const fn shortest_timeout(&self, timeouts: &Timeouts) -> Ticks {
        match self.sent {
            Sent::Nothing => self.timeout(timeouts),
            _ => shorter(self.timeout(timeouts), UNANSWERED_TIMEOUT),
        }
    }

    /// A direction's last packet came within a recheck period of its last check.
    pub const fn is_unanswered(&self, twin: &Self) -> bool {
        // Two CPUs may differ by a tick.
        const UNSEEN: Ticks = Ticks(RECHECK_PERIOD.0 + 2);
        match self.sent {
            Sent::Nothing => false,
            Sent::Data | Sent::Finish => !self.checked.is_within(UNSEEN, twin.checked),
            Sent::DoubtfulReset => true,
        }
    }

    pub const fn is_expired(&self, twin: &Self, timeouts: &Timeouts, now: Tick) -> bool {
        let last = match self.checked.is_within(Ticks(0), twin.checked) {
            true => twin.checked,
            false => self.checked,
        };
        let (own, other) = (self.timeout(timeouts), twin.timeout(timeouts));
        let allowed = match () {
            () if self.is_stream() => own,
            () if twin.is_stream() => other,
            () => shorter(own, other),
        };
        !now.is_within(allowed, last)
            || (!now.is_within(UNANSWERED_TIMEOUT, last)
                && (self.is_unanswered(twin) || twin.is_unanswered(self)))
    }
}

const fn shorter(one: Ticks, other: Ticks) -> Ticks {
    if one.0 < other.0 { one } else { other }
}
