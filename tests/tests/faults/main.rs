//! Real faults under real traffic, of which no connection may notice anything.

mod api;
mod capacity;
mod churn;
mod crowd;
#[path = "../wire/equipment/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the wire tests use all of it")]
mod equipment;
mod expiry;
mod fallback;
mod flood;
mod gateway;
mod handover;
mod limits;
mod restarts;
mod setup;
mod upgrade;
mod versions;
mod wide;
