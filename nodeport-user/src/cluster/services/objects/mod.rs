//! Compact forms of the API's objects: what the dataplane depends on, and no more.

mod node;
mod slice;

use std::{fmt, sync::Arc, time::Duration};

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use nodeport_common::{Family, Protocol, ServiceKey, TrafficPolicy};

pub(crate) use self::slice::Pod;
pub use self::slice::{Endpoint, Slice};
use super::{
    exposure::{Exposure, MASQUERADE},
    selector::LabelSelector,
};
use crate::dataplane::frontends::PortKey;

const OTHER_PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
/// The API server's limit.
const LONGEST_AFFINITY_SECONDS: i32 = 86_400;
const DEFAULT_AFFINITY_SECONDS: i32 = 10_800;

/// `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(Arc<str>);

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    pub fn of(metadata: &ObjectMeta) -> Self {
        Self::beside(metadata, metadata.name.as_deref().unwrap_or_default())
    }

    fn beside(metadata: &ObjectMeta, name: &str) -> Self {
        Self::new(metadata.namespace.as_deref().unwrap_or("default"), name)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The namespace and the name.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or_default()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A Service that has node ports, or addresses beside its ClusterIP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    /// Empty in a manifest.
    pub uid: Box<str>,
    pub created_unix_time: i64,
    /// Neither given to another proxy nor left out by `--service-selector`.
    pub is_ours: bool,
    pub families: Vec<Family>,
    pub ports: Vec<Port>,
    pub policy: TrafficPolicy,
    pub affinity: Option<Duration>,
    pub health_check_port: Option<u16>,
    /// The value of its masquerade annotation.
    pub masquerade: Option<Box<str>>,
    /// Which pods it is for, as kubectl's `-l` writes that.
    pub(crate) pod_selector: Option<Box<str>>,
    pub(crate) has_other_proxy: bool,
    pub(crate) exposure: Option<Box<Exposure>>,
}

/// A node port of a Service, or a target port of a slice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
}

impl Port {
    pub(super) fn new(
        name: Option<String>,
        protocol: Option<&str>,
        number: Option<i32>,
    ) -> Option<Self> {
        let protocol = protocol.unwrap_or("TCP");
        Some(Self {
            name: name.unwrap_or_default().into(),
            protocol: Protocol::ALL
                .into_iter()
                .find(|known| known.name() == protocol)?,
            number: port_number(number)?,
        })
    }
}

/// `collect` would keep the allocation of the API's own list, which is many times too large.
fn compact<T, U>(list: Vec<T>, convert: impl FnMut(T) -> Option<U>) -> Vec<U> {
    let mut converted = Vec::with_capacity(list.len());
    converted.extend(list.into_iter().filter_map(convert));
    converted
}

fn port_number(number: Option<i32>) -> Option<u16> {
    u16::try_from(number?).ok().filter(|&number| number != 0)
}

fn family_named(name: &str) -> Option<Family> {
    Family::ALL.into_iter().find(|family| family.name() == name)
}

impl Service {
    /// `None` for a Service with no node port, no health check port and no address of its own.
    pub fn new(service: core::Service, selector: &LabelSelector) -> Option<Self> {
        let exposure = Exposure::of(&service);
        let (metadata, mut spec) = (service.metadata, service.spec?);
        if !matches!(spec.type_.as_deref(), Some("NodePort" | "LoadBalancer")) {
            (spec.ports, spec.health_check_node_port) = (None, None);
        }
        let labels = metadata.labels.unwrap_or_default();
        let policy = match spec.external_traffic_policy.as_deref() {
            Some("Local") => TrafficPolicy::Local,
            _ => TrafficPolicy::Cluster,
        };
        let (families, affinity) = (families(&spec), affinity(&spec));
        let service = Self {
            uid: metadata.uid.unwrap_or_default().into(),
            created_unix_time: metadata
                .creation_timestamp
                .map_or(0, |time| time.0.as_second()),
            is_ours: !labels.contains_key(OTHER_PROXY_LABEL) && selector.matches(&labels),
            has_other_proxy: labels.contains_key(OTHER_PROXY_LABEL),
            pod_selector: spec
                .selector
                .filter(|pairs| !pairs.is_empty())
                .map(|pairs| {
                    let pairs = pairs.iter().map(|(key, value)| format!("{key}={value}"));
                    pairs.collect::<Vec<_>>().join(",").into()
                }),
            exposure,
            families,
            ports: compact(spec.ports.unwrap_or_default(), |port| {
                Port::new(port.name, port.protocol.as_deref(), port.node_port)
            }),
            policy,
            affinity,
            health_check_port: port_number(spec.health_check_node_port)
                .filter(|_| policy == TrafficPolicy::Local),
            masquerade: metadata
                .annotations
                .unwrap_or_default()
                .remove(MASQUERADE)
                .map(|value| value.trim().into()),
        };
        let has_ports = service.health_check_port.is_some() || service.all_keys().next().is_some();
        has_ports.then_some(service)
    }

