//! Answers on each Service's `healthCheckNodePort`, as kube-proxy does.

use std::{collections::BTreeMap, future::ready, net::Ipv6Addr, time::Duration};

use futures::future::join_all;
use hyper::{
    StatusCode,
    header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::http::{self, Response, Server};
use crate::services::catalog::HealthCheck;

/// For handshakes that were under way to reach the queue, and be accepted.
const HANDSHAKE: Duration = Duration::from_millis(200);
const LAST_ANSWERS: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct HealthChecks {
    ports: BTreeMap<u16, Port>,
    is_open: bool,
}

struct Port {
    check: watch::Sender<HealthCheck>,
    /// `None` while somebody else, usually kube-proxy, has the port.
    server: Option<Server>,
    has_been_refused: bool,
}

impl HealthChecks {
    pub fn set(&mut self, number: u16, check: Option<HealthCheck>) {
        match (check, self.ports.get(&number)) {
            (None, _) => drop(self.ports.remove(&number)),
            (Some(check), Some(port)) => drop(port.check.send_replace(check)),
            (Some(check), None) => {
                let mut port = Port {
                    check: watch::Sender::new(check),
                    server: None,
                    has_been_refused: false,
                };
                if self.is_open {
                    port.listen(number);
                }
                self.ports.insert(number, port);
            }
        }
    }

    /// Not before the programs have loaded: an agent that gives up would take the other one's
    /// health checks with it.
    pub fn open(&mut self) {
        self.is_open = true;
        self.retry();
    }

    pub fn retry(&mut self) {
        for (&number, port) in &mut self.ports {
            if self.is_open && port.server.is_none() {
                port.listen(number);
            }
        }
    }

    /// For a standby that leaves: returns the ports to the other agent, and answers those who
    /// have already connected.
    pub async fn hand_back(mut self) {
        let servers = self
            .ports
            .values_mut()
            .filter_map(|port| port.server.take());
        let servers: Vec<_> = servers.filter(|server| server.give_way().is_ok()).collect();
        if !servers.is_empty() {
            sleep(HANDSHAKE).await;
        }
        drop(servers);
        let answered = join_all(self.ports.values().map(|port| port.check.closed()));
        let _ = timeout(LAST_ANSWERS, answered).await;
    }
}

impl Port {
    fn listen(&mut self, number: u16) {
        match serve(number, &self.check) {
            Ok(server) => self.server = Some(server),
            Err(_) if self.has_been_refused => {}
            Err(error) => {
                self.has_been_refused = true;
                tracing::info!(
                    port = number,
                    "leaving the health check port to its holder, and retrying: {error}"
                );
            }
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
