//! A user's OIDC tokens, in the kubeconfig file that they came from.

use std::{
    fs::File,
    io::Read,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use kube::config::{AuthProviderConfig, Kubeconfig};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::oidc::{ID_TOKEN, REFRESH_TOKEN, Settings};

/// A field of the provider that exists only in memory.
const ORIGIN: &str = "nodeport-origin";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Origin {
    file: PathBuf,
    user: String,
}

/// Marks each provider with its place, which merging the files would lose.
pub(crate) fn note_origin(config: &mut Kubeconfig, file: &Path) {
    for named in &mut config.auth_infos {
        let origin = serde_json::to_value(Origin {
            file: file.to_owned(),
            user: named.name.clone(),
        });
        let provider = (named.auth_info.as_mut()).and_then(|user| user.auth_provider.as_mut());
        if let (Some(provider), Ok(origin)) = (provider, origin) {
            provider.other.insert(ORIGIN.to_owned(), origin);
        }
    }
}

impl Origin {
    pub(super) fn of(provider: &AuthProviderConfig) -> Option<Self> {
        Self::deserialize(provider.other.get(ORIGIN)?).ok()
    }

    /// For writing, so that no refresh token is spent whose successor could not be saved.
    pub(super) async fn open(self) -> Result<Stored> {
        let failure = format!("cannot save new tokens in {}", self.file.display());
        let open = move || -> Result<Stored> {
            let mut file = File::options().read(true).write(true).open(&self.file)?;
            file.lock()?;
            let mut text = String::new();
            file.read_to_string(&mut text)?;
            // The parser's message would quote the file, secrets included.
            let document = serde_saphyr::from_str(&text)
                .map_err(|_| anyhow!("it is not one YAML document"))?;
            Ok(Stored {
                file,
                document,
                origin: self,
            })
        };
        tokio::task::spawn_blocking(open).await?.context(failure)
    }
}

/// Other commands of ours wait until it is dropped.
pub(super) struct Stored {
    file: File,
    document: Value,
    origin: Origin,
}

impl Stored {
    pub(super) fn tokens(&mut self) -> Result<Settings> {
        let settings = self.settings()?;
        let token = |key: &str| Some((key.to_owned(), settings.get(key)?.as_str()?.to_owned()));
        Ok([ID_TOKEN, REFRESH_TOKEN]
            .into_iter()
            .filter_map(token)
            .collect())
    }

    /// In place, as kubectl does, so that the file keeps its owner, its mode and any link to it.
    pub(super) fn save(mut self, tokens: Settings) -> Result<()> {
        let tokens = tokens.into_iter().map(|(key, token)| (key, token.into()));
        self.settings()?.extend(tokens);
        let text = serde_saphyr::to_string(&self.document)?;
        (self.file.write_all_at(text.as_bytes(), 0))
            .and_then(|()| self.file.set_len(text.len() as u64))
            .with_context(|| format!("cannot write {}", self.origin.file.display()))
    }

    fn settings(&mut self) -> Result<&mut Map<String, Value>> {
        let Origin { file, user } = &self.origin;
        let users = self.document.get_mut("users").and_then(Value::as_array_mut);
        (users.into_iter().flatten())
            .find(|named| named["name"] == *user)
            .and_then(|named| named.pointer_mut("/user/auth-provider/config"))
            .and_then(Value::as_object_mut)
            .with_context(|| format!("{} has no OIDC settings for {user}", file.display()))
    }
}
