//! One thing that is wrong. Each command prints the fields that its JSON has.

use std::{
    fmt::{self, Display},
    net::IpAddr,
};

use serde::Serialize;

use crate::{config::ports::Dialled, text::printable};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Warning,
    Error,
}

impl Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Warning => "warning",
            Self::Error => "error",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub(crate) enum Kind {
    AgentSilent,
    Annotation,
    AutomaticBand,
    BandFull,
    Bypass,
    Collision,
    ContestedPort,
    Drift,
    Duplicate,
    Failing,
    ForwardDrop,
    ForwardingOff,
    Handover,
    HookMissing,
    HookShadowed,
    Host,
    HostNat,
    HostPort,
    HostRoute,
    HostSocket,
    Invalid,
    Leaked,
    Listen,
    Listener,
    NoAgent,
    NoSourcePort,
    NotReady,
    OutOfRange,
    PassedOver,
    Reserved,
    ReservedPort,
    RuleSkipped,
    Setup,
    Source,
    Stale,
    Surge,
    TableFull,
    Taken,
    Terminating,
    Unknown,
    WellKnownPort,
    WriteFailure,
    WrongType,
}

impl From<Kind> for &str {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::AgentSilent => "agent-silent",
            Kind::Annotation => "annotation",
            Kind::AutomaticBand => "automatic-band",
            Kind::BandFull => "band-full",
            Kind::Bypass => "bypass",
            Kind::Collision => "collision",
            Kind::ContestedPort => "contested-port",
            Kind::Drift => "drift",
            Kind::Duplicate => "duplicate",
            Kind::Failing => "failing",
            Kind::ForwardDrop => "forward-drop",
            Kind::ForwardingOff => "forwarding-off",
            Kind::Handover => "handover",
            Kind::HookMissing => "hook-missing",
            Kind::HookShadowed => "hook-shadowed",
            Kind::Host => "host",
            Kind::HostNat => "host-nat",
            Kind::HostPort => "host-port",
            Kind::HostRoute => "host-route",
            Kind::HostSocket => "host-socket",
            Kind::Invalid => "invalid",
            Kind::Leaked => "leaked",
            Kind::Listen => "listen",
            Kind::Listener => "listener",
            Kind::NoAgent => "no-agent",
            Kind::NoSourcePort => "no-source-port",
            Kind::NotReady => "not-ready",
            Kind::OutOfRange => "out-of-range",
            Kind::PassedOver => "passed-over",
            Kind::Reserved => "reserved",
            Kind::ReservedPort => "reserved-port",
            Kind::RuleSkipped => "rule-skipped",
            Kind::Setup => "setup",
            Kind::Source => "source",
            Kind::Stale => "stale",
            Kind::Surge => "surge",
            Kind::TableFull => "table-full",
            Kind::Taken => "taken",
            Kind::Terminating => "terminating",
            Kind::Unknown => "unknown",
            Kind::WellKnownPort => "well-known-port",
            Kind::WriteFailure => "write-failure",
            Kind::WrongType => "wrong-type",
        }
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str((*self).into())
    }
}

/// Serialises as in `explain` and `audit`.
#[derive(Clone, Serialize)]
pub(crate) struct Finding {
    pub severity: Severity,
    pub kind: Kind,
    pub port: Option<u16>,
    /// Where the port is a Service's own, at this address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    pub node: Option<String>,
    pub message: String,
    /// The next step, unless the message has it.
    pub next: String,
}

impl Finding {
    pub(crate) fn new(severity: Severity, kind: Kind, message: impl Into<String>) -> Self {
        Self {
            severity,
            kind,
            port: None,
            address: None,
            node: None,
            message: message.into(),
            next: String::new(),
        }
    }

    pub(crate) fn error(kind: Kind, message: impl Into<String>) -> Self {
        Self::new(Severity::Error, kind, message)
    }

    pub(crate) fn warning(kind: Kind, message: impl Into<String>) -> Self {
        Self::new(Severity::Warning, kind, message)
    }

    /// `predicate` completes "Port N ...".
    pub(crate) fn about(
        port: u16,
        severity: Severity,
        kind: Kind,
        predicate: impl Display,
        next: impl Into<String>,
    ) -> Self {
        Self::at(Dialled::of(port, None), severity, kind, predicate, next)
    }

    /// The same, of a port that may be at an address.
    pub(crate) fn at(
        dialled: Dialled,
        severity: Severity,
        kind: Kind,
        predicate: impl Display,
        next: impl Into<String>,
    ) -> Self {
        Self {
            port: Some(dialled.port),
            address: dialled.address,
            ..Self::new(severity, kind, format!("Port {dialled} {predicate}.")).then(next)
        }
    }

    pub(crate) fn then(self, next: impl Into<String>) -> Self {
        Self {
            next: next.into(),
            ..self
        }
    }

    pub(crate) fn on(self, node: Option<String>) -> Self {
        Self { node, ..self }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { severity, kind, .. } = self;
        writeln!(f, "{severity}: {} [{kind}]", printable(&self.message))?;
        writeln!(f, "  {}", printable(&self.next))
    }
}
