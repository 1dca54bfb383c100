//! Watches Services, EndpointSlices and this Node.

use std::{
    collections::HashMap,
    fmt::Debug,
    time::{Duration, Instant},
};

use anyhow::Result;
use backon::ExponentialBuilder;
use futures::{Stream, StreamExt, future::ready, stream};
use k8s_openapi::api::{core::v1 as core, discovery::v1::EndpointSlice};
use kube::{
    Api, Client, Resource,
    api::ListParams,
    runtime::{
        WatchStreamExt,
        utils::ResetTimerBackoff,
        watcher::{self, Event, ExponentialBackoff, watcher},
    },
};
use serde::de::DeserializeOwned;

use super::{Knowledge, Update, Viewpoint};
use crate::{
    cluster::{
        client::{cause_of, no_such_node},
        services::{
            catalog::Change,
            objects::{Name, Service, Slice},
        },
    },
    host::node::Node,
};

/// A connection that dies silently is noticed when the watch should have ended.
const WATCH_SECONDS: u32 = 60;
/// Nothing else bounds a list. The server gives up on one after a minute too.
const LONGEST_SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 10);
/// A decoded page is many times the size of its compact form, and sets the peak of memory.
const PAGE_SIZE: u32 = 100;
/// A list from the API server's cache comes whole, so one of more objects is read in pages instead.
const LONGEST_CACHED_LIST: i64 = 5_000;
const COUNT_PATIENCE: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// An event, with a whole list gathered into one.
enum Observed<T> {
    Listing,
    One(Name, Option<T>),
    All(HashMap<Name, T>),
    Failed(String),
}

enum Item {
    Listing,
    Change(Change),
    Problem(String),
    NoSuchNode,
}

/// A client that neither hangs nor hides a failure.
pub fn client(mut config: kube::Config) -> Result<Client> {
    config.read_timeout = Some(LONGEST_SILENCE);
    config.reset_reader_on_write = true;
    // It would retry 429, 503 and 504 unseen, at first every few milliseconds and at last after minutes.
    config.default_retry = false;
    crate::cluster::login::client(config)
}

/// Ends with an error only if the Node does not exist at the start.
pub fn watch(client: Client, viewpoint: Viewpoint) -> impl Stream<Item = Result<Update>> {
    let Viewpoint {
        node_name,
        selector,
    } = viewpoint;
    let config = watcher::Config::default()
        .timeout(WATCH_SECONDS)
        .page_size(PAGE_SIZE);

    let services = observe(cached_first(&client, config.clone()), move |service| {
        Service::new(service, &selector)
    });
    let services =
        services.map(|observed| observed.into_item(Change::Service, Change::AllServices));

    let with_cluster_ip = config.clone().labels("!service.kubernetes.io/headless");
    let own_name = node_name.clone();
    let slices = observe(
        cached_first(&client, with_cluster_ip),
        move |slice: EndpointSlice| Slice::new(slice, &own_name),
    );
    let slices = slices.map(|observed| observed.into_item(Change::Slice, Change::AllSlices));

    let only_this_node = config.fields(&format!("metadata.name={node_name}"));
    let node = observe(
        watcher(Api::all(client), only_this_node),
        |node: core::Node| Some(Node::new(node)),
    )
    .map(|observed| {
        let node = match observed {
            Observed::Listing => return Item::Listing,
            Observed::One(_, node) => node,
            Observed::All(nodes) => nodes.into_values().next(),
            Observed::Failed(problem) => return Item::Problem(problem),
        };
        node.map_or(Item::NoSuchNode, |node| Item::Change(Change::Node(node)))
    });

    let mut progress = Progress::default();
    let watches = [services.boxed(), slices.boxed(), node.boxed()];
    let numbered = watches
        .into_iter()
        .enumerate()
        .map(|(watch, items)| items.map(move |item| (watch, item)));
    stream::select_all(numbered).map(move |(watch, item)| progress.note(watch, item, &node_name))
}

/// How far each watch has come.
#[derive(Default)]
struct Progress {
    has_listed: [bool; 3],
    is_current: [bool; 3],
}

