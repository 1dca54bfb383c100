//! Finds the cluster as kubectl would, or from inside a pod.

use std::{env, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use kube::config::{KubeConfigOptions, Kubeconfig};

use super::{client::Cluster, login};
use crate::config::{Common, impersonation::Impersonation};

impl Common {
    pub async fn kube_config(&self) -> Result<kube::Config> {
        let context = self.context.clone();
        let mut config = match (&self.kubeconfig, &context) {
            (Some(path), _) => (select(std::slice::from_ref(path), context).await)
                .with_context(|| format!("cannot use the kubeconfig {}", path.display()))?,
            (None, Some(_)) => select(&usual_files()?, context).await?,
            (None, None) => infer().await?,
        };
        Impersonation::apply_chosen(&mut config.auth_info);
        Ok(config)
    }

    /// A client that gives up quickly, and works in the namespace of `-n`.
    pub async fn cluster(&self) -> Result<Cluster> {
        let mut config = self.kube_config().await?;
        if let Some(namespace) = &self.namespace {
            config.default_namespace.clone_from(namespace);
        }
        Cluster::new(config)
    }

    pub async fn client(&self) -> Result<kube::Client> {
        login::client(self.kube_config().await?)
    }
}

async fn infer() -> Result<kube::Config> {
    let mut cause = match async { select(&usual_files()?, None).await }.await {
        Ok(config) => return Ok(config),
        Err(error) => error.to_string(),
    };
    if env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        match kube::Config::incluster() {
            Ok(config) => return Ok(config),
            Err(error) => cause = format!("{cause}; in the pod: {error}"),
        }
    }
    Err(anyhow!(
        "found no cluster to talk to; pass --kubeconfig ({cause})"
    ))
}

/// Those of `KUBECONFIG`, or else the default. Like kubectl, this passes over a missing one.
fn usual_files() -> Result<Vec<PathBuf>> {
    let named: Vec<_> = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    };
    let is_present = |file: &&PathBuf| file.try_exists().unwrap_or(true);
    let present: Vec<_> = named.iter().filter(is_present).cloned().collect();
    ensure!(!present.is_empty(), "there is no kubeconfig at {named:?}");
    Ok(present)
}

/// The first file that has a name or a current context decides it.
async fn select(files: &[PathBuf], context: Option<String>) -> Result<kube::Config> {
    let mut merged = Kubeconfig::default();
    for path in files {
        let mut file = Kubeconfig::read_from(path)?;
        // kubectl writes an empty one to mean none.
        file.current_context.take_if(|name| name.is_empty());
        login::note_origin(&mut file, path);
        merged = merged.merge(file)?;
    }
    let proxy = proxy_url(&merged, context.as_ref());
    let options = KubeConfigOptions {
        context,
        ..Default::default()
    };
    let mut config = kube::Config::from_custom_kubeconfig(merged, &options).await?;
    // kube lets NO_PROXY overrule the file's proxy, and kubectl does not.
    if let Some(proxy) = proxy {
        config.proxy_url = Some(proxy.parse()?);
    }
    Ok(config)
}

fn proxy_url(file: &Kubeconfig, context: Option<&String>) -> Option<String> {
    let name = context.or(file.current_context.as_ref())?;
    let context = file.contexts.iter().find(|named| named.name == *name)?;
    let name = &context.context.as_ref()?.cluster;
    let cluster = file.clusters.iter().find(|named| named.name == *name)?;
    let proxy = cluster.cluster.as_ref()?.proxy_url.clone();
    proxy.filter(|url| !url.is_empty())
}
