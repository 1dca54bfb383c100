//! Tells a Service's owner about its trouble on this node, once, with a Kubernetes Event.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};

use crate::{
    agent::shared_state::SharedState,
    config::Common,
    report::{
        finding::Kind,
        state::{AgentState, PortProblem},
    },
    text::printable,
};

const COMPONENT: &str = "nodeport";
const COLLISION: &str = "NodePortCollision";
const PASSED_OVER: &str = "NodePortBackendPassedOver";
const HOST_SOCKET: &str = "NodePortHostSocket";
const PERIOD: Duration = Duration::from_secs(1);
/// A hostNetwork pod listens a moment before its Service lists it.
const COLLISION_GRACE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// A full map can fail thousands of Services on every node at once.
const EVENTS_PER_PERIOD: usize = 5;

/// What makes two problems the same one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Subject {
    reason: &'static str,
    service: String,
    uid: String,
    detail: String,
}

struct Progress {
    /// `None` once the Event exists.
    due: Option<Instant>,
    is_logged: bool,
}

pub(crate) struct Announcer {
    shared: Arc<SharedState>,
    /// `None` without an API server.
    cluster: Option<Common>,
    client: Option<Client>,
    progress: HashMap<Subject, Progress>,
    is_failing: bool,
}

impl Announcer {
    pub(crate) fn new(shared: Arc<SharedState>, cluster: Option<Common>) -> Self {
        Self {
            shared,
            cluster,
            client: None,
            progress: HashMap::new(),
            is_failing: false,
        }
    }

    pub(crate) async fn run(mut self) {
        loop {
            tokio::time::sleep(PERIOD).await;
            let state = self.shared.state();
            // Until then the maps may hold Services that are gone.
            if state.synced {
                self.announce(&state).await;
            }
        }
    }

    async fn announce(&mut self, state: &AgentState) {
        let (mut current, now) = (problems_of_services(state), Instant::now());
        current.extend(
            self.shared
                .lock()
                .passed_over
                .iter()
                .filter_map(|(backend, problem)| {
                    about_port(PASSED_OVER, problem, &format!(" {backend}"))
                }),
        );
        let host_sockets = self.shared.lock().host_sockets.clone();
        current.extend(
            host_sockets
                .iter()
                .filter_map(|problem| about_port(HOST_SOCKET, problem, "")),
        );
        self.progress.retain(|subject, progress| {
            let lasts = current.contains_key(subject);
            if !lasts && progress.is_logged {
                tracing::info!(
                    service = &*printable(&subject.service),
                    "the collision has ended: {}",
                    subject.detail
                );
            }
            lasts
        });
        let mut due = Vec::new();
        for (subject, message) in current {
            let is_collision = subject.reason == COLLISION;
            let progress = self.progress.entry(subject.clone()).or_insert(Progress {
                due: Some(if is_collision || subject.reason == HOST_SOCKET {
                    now + COLLISION_GRACE
                } else {
                    now
                }),
                is_logged: false,
            });
            if let Some(since) = progress.due.filter(|&due| due <= now) {
                // The others were logged where they arose.
                if is_collision && !std::mem::replace(&mut progress.is_logged, true) {
                    tracing::warn!("collision: {}", printable(&message));
                }
                due.push((since, subject, message));
            }
        }
        due.sort();
        for (_, subject, message) in due.into_iter().take(EVENTS_PER_PERIOD) {
            let outcome = self
                .create(event(&subject, &message, &state.node_name))
                .await;
            if let Err(error) = &outcome {
                self.shared.instruments.event_errors.inc();
                if !self.is_failing {
                    tracing::warn!(
                        "cannot create an Event at {}, and will retry: {}",
                        state.source,
                        printable(&error.root_cause().to_string())
                    );
                }
            }
            self.is_failing = outcome.is_err();
            let due = self.is_failing.then(|| Instant::now() + RETRY);
            self.progress
                .entry(subject)
                .and_modify(|progress| progress.due = due);
        }
    }

    async fn create(&mut self, event: Event) -> Result<()> {
        // The watches' client would do its work on their thread.
        let client = match (&self.client, &self.cluster) {
            (Some(client), _) => client.clone(),
            (None, Some(cluster)) => self.client.insert(cluster.client().await?).clone(),
            (None, None) => return Ok(()),
        };
        let events = Api::<Event>::namespaced(
            client,
            event.metadata.namespace.as_deref().unwrap_or_default(),
        );
        let parameters = PostParams::default();
        let answer =
            tokio::time::timeout(REQUEST_TIMEOUT, events.create(&parameters, &event)).await;
        match answer.context("the API server did not answer")? {
            Err(kube::Error::Api(refusal)) if refusal.reason == "AlreadyExists" => Ok(()),
            other => Ok(other.map(drop)?),
        }
    }
}

fn problems_of_services(state: &AgentState) -> BTreeMap<Subject, String> {
    let collisions = state.collisions.iter().map(|collision| {
        let subject = Subject {
            reason: COLLISION,
            service: collision.service.clone(),
            uid: collision.uid.clone(),
            detail: format!("{} {}", collision.protocol, collision.listener),
        };
        (subject, collision.to_string())
    });
    let problems = state.port_problems();
    let of_ports = problems.filter_map(|(kind, problem)| {
        // A Service can have several mistakes, and one after another.
        let distinction = if kind == Kind::Annotation {
            &problem.cause
        } else {
            ""
        };
        about_port(reason_for(kind)?, problem, distinction)
    });
    collisions.chain(of_ports).collect()
}

/// `distinction` tells it from the port's other problems of that reason.
fn about_port(
    reason: &'static str,
    problem: &PortProblem,
    distinction: &str,
) -> Option<(Subject, String)> {
    let port = format!("port {}", problem.dialled());
    let subject = Subject {
        reason,
        service: problem.service.clone()?,
        uid: problem.uid.clone(),
        detail: format!("{port}{distinction}"),
    };
    Some((subject, format!("{port}: {}", problem.cause)))
}

/// `None` for a kind that raises no Event.
fn reason_for(kind: Kind) -> Option<&'static str> {
    match kind {
        Kind::WriteFailure => Some("NodePortNotProgrammed"),
        Kind::ReservedPort => Some("NodePortReserved"),
        Kind::ContestedPort => Some("NodePortContested"),
        Kind::Annotation => Some("NodePortBadAnnotation"),
        _ => None,
    }
}

/// Its name depends only on the subject and the node, so the API server refuses a later agent's copy.
fn event(subject: &Subject, message: &str, node_name: &str) -> Event {
    let Subject {
        reason,
        service,
        uid,
        detail,
    } = subject;
    let (namespace, name) = service.split_once('/').unwrap_or_default();
    let digest = fnv1a(&format!("{reason} {uid} {detail} {node_name}"));
    let (now, some) = (Some(Time(Timestamp::now())), |text: &str| {
        Some(text.to_owned())
    });
    Event {
        metadata: ObjectMeta {
            name: Some(format!("{name}.{digest:016x}")),
            namespace: some(namespace),
            ..ObjectMeta::default()
        },
        involved_object: ObjectReference {
            api_version: some("v1"),
            kind: some("Service"),
            namespace: some(namespace),
            name: some(name),
            uid: some(uid),
            ..ObjectReference::default()
        },
        type_: some("Warning"),
        reason: some(reason),
        message: Some(format!("On {node_name}, {message}")),
        source: Some(EventSource {
            component: some(COMPONENT),
            host: some(node_name),
        }),
        reporting_component: some(COMPONENT),
        reporting_instance: some(node_name),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    }
}

/// The standard library's hash may change between versions.
fn fnv1a(text: &str) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}
