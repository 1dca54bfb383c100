//! What the agent and the commands tell an operator about a node.

mod agreement;
mod bugreport;
mod collisions;
mod endpoints;
mod events;
mod failing;
mod failing_services;
mod flows;
mod listing;
mod logs;
mod preflight;
mod staleness;
mod status;
mod support;
mod terminal;
mod trace;
