//! Answers on each Service's `healthCheckNodePort`, as kube-proxy does.

use std::{collections::BTreeMap, future::ready, net::Ipv6Addr};

use hyper::{
    StatusCode,
    header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS},
};
use tokio::sync::watch;

use super::http::{self, Response, Server};
use crate::services::catalog::HealthCheck;

#[derive(Default)]
pub struct HealthChecks {
    ports: BTreeMap<u16, Port>,
}

struct Port {
    check: watch::Sender<HealthCheck>,
    /// `None` while somebody else, usually kube-proxy, has the port.
    server: Option<Server>,
}

impl HealthChecks {
    pub fn set(&mut self, number: u16, check: Option<HealthCheck>) {
        match (check, self.ports.get(&number)) {
            (None, _) => drop(self.ports.remove(&number)),
            (Some(check), Some(port)) => drop(port.check.send_replace(check)),
            (Some(check), None) => {
                let check = watch::Sender::new(check);
                let server = serve(number, &check).inspect_err(|error| {
                    tracing::info!(
                        port = number,
                        "leaving the health check port to its holder, and retrying: {error}"
                    );
                });
                self.ports.insert(
                    number,
                    Port {
                        check,
                        server: server.ok(),
                    },
                );
            }
        }
    }

    pub fn retry(&mut self) {
        for (&number, port) in self
            .ports
            .iter_mut()
            .filter(|(_, port)| port.server.is_none())
        {
            port.server = serve(number, &port.check).ok();
        }
    }
}

fn serve(port: u16, check: &watch::Sender<HealthCheck>) -> std::io::Result<Server> {
    let listener = http::listen((Ipv6Addr::UNSPECIFIED, port).into())?;
    let check = check.subscribe();
    Ok(Server::start(listener, move |_| {
        ready(respond(&check.borrow()))
    }))
}

fn respond(check: &HealthCheck) -> Response {
    let (namespace, name) = check.service.parts();
    let body = serde_json::json!({
        "service": { "namespace": namespace, "name": name },
        "localEndpoints": check.local_endpoints,
        "serviceProxyHealthy": true,
    });
    let mut response = Response::new(format!("{body:#}").into());
    if check.local_endpoints == 0 {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    }
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(
        "x-load-balancing-endpoint-weight",
        check.local_endpoints.into(),
    );
    response
}
