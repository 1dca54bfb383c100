//! A client for commands that must answer quickly, even when the API server does not.

use std::{error::Error, time::Duration};

use anyhow::{Result, anyhow, bail};
use kube::{api::ListParams, core::Request};
use serde::{Deserialize, de::DeserializeOwned};

use super::login;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const PAGE_SIZE: u32 = 500;
const FORBIDDEN: u16 = 403;

#[derive(Clone)]
pub struct Cluster {
    pub client: kube::Client,
    server: String,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: PageMetadata,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct PageMetadata {
    #[serde(rename = "continue")]
    next: Option<String>,
}

impl Cluster {
    /// Sends nothing yet.
    pub fn new(mut config: kube::Config) -> Result<Self> {
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.default_retry = false;
        let server = address_of(&config);
        let client = login::client(config)?;
        Ok(Self { client, server })
    }

    /// The namespace that kubectl would use.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Lists a core resource into `T`, which names only the fields that it needs.
    pub async fn list<T: DeserializeOwned>(
        &self,
        resource: &str,
        namespace: Option<&str>,
        params: ListParams,
    ) -> Result<Vec<T>> {
        self.list_at(core_request(resource, namespace), params)
            .await
    }

    /// As [`Self::list`], for a resource of any group.
    pub async fn list_at<T: DeserializeOwned>(
        &self,
        request: Request,
        params: ListParams,
    ) -> Result<Vec<T>> {
        let mut params = params.limit(PAGE_SIZE);
        let mut items = Vec::new();
        loop {
            let reply = self
                .within_time(self.client.request(request.list(&params)?))
                .await?;
            let page: Page<T> = reply.map_err(|refusal| match refusal.code {
                FORBIDDEN => anyhow!(Forbidden(refusal.message)),
                _ => anyhow!(refusal.message),
            })?;
            items.extend(page.items.into_iter().flatten());
            params.continue_token = page.metadata.next.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(items);
            }
        }
    }

    /// The server's answer or refusal. An error means that there was neither.
    pub async fn within_time<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<Result<T, Box<kube::core::Status>>> {
        let cause = match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
            Ok(Ok(answer)) => return Ok(Ok(answer)),
            Ok(Err(kube::Error::Api(refusal))) => return Ok(Err(refusal)),
            Ok(Err(kube::Error::Service(error))) if error.is::<login::RefreshFailure>() => {
                bail!("{error}")
            }
            Ok(Err(error)) => cause_of(&error),
            Err(_) => format!("timed out after {} s", REQUEST_TIMEOUT.as_secs()),
        };
        bail!("no answer from the API server at {}: {cause}", self.server)
    }

    /// As [`Self::within_time`], where a refusal is an error too.
    pub(crate) async fn require<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        let reply = self.within_time(request).await?;
        reply.map_err(|refusal| anyhow!(refusal.message))
    }

    pub(crate) fn server(&self) -> &str {
        &self.server
    }

    /// Whether a list failed for want of rights, so that a narrower one is worth a try.
    pub fn is_forbidden(error: &anyhow::Error) -> bool {
        error.is::<Forbidden>()
    }
}

/// Without any password that the URL has.
pub(crate) fn address_of(config: &kube::Config) -> String {
    let (url, authority) = (
        config.cluster_url.to_string(),
        config.cluster_url.authority(),
    );
    match authority.and_then(|authority| authority.as_str().rsplit_once('@')) {
        Some((user, _)) => url.replacen(&format!("{user}@"), "", 1),
        None => url,
    }
}

/// The client's outer errors repeat each other, or say as little as "client error (Connect)".
pub(crate) fn cause_of(error: &(dyn Error + 'static)) -> String {
    let causes = || std::iter::successors(Some(error), |&error| error.source());
    // A status does not print its own code.
    let status = causes().find_map(|cause| cause.downcast_ref::<Box<kube::core::Status>>());
    match status {
        Some(status) => format!("{} (status {})", status.message.trim(), status.code),
        None => causes().last().unwrap_or(error).to_string(),
    }
}

#[derive(Debug)]
struct Forbidden(String);

impl std::fmt::Display for Forbidden {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Forbidden {}

pub(crate) fn core_request(resource: &str, namespace: Option<&str>) -> Request {
    Request::new(match namespace {
        Some(namespace) => format!("/api/v1/namespaces/{namespace}/{resource}"),
        None => format!("/api/v1/{resource}"),
    })
}

pub fn no_such_node(name: &str) -> anyhow::Error {
    anyhow!("the cluster has no Node named {name:?}; pass a --node-name from `kubectl get nodes`")
}
