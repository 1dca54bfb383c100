//! What the agent and the commands both have to say: findings, and the agent's state.

pub(crate) mod collisions;
pub(crate) mod directory;
pub(crate) mod finding;
pub(crate) mod health;
pub(crate) mod host_sockets;
pub(crate) mod liveness;
pub(crate) mod state;
