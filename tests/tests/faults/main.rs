//! Real faults under real traffic, of which no connection may notice anything.

mod api;
mod attention;
mod capacity;
mod churn;
mod crowd;
mod datagrams;
mod expiry;
mod failover;
mod fallback;
mod flood;
mod gateway;
mod handover;
mod limits;
mod others;
mod restarts;
mod setup;
mod upgrade;
mod versions;
mod wide;