    pub(crate) fn masquerades_always(&self) -> bool {
        self.masquerade
            .as_ref()
            .is_some_and(|value| value.eq_ignore_ascii_case("always"))
    }

    pub(crate) fn annotation_mistakes(&self) -> impl Iterator<Item = String> {
        let masquerade = self
            .masquerade
            .iter()
            .filter(|_| !self.masquerades_always());
        let of_masquerade = masquerade.map(|value| {
            format!("the annotation {MASQUERADE} is ignored: it is {value:?}, and can only be \"always\"")
        });
        of_masquerade.chain(
            self.exposure
                .iter()
                .flat_map(|exposure| exposure.mistakes.clone()),
        )
    }

    pub(crate) fn port(&self, key: PortKey) -> Option<&Port> {
        let ports = match key.address {
            Some(_) => &self.exposure.as_ref()?.ports,
            None => &self.ports,
        };
        (ports.iter())
            .find(|port| port.number == key.port() && port.protocol == key.service.protocol)
    }

    /// Its ports at its addresses, those of its families only.
    pub(crate) fn address_keys(&self) -> impl Iterator<Item = PortKey> {
        self.exposure.iter().flat_map(|exposure| {
            let addresses = exposure.addresses.iter().map(|&(address, _)| address);
            let own = addresses.filter(|&address| self.families.contains(&Family::of(address)));
            own.flat_map(|address| {
                exposure.ports.iter().map(move |port| PortKey {
                    address: Some(address),
                    service: ServiceKey {
                        node_port: port.number,
                        protocol: port.protocol,
                        family: Family::of(address),
                    },
                })
            })
        })
    }

    pub(crate) fn all_keys(&self) -> impl Iterator<Item = PortKey> {
        self.keys().map(Into::into).chain(self.address_keys())
    }

    pub fn keys(&self) -> impl Iterator<Item = ServiceKey> {
        self.ports.iter().flat_map(|port| {
            self.families.iter().map(|&family| ServiceKey {
                node_port: port.number,
                protocol: port.protocol,
                family,
            })
        })
    }
}

/// The API server always fills in `ipFamilies`; a manifest may not.
fn families(spec: &core::ServiceSpec) -> Vec<Family> {
    let named = spec.ip_families.iter().flatten();
    let named: Vec<_> = named.filter_map(|name| family_named(name)).collect();
    let is_dual_stack = matches!(
        spec.ip_family_policy.as_deref(),
        Some("PreferDualStack" | "RequireDualStack")
    );
    let cluster_ip = spec.cluster_ip.as_deref().and_then(|ip| ip.parse().ok());
    match () {
        () if !named.is_empty() => named,
        () if is_dual_stack => Family::ALL.into(),
        () => vec![cluster_ip.map_or(Family::IPv4, Family::of)],
    }
}

fn affinity(spec: &core::ServiceSpec) -> Option<Duration> {
    let config = spec.session_affinity_config.as_ref();
    let seconds = config.and_then(|config| config.client_ip.as_ref()?.timeout_seconds);
    let seconds = seconds
        .filter(|seconds| (1..=LONGEST_AFFINITY_SECONDS).contains(seconds))
        .unwrap_or(DEFAULT_AFFINITY_SECONDS);
    (spec.session_affinity.as_deref() == Some("ClientIP"))
        .then(|| Duration::from_secs(seconds as u64))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn affinity_lasts_three_hours_unless_the_service_says_otherwise() {
        let seconds =
            |spec| affinity(&serde_json::from_value(spec).unwrap()).map(|time| time.as_secs());
        let config = json!({"clientIP": {"timeoutSeconds": 5}});
        assert_eq!(
            seconds(json!({"sessionAffinity": "ClientIP"})),
            Some(10_800)
        );
        assert_eq!(
            seconds(json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": config})),
            Some(5)
        );
        assert_eq!(seconds(json!({"sessionAffinityConfig": config})), None);
    }
}
