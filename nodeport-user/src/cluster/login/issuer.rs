//! Trades a refresh token for new tokens at an OIDC issuer.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::{
    Request, StatusCode, Uri,
    header::{AUTHORIZATION, CONTENT_TYPE},
    http::request::Builder,
};
use kube::{Client, config::Kubeconfig};
use serde_json::{Value, json};

use super::oidc::{ID_TOKEN, REFRESH_TOKEN, Settings};

/// Less than a command gives the API server, so that it names the right one.
const TIMEOUT: Duration = Duration::from_secs(8);

/// Returns the settings that change.
pub(super) async fn refresh(settings: &Settings) -> Result<Settings> {
    let issuer = Issuer(settings);
    let url = issuer.required("idp-issuer-url")?;
    let reply = tokio::time::timeout(TIMEOUT, issuer.ask_for_tokens(url)).await;
    let reply = reply.map_err(|_| anyhow!("{url} did not answer in {TIMEOUT:?}"))??;
    ensure!(reply["id_token"].is_string(), "{url} sent no ID token");
    let tokens = [(ID_TOKEN, "id_token"), (REFRESH_TOKEN, "refresh_token")].into_iter();
    Ok(tokens
        .filter_map(|(key, field)| Some((key.to_owned(), reply[field].as_str()?.to_owned())))
        .filter(|(_, token)| !token.is_empty())
        .collect())
}

struct Issuer<'a>(&'a Settings);

impl Issuer<'_> {
    fn optional(&self, key: &str) -> Option<&str> {
        let value = self.0.get(key).map(String::as_str);
        value.filter(|value| !value.is_empty())
    }

    fn required(&self, key: &str) -> Result<&str> {
        (self.optional(key)).with_context(|| format!("the kubeconfig has no {key}; log in again"))
    }

    async fn ask_for_tokens(&self, url: &str) -> Result<Value> {
        let grant = [
            ("grant_type", "refresh_token"),
            ("refresh_token", self.required(REFRESH_TOKEN)?),
        ];
        let (id, secret) = (self.required("client-id")?, self.optional("client-secret"));
        let endpoint = self.token_endpoint(url).await?;
        let post = || {
            Request::builder()
                .method("POST")
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        };
        // Issuers differ in where they take the client's name and secret.
        let mut outcome = None;
        if let Some(secret) = secret {
            let basic = BASE64_STANDARD.encode(format!("{}:{}", escape(id), escape(secret)));
            let request = post().header(AUTHORIZATION, format!("Basic {basic}"));
            outcome = Some(self.send(&endpoint, request, form(grant)).await?);
        }
        let fields = (grant.into_iter().chain([("client_id", id)]))
            .chain(secret.map(|secret| ("client_secret", secret)));
        let (status, reply) = match outcome {
            Some((status, reply)) if status.is_success() || reply["error"] == "invalid_grant" => {
                (status, reply)
            }
            _ => self.send(&endpoint, post(), form(fields)).await?,
        };
        if status.is_success() {
            return Ok(reply);
        }
        let words = ["error", "error_description"].map(|field| reply[field].as_str());
        let words: Vec<_> = words.into_iter().flatten().collect();
        let advice = if status.is_client_error() {
            "log in again"
        } else {
            "try again later"
        };
        bail!("{url} answered {status} ({}); {advice}", words.join(": "))
    }

    async fn token_endpoint(&self, url: &str) -> Result<String> {
        let url = url.trim_end_matches('/');
        let discovery = format!("{url}/.well-known/openid-configuration");
        let (status, reply) = (self.send(&discovery, Request::builder(), String::new())).await?;
        let endpoint = reply["token_endpoint"].as_str().map(str::to_owned);
        endpoint.with_context(|| format!("{discovery} names no token endpoint ({status})"))
    }

    async fn send(&self, url: &str, request: Builder, body: String) -> Result<(StatusCode, Value)> {
        let exchange = async {
            let url: Uri = url.parse()?;
            let path = url.path_and_query().map_or("/", |path| path.as_str());
            let request = request.uri(path).body(body.into_bytes().into())?;
            let response = self.client(&url)?.send(request).await?;
            let status = response.status();
            let body = response.into_body().collect_bytes().await?;
            anyhow::Ok((status, serde_json::from_slice(&body).unwrap_or_default()))
        };
        (exchange.await).map_err(|error| anyhow!("cannot ask {url}: {}", error.root_cause()))
    }

    /// Described as a cluster, the issuer gets kube's handling of certificates and proxies.
    fn client(&self, url: &Uri) -> Result<Client> {
        let (scheme, host) = (url.scheme().zip(url.authority())).context("it is not a URL")?;
        let description: Kubeconfig = serde_json::from_value(json!({
            "current-context": "issuer",
            "contexts": [{"name": "issuer", "context": {"cluster": "issuer"}}],
            "clusters": [{"name": "issuer", "cluster": {
                "server": format!("{scheme}://{host}"),
                "certificate-authority": self.optional("idp-certificate-authority"),
                "certificate-authority-data": self.optional("idp-certificate-authority-data"),
            }}],
        }))?;
        let mut config = kube::Config::try_from(description)?;
        config.default_retry = false;
        Ok(config.try_into()?)
    }
}

fn form<'a>(fields: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let mut form = form_urlencoded::Serializer::new(String::new());
    form.extend_pairs(fields).finish()
}

fn escape(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}
