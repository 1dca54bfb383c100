//! What a Service means. Each scenario is written once, and runs against both of our modes and both
//! of kube-proxy's. Where they differ on purpose, it asserts both sides of `Case::is_ours`.

mod affinity;
mod conditions;
mod eligibility;
mod hand_over;
mod health_check;
mod hints;
mod inside_callers;
mod refusal;
mod removal;
mod slices;
mod traffic_policy;
