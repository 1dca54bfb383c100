//! A blocking client for the API server.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use ureq::{
    http::{Request, StatusCode},
    tls::{Certificate, RootCerts, TlsConfig},
};

use super::{Cluster, text};
use crate::{Namespace, wait::PATIENCE};

#[derive(Clone)]
pub struct Api {
    namespace: Namespace,
    address: SocketAddr,
    token: String,
    client: ureq::Agent,
}

impl Api {
    pub(super) fn new(
        namespace: &Namespace,
        address: SocketAddr,
        certificate: &[u8],
        token: &str,
    ) -> Result<Self> {
        #[expect(
            deprecated,
            reason = "post-quantum key exchange is no use inside the lab"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .root_certs(RootCerts::new_with_certs(&[Certificate::from_pem(
                certificate,
            )?]));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(PATIENCE));
        Ok(Self {
            namespace: namespace.clone(),
            address,
            token: token.to_owned(),
            client: config.build().into(),
        })
    }

    /// Returns the status and body, whatever they are. A PATCH is a server-side apply.
    pub fn request(
        &self,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(StatusCode, String)> {
        let content_type = match method {
            "PATCH" => "application/apply-patch+yaml",
            _ => "application/json",
        };
        let request = Request::builder()
            .method(method)
            .uri(format!("https://{}{path}", self.address))
            .header("Authorization", format!("Bearer {}", self.token))
            .header("Content-Type", content_type)
            .body(body.map(Value::to_string).unwrap_or_default())?;
        let exchange = || {
            let mut response = self.client.run(request)?;
            Ok((response.status(), response.body_mut().read_to_string()?))
        };
        self.namespace
            .enter(exchange)
            .with_context(|| format!("{method} {path}"))
    }

    /// As [`Self::request`], for one that should succeed and return an object.
    pub fn call(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value> {
        let (status, reply) = self.request(method, path, body)?;
        ensure!(status.is_success(), "{method} {path}: {status}: {reply}");
        Ok(serde_json::from_str(&reply)?)
    }

    pub fn get_object(&self, object: &Value) -> Result<Value> {
        self.call("GET", &path_of(object)?, None)
    }
}

impl Cluster for Api {
    fn apply_object(&self, object: &Value) -> Result<Value> {
        let apply = |part| {
            let path = format!("{}{part}?fieldManager=lab&force=true", path_of(object)?);
            self.call("PATCH", &path, Some(object))
        };
        let stored = apply("")?;
        match object.pointer("/status/loadBalancer/ingress") {
            Some(_) => apply("/status"),
            None => Ok(stored),
        }
    }

    fn delete_object(&self, object: &Value) -> Result<()> {
        self.call("DELETE", &path_of(object)?, None).map(drop)
    }
}

/// An object's URL path, for kinds whose plural only adds an s.
fn path_of(object: &Value) -> Result<String> {
    let version = text(object, "/apiVersion")?;
    let root = if version.contains('/') { "apis" } else { "api" };
    let scope = text(object, "/metadata/namespace")
        .map(|namespace| format!("/namespaces/{namespace}"))
        .unwrap_or_default();
    let kind = text(object, "/kind")?.to_lowercase();
    let name = text(object, "/metadata/name")?;
    Ok(format!("/{root}/{version}{scope}/{kind}s/{name}"))
}
