//! What to do with a packet, and why.

use nodeport_common::Reason;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Action {
    Pass,
    Drop,
    /// Translate it by its flow's entry.
    Forward,
    /// It is leaving, and is to come in by `lo` instead.
    Divert,
}

/// An [`Action`] and a [`Reason`] in one word, since a BPF function can return no more.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Decision(u32);

impl Decision {
    pub const PASS: Self = Self::pass(Reason::None);
    pub const FORWARD: Self = Self::forward(Reason::None);
    pub const DIVERT: Self = Self::new(Action::Divert, Reason::None);

    const fn new(action: Action, reason: Reason) -> Self {
        Self(action as u32 | (reason as u32) << 8)
    }

    pub const fn pass(reason: Reason) -> Self {
        Self::new(Action::Pass, reason)
    }

    pub const fn drop(reason: Reason) -> Self {
        Self::new(Action::Drop, reason)
    }

    pub const fn forward(reason: Reason) -> Self {
        Self::new(Action::Forward, reason)
    }

    #[inline(always)]
    pub fn action(self) -> Action {
        // SAFETY: `new` put one there.
        unsafe { core::mem::transmute(self.0 as u8) }
    }

    #[inline(always)]
    pub fn reason(self) -> Reason {
        // SAFETY: `new` put one there.
        unsafe { core::mem::transmute((self.0 >> 8) as u8) }
    }

    #[inline(always)]
    pub fn forwards(self) -> bool {
        self.action() == Action::Forward
    }

    /// Whether XDP carries it out. It leaves other drops to TC, which has more to go by.
    #[inline(always)]
    pub fn is_final(self) -> bool {
        matches!(self.reason(), Reason::SourceRange | Reason::RewriteFailed)
    }

    #[inline(always)]
    pub fn has_reason(self) -> bool {
        !matches!(self.reason(), Reason::None)
    }

    /// The same, by way of map memory. The verifier then no longer knows it, and so checks what
    /// follows once, not for each decision that can lead there.
    #[inline(always)]
    pub fn blurred(self, room: &mut Self) -> Self {
        *room = self;
        // SAFETY: it is a reference.
        unsafe { core::ptr::from_mut(room).read_volatile() }
    }

    /// Keeps an earlier step's reason, unless this one has its own.
    #[inline(always)]
    pub fn after(self, earlier: Self) -> Self {
        match self.has_reason() {
            true => self,
            false => Self::new(self.action(), earlier.reason()),
        }
    }
}
