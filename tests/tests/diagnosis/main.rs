//! The commands that answer "who holds this port?", run as a user runs them.

mod admission;
mod agreement;
mod audit;
mod bare;
mod check;
mod check_offline;
mod explain;
mod explain_host;
mod fixture;
mod host_ports;
mod issuer;
mod login;
mod manual;
mod middlemen;
mod plugin;
mod policy;
mod reclaim;
mod terminal;
mod two_servers;
mod unread;
mod validation;
mod wait;
