//! Where Services come from: a real control plane, or a folder of manifests.

mod api;
mod control_plane;
mod kube_proxy;
mod manifests;
mod service;

use anyhow::{Context, Result};
pub use api::Api;
pub use control_plane::{ApiServer, ControlPlane};
pub use kube_proxy::{KubeProxy, ProxyMode};
pub use manifests::Manifests;
use serde_json::{Value, json};
pub use service::{Endpoint, Service};

/// A store of Kubernetes objects that agents watch.
pub trait Cluster: Send + Sync {
    /// Creates or replaces an object, and returns it as stored.
    fn apply_object(&self, object: &Value) -> Result<Value>;

    fn delete_object(&self, object: &Value) -> Result<()>;

    /// Creates or replaces a Service and then its slices, as the slice controller would.
    fn apply(&self, service: &Service) -> Result<()> {
        let stored = self.apply_object(&service.object())?;
        let owners = json!([{
            "apiVersion": "v1",
            "kind": "Service",
            "name": service.name,
            "uid": stored["metadata"]["uid"],
            "controller": true,
        }]);
        service.slices().into_iter().try_for_each(|mut slice| {
            slice["metadata"]["ownerReferences"] = owners.clone();
            self.apply_object(&slice).map(drop)
        })
    }

    /// Deletes a Service and then its slices, as the garbage collector would.
    fn delete(&self, service: &Service) -> Result<()> {
        self.delete_object(&service.object())?;
        let slices = service.slices();
        slices
            .iter()
            .try_for_each(|slice| self.delete_object(slice))
    }
}

fn text<'a>(object: &'a Value, pointer: &str) -> Result<&'a str> {
    let field = object.pointer(pointer).and_then(Value::as_str);
    field.with_context(|| format!("no {pointer} in {object}"))
}
