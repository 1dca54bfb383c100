//! The kubeconfig's `oidc` provider.
//!
//! kube has one, but it needs a client secret, ignores the issuer's own certificate authority, and
//! does not save new tokens. Where a refresh token works only once, that would log kubectl out.

use std::{
    collections::HashMap,
    error::Error,
    fmt,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use hyper::{
    Request,
    header::{AUTHORIZATION, HeaderValue},
};
use kube::{Client, client::Body, config::AuthProviderConfig};
use serde_json::Value;
use tokio::sync::Mutex;
use tower::BoxError;

use super::{issuer, stored::Origin};

pub(super) type Settings = HashMap<String, String>;

pub(super) const ID_TOKEN: &str = "id-token";
pub(super) const REFRESH_TOKEN: &str = "refresh-token";
/// A token must outlast its request.
const MARGIN_SECONDS: f64 = 10.0;

/// Gives each request of `client` a token that has not expired.
pub(super) fn with_tokens(client: Client, provider: AuthProviderConfig) -> Client {
    let namespace = client.default_namespace().to_owned();
    let login = Arc::new(Mutex::new(Login {
        origin: Origin::of(&provider),
        settings: provider.config,
    }));
    let send = move |mut request: Request<Body>| {
        let (client, login) = (client.clone(), login.clone());
        async move {
            // A task of its own saves the new tokens even if the request is given up.
            let header = tokio::spawn(async move { login.lock().await.header().await }).await??;
            request.headers_mut().insert(AUTHORIZATION, header);
            Ok::<_, BoxError>(client.send(request).await?)
        }
    };
    Client::new(tower::service_fn(send), namespace)
}

/// Not the API server's fault. It has its causes in its own text, since callers show only an error's root.
#[derive(Debug)]
pub(crate) struct RefreshFailure(anyhow::Error);

impl fmt::Display for RefreshFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "cannot refresh the OIDC token: {:#}", self.0)
    }
}

impl Error for RefreshFailure {}

struct Login {
    settings: Settings,
    origin: Option<Origin>,
}

impl Login {
    async fn header(&mut self) -> Result<HeaderValue, BoxError> {
        if !self.is_current() {
            self.renew().await.map_err(RefreshFailure)?;
        }
        let token = self.settings.get(ID_TOKEN).map_or("", String::as_str);
        let mut header = HeaderValue::try_from(format!("Bearer {token}"))?;
        header.set_sensitive(true);
        Ok(header)
    }

    fn is_current(&self) -> bool {
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let needed = now.unwrap_or_default().as_secs_f64() + MARGIN_SECONDS;
        let expiry = self.settings.get(ID_TOKEN).and_then(|token| expiry(token));
        expiry.is_some_and(|expiry| expiry > needed)
    }

    async fn renew(&mut self) -> Result<()> {
        let Some(origin) = self.origin.clone() else {
            let tokens = issuer::refresh(&self.settings).await?;
            self.settings.extend(tokens);
            return Ok(());
        };
        let mut file = origin.open().await?;
        // kubectl, or another command, may have used up the refresh token since we read it.
        self.settings.extend(file.tokens()?);
        if !self.is_current() {
            let tokens = issuer::refresh(&self.settings).await?;
            self.settings.extend(tokens.clone());
            file.save(tokens)?;
        }
        Ok(())
    }
}

/// In seconds since 1970. The API server checks the signature.
fn expiry(token: &str) -> Option<f64> {
    let claims = token.split('.').nth(1)?.trim_end_matches('=');
    let claims = BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?;
    serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()
}