impl Progress {
    fn note(&mut self, watch: usize, item: Item, node_name: &str) -> Result<Update> {
        let (mut changes, mut problem) = (Vec::new(), None);
        match item {
            Item::Listing => self.is_current[watch] = false,
            // A list is reported only once it is whole.
            Item::Change(change) => {
                (self.has_listed[watch], self.is_current[watch]) = (true, true);
                changes.push(change);
            }
            Item::Problem(cause) => problem = Some(cause),
            Item::NoSuchNode if self.has_listed[watch] => {
                self.is_current[watch] = false;
                problem = Some(format!("the Node {node_name} has been deleted"));
            }
            Item::NoSuchNode => return Err(no_such_node(node_name)),
        }
        Ok(Update {
            changes,
            knowledge: match self.has_listed {
                [true, true, true] => Knowledge::Complete,
                _ => Knowledge::Incomplete,
            },
            received: Instant::now(),
            problem,
            is_behind: self.is_current.contains(&false),
        })
    }
}

impl<T> Observed<T> {
    fn into_item(
        self,
        one: fn(Name, Option<T>) -> Change,
        all: fn(HashMap<Name, T>) -> Change,
    ) -> Item {
        match self {
            Self::Listing => Item::Listing,
            Self::One(name, object) => Item::Change(one(name, object)),
            Self::All(objects) => Item::Change(all(objects)),
            Self::Failed(problem) => Item::Problem(problem),
        }
    }
}

/// Before Kubernetes 1.34 each page of a list is a read of etcd, and all agents of a cluster may start at
/// once. A later list is read in pages all the same: a cache could be behind what the agent has seen.
fn cached_first<K>(
    client: &Client,
    paged: watcher::Config,
) -> impl Stream<Item = watcher::Result<Event<K>>> + use<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let api = Api::<K>::all(client.clone());
    let later = watcher(api.clone(), paged.clone());
    let first = async move {
        let first_page = ListParams::default().limit(1);
        let page = tokio::time::timeout(COUNT_PATIENCE, api.list_metadata(&first_page)).await;
        let page = page.ok()?.ok()?;
        let count = page.items.len() as i64 + page.metadata.remaining_item_count.unwrap_or(0);
        // The count is of now, so a cache that has fewer is behind.
        let (mut due, mut has_listed) = (paged.label_selector.as_ref().map_or(count, |_| 0), false);
        let is_of_first_list = move |event: &watcher::Result<Event<K>>| {
            due -= i64::from(matches!(event, Ok(Event::InitApply(_))));
            has_listed |= matches!(event, Ok(Event::InitDone));
            ready(!(has_listed && (due > 0 || matches!(event, Ok(Event::Init)))))
        };
        let cached = watcher::Config {
            page_size: None,
            ..paged.any_semantic()
        };
        (count <= LONGEST_CACHED_LIST).then(|| watcher(api, cached).take_while(is_of_first_list))
    };
    stream::once(first).filter_map(ready).flatten().chain(later)
}

/// Objects are made compact as each page arrives.
fn observe<K: Resource<DynamicType = ()>, T>(
    events: impl Stream<Item = watcher::Result<Event<K>>>,
    compact: impl Fn(K) -> Option<T>,
) -> impl Stream<Item = Observed<T>> {
    let delays = ExponentialBuilder::new()
        .with_min_delay(FIRST_RETRY)
        .with_max_delay(LONGEST_RETRY);
    // Each failing list starts with an event that looks like success, so only quiet resets the delay.
    let backoff = ResetTimerBackoff::new(
        ExponentialBackoff::from(delays.with_jitter().without_max_times()),
        3 * LONGEST_RETRY,
    );
    let mut listed = HashMap::new();
    events.backoff(backoff).filter_map(move |event| {
        ready(match event {
            Ok(Event::Apply(object)) => {
                Some(Observed::One(Name::of(object.meta()), compact(object)))
            }
            Ok(Event::Delete(object)) => Some(Observed::One(Name::of(object.meta()), None)),
            Ok(Event::Init) => {
                listed.clear();
                Some(Observed::Listing)
            }
            Ok(Event::InitApply(object)) => {
                let name = Name::of(object.meta());
                listed.extend(compact(object).map(|object| (name, object)));
                None
            }
            Ok(Event::InitDone) => Some(Observed::All(std::mem::take(&mut listed))),
            Err(error) => Some(Observed::Failed(format!(
                "watching {}: {}",
                K::plural(&()),
                cause_of(&error)
            ))),
        })
    })
}
