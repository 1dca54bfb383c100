//! The keys and values of the pinned maps, shared by the BPF programs and the agent.
//!
//! These types are a stored format: a change to the size or meaning of any of them needs a new
//! [`LAYOUT_VERSION`] and a migration.
#![no_std]

/// Declares map keys and values. In user space the derives also prove that there is no padding.
macro_rules! stored {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy)]
        #[cfg_attr(
            feature = "user",
            derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord),
            derive(zerocopy::IntoBytes, zerocopy::TryFromBytes, zerocopy::Immutable)
        )]
        $item
    )*};
}

mod clock;
mod flow;
mod frontend;
mod host_route;
pub mod interest;
mod network;
mod offload;
mod outcome;
mod reason;
mod room;
mod service;
mod settings;
mod trace;
mod tunnel;
mod tuple;

pub use clock::*;
pub use flow::*;
pub use frontend::*;
pub use host_route::*;
pub use network::*;
pub use offload::*;
pub use outcome::*;
pub use reason::*;
pub use room::*;
pub use service::*;
pub use settings::*;
pub use trace::*;
pub use tunnel::*;
pub use tuple::*;

/// The version of the pinned maps, kept as the only value of the `layout` map.
pub const LAYOUT_VERSION: u32 = 1;
