//! Runs `nodeport` in an agent's pod. The container's environment says where its pins are.

use std::{fmt, pin::pin, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use futures::{
    FutureExt,
    future::{maybe_done, pending},
};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Status};
use kube::{
    Api, ResourceExt,
    api::{AttachParams, AttachedProcess},
};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use super::agents::{Agent, CONTAINER, POD_LABEL};
use crate::inspect::Outcome;

const BINARY: &str = "/nodeport";
/// For reaching the pod and answering, on top of any time that the command is told to wait.
const PATIENCE: Duration = Duration::from_secs(20);
const LONGEST_OUTPUT: u64 = 256 << 20;

/// What a command that did its job printed.
pub struct Printed {
    pub outcome: Outcome,
    pub stdout: String,
    pub stderr: String,
}

/// The command was started, and cut short from outside.
#[derive(Debug)]
struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the pod or the connection ended before the command did")
    }
}

impl Agent {
    /// Whether an error of [`Self::run`] says nothing against another try.
    pub fn was_interrupted(error: &anyhow::Error) -> bool {
        error.is::<Interrupted>()
    }

    /// Tries the node's pods in turn. `arguments` makes the command line for each attempt, and
    /// says how long that command may block.
    pub async fn run(&self, arguments: impl Fn() -> (Vec<String>, Duration)) -> Result<Printed> {
        let mut first_error = None;
        for pod in &self.pods {
            let (arguments, blocks_for) = arguments();
            let limit = blocks_for.saturating_add(PATIENCE);
            let result = tokio::time::timeout(limit, self.exec(pod, arguments)).await;
            match result.unwrap_or_else(|_| Err(anyhow!("no answer in {} s", limit.as_secs()))) {
                Ok(printed) => return Ok(printed),
                Err(error) => {
                    let name = format!(
                        "pod {}/{}",
                        pod.namespace().unwrap_or_default(),
                        pod.name_any()
                    );
                    first_error.get_or_insert(error.context(name));
                }
            }
        }
        Err(first_error.unwrap_or_else(no_pod))
    }

    /// Passes on each line of a command that runs until its input closes, which it does when this ends.
    /// `print` tells whether anyone is still reading.
    pub(crate) async fn follow(
        &self,
        command: Vec<String>,
        mut print: impl FnMut(&str) -> Result<bool>,
    ) -> Result<Outcome> {
        let pod = self.pods.first().ok_or_else(no_pod)?;
        let mut process = self.start(pod, command, true).await?;
        let (_input, status) = (process.stdin(), process.take_status());
        let mut lines =
            BufReader::new(process.stdout().context("exec has no output channel")?).lines();
        let relay = async {
            while let Some(line) = lines.next_line().await? {
                if !print(&line)? {
                    return Ok(false);
                }
            }
            anyhow::Ok(true)
        };
        let mut stderr = pin!(maybe_done(read(process.stderr())));
        let has_ended = tokio::select! {
            relayed = relay => relayed?,
            never = stderr.as_mut().then(|()| pending()) => never,
        };
        if !has_ended {
            return Ok(Outcome::Fine);
        }
        stderr.as_mut().await;
        let status = status.context("exec has no status channel")?.await;
        outcome_of(
            status,
            &stderr.take_output().transpose()?.unwrap_or_default(),
        )
    }

    async fn start(
        &self,
        pod: &Pod,
        mut command: Vec<String>,
        has_input: bool,
    ) -> Result<AttachedProcess> {
        command.insert(0, BINARY.to_owned());
        let pods = Api::<Pod>::namespaced(
            self.cluster.client.clone(),
            &pod.namespace().unwrap_or_default(),
        );
        let (name, params) = (
            pod.name_any(),
            AttachParams::default()
                .container(CONTAINER)
                .stdin(has_input),
        );
        let started = self
            .cluster
            .within_time(pods.exec(&name, command, &params))
            .await?;
        started.map_err(|refusal| anyhow!("exec was refused: {}", refusal.message))
    }

    async fn exec(&self, pod: &Pod, command: Vec<String>) -> Result<Printed> {
        let mut process = self.start(pod, command, false).await?;
        let status = process
            .take_status()
            .context("exec has no status channel")?;
        let (stdout, stderr) = futures::try_join!(read(process.stdout()), read(process.stderr()))?;
        Ok(Printed {
            outcome: outcome_of(status.await, &stderr)?,
            stdout,
            stderr,
        })
    }
}

fn no_pod() -> anyhow::Error {
    anyhow!("no agent pod runs there; see `kubectl get pods -A -o wide -l {POD_LABEL}`")
}

fn outcome_of(status: Option<Status>, stderr: &str) -> Result<Outcome> {
    let status = status.context(Interrupted)?;
    match exit_code(&status) {
        Some("0") => Ok(Outcome::Fine),
        Some("1") => Ok(Outcome::Finding),
        // SIGKILL and SIGTERM.
        Some("137" | "143") => bail!(Interrupted),
        _ => match stderr.lines().next() {
            Some(line) => bail!("{}", line.trim_start_matches("nodeport: ")),
            None => bail!(status.message.unwrap_or_default()),
        },
    }
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> Result<String> {
    let mut bytes = Vec::new();
    let stream = stream.context("exec has no output channel")?;
    if stream.take(LONGEST_OUTPUT).read_to_end(&mut bytes).await? as u64 == LONGEST_OUTPUT {
        bail!("it printed more than {} MiB", LONGEST_OUTPUT >> 20);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn exit_code(status: &Status) -> Option<&str> {
    if status.status.as_deref() == Some("Success") {
        return Some("0");
    }
    let mut causes = status.details.as_ref()?.causes.iter().flatten();
    let cause = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"))?;
    cause.message.as_deref()
}
