//! From Services and EndpointSlices to map entries. All but `writer` and `interest` is pure.

pub mod catalog;
pub mod interest;
pub mod objects;
pub mod selection;
pub mod selector;
pub mod writer;
