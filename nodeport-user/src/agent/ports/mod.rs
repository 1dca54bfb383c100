//! Brings the maps' ports and backends into line with the Services.

pub(crate) mod deferred;
mod encoding;
mod guards;
pub(crate) mod interest;
pub(crate) mod problems;
pub(crate) mod reconciler;
pub(crate) mod writer;
