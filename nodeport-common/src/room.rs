//! How Services share the flow table.

use crate::MAX_FRONTENDS;

/// The cell of `flow_counts` and `flow_accounts` that stands for the whole table.
pub const TABLE_CELL: u32 = MAX_FRONTENDS;

stored! {
    /// Written by the agent, for each slot. A Service's flows are counted in the cell of its lowest slot.
    #[derive(Default)]
    #[repr(C)]
    pub struct FlowAccount {
        /// From this slot down to that one.
        pub distance: u32,
        /// What the last sweep found this cell's count to be short of.
        pub correction: i32,
    }
}
