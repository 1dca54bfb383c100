//! What the agent tells others: health, metrics, its state and Events.

pub(crate) mod directory;
pub(crate) mod endpoints;
pub(crate) mod events;
pub(crate) mod health;
pub(crate) mod http;
pub(crate) mod metrics;
pub(crate) mod observer;
pub(crate) mod state_socket;
