//! From Services and EndpointSlices to what each port should do. Pure.

mod addresses;
pub(crate) mod catalog;
pub(crate) mod exposure;
pub(crate) mod lack;
pub(crate) mod objects;
pub(crate) mod selection;
pub(crate) mod selector;
