//! The agent and the commands of `nodeport`.
