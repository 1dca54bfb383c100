//! What the agent and the commands tell an operator about a node.

mod collisions;
mod endpoints;
mod events;
mod flows;
mod logs;
mod preflight;
mod rig;
mod staleness;
mod status;
mod trace;
