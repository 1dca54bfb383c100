//! Kubernetes' side: the API server, its objects, and the manifests that stand for them.

pub(crate) mod allocation;
pub(crate) mod client;
mod kubeconfig;
pub(crate) mod login;
pub(crate) mod manifest;
pub(crate) mod reclaim;
pub(crate) mod services;
