//! Makes a client that logs in as kubectl would.

mod issuer;
mod oidc;
mod stored;

use std::io::ErrorKind;

use anyhow::{Result, anyhow, ensure};
use kube::{Client, client::AuthError, config::ExecConfig};

pub(super) use self::{oidc::RefreshFailure, stored::note_origin};

const OIDC: &str = "oidc";

pub(crate) fn client(mut config: kube::Config) -> Result<Client> {
    let user = &mut config.auth_info;
    let has_groups = (user.impersonate_groups.iter()).any(|groups| !groups.is_empty());
    ensure!(
        user.impersonate.is_some() || (!has_groups && user.impersonate_uid.is_none()),
        "acting as a group or a UID needs a user too; pass --as"
    );
    let provider = user.auth_provider.take_if(|provider| provider.name == OIDC);
    let plugin = user.exec.clone();
    let client = Client::try_from(config).map_err(|error| describe(error, plugin))?;
    Ok(match provider {
        Some(provider) => oidc::with_tokens(client, provider),
        None => client,
    })
}

fn describe(error: kube::Error, plugin: Option<ExecConfig>) -> anyhow::Error {
    let (kube::Error::Auth(cause), Some(plugin)) = (&error, plugin) else {
        return anyhow!(error).context("cannot set up the API client");
    };
    let problem = match cause {
        AuthError::AuthExecStart(cause) if cause.kind() == ErrorKind::NotFound => {
            let hint = plugin.install_hint.as_deref().unwrap_or("install it");
            let words: Vec<_> = hint.split_whitespace().collect();
            format!("was not found; {}", words.join(" "))
        }
        AuthError::AuthExecStart(cause) => format!("cannot be started: {cause}"),
        // kube's own text has the plugin's output, where a token may be.
        AuthError::AuthExecRun { out, .. } => {
            let complaint = String::from_utf8_lossy(&out.stderr);
            format!("failed ({}) {complaint}", out.status)
        }
        AuthError::AuthExecParse(_) => "did not print an ExecCredential".to_owned(),
        other => format!("failed: {other}"),
    };
    let program = plugin.command.unwrap_or_default();
    anyhow!(
        "the kubeconfig's credential plugin `{program}` {}",
        problem.trim_end()
    )
}
