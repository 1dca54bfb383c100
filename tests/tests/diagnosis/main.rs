//! The commands that answer "who holds this port?", run as a user runs them.

mod check;
mod check_offline;
mod fixture;
