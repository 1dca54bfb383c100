//! Builds Service and EndpointSlice objects.

use serde_json::{Map, Value, json};

use crate::{Addresses, Family, Pod, Protocol};

/// A NodePort Service in the `default` namespace, with one port for each protocol.
#[derive(Clone, Debug)]
pub struct Service {
    pub name: String,
    pub node_port: u16,
    /// At its ClusterIP and its other addresses.
    pub own_port: u16,
    pub target_port: u16,
    pub protocols: Vec<Protocol>,
    pub families: Vec<Family>,
    pub endpoints: Vec<Endpoint>,
    labels: Map<String, Value>,
    annotations: Map<String, Value>,
    spec: Map<String, Value>,
    ingress: Option<Value>,
}

impl Service {
    /// The port of its ClusterIP.
    pub const PORT: u16 = 80;
    /// The label by which a slice names its Service.
    pub const SLICE_LABEL: &str = "kubernetes.io/service-name";

    /// TCP and UDP in both families, to [`Pod::PORT`], with no endpoints yet.
    pub fn new(name: &str, node_port: u16) -> Self {
        Self {
            name: name.to_owned(),
            node_port,
            own_port: Self::PORT,
            target_port: Pod::PORT,
            protocols: Protocol::ALL.into(),
            families: Family::ALL.into(),
            endpoints: Vec::new(),
            labels: Map::new(),
            annotations: Map::new(),
            spec: Map::new(),
            ingress: None,
        }
    }

    pub fn endpoints(mut self, endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        self.endpoints = endpoints.into_iter().collect();
        self
    }

    /// Makes these pods its endpoints, all ready.
    pub fn pods<'a>(self, pods: impl IntoIterator<Item = &'a Pod>) -> Self {
        self.endpoints(pods.into_iter().map(Pod::endpoint))
    }

    pub fn target_port(self, target_port: u16) -> Self {
        Self {
            target_port,
            ..self
        }
    }

    pub fn protocols(mut self, protocols: &[Protocol]) -> Self {
        self.protocols = protocols.into();
        self
    }

    pub fn families(mut self, families: &[Family]) -> Self {
        self.families = families.into();
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.to_owned(), value.into());
        self
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.annotations.insert(key.to_owned(), value.into());
        self
    }

    /// Sets or overrides a field of the spec.
    pub fn spec(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.spec.insert(field.to_owned(), value.into());
        self
    }

    pub fn local_policy(self) -> Self {
        self.spec("externalTrafficPolicy", "Local")
    }

    pub fn own_port(self, own_port: u16) -> Self {
        Self { own_port, ..self }
    }

    pub fn external_ips(self, addresses: Addresses) -> Self {
        self.spec("externalIPs", json!(addresses.both()))
    }

    pub fn load_balancer(self, addresses: Addresses) -> Self {
        self.ingress(addresses.both().map(|ip| json!({"ip": ip})).into())
    }

    /// Makes it a LoadBalancer with this `status.loadBalancer.ingress`.
    pub fn ingress(self, ingress: Value) -> Self {
        Self {
            ingress: Some(ingress),
            ..self.spec("type", "LoadBalancer")
        }
    }

    pub fn object(&self) -> Value {
        let has_node_port = self.spec.get("type").is_none_or(|kind| kind != "ClusterIP")
            && self
                .spec
                .get("allocateLoadBalancerNodePorts")
                .is_none_or(|does| does == true);
        let mut ports = self.ports(self.own_port);
        for port in &mut ports {
            port["targetPort"] = self.target_port.into();
            if has_node_port {
                port["nodePort"] = self.node_port.into();
            }
        }
        let mut spec = json!({
            "type": "NodePort",
            "ipFamilies": self.families,
            "ipFamilyPolicy": if self.families.len() == 1 { "SingleStack" } else { "RequireDualStack" },
            "ports": ports,
        });
        for (field, value) in &self.spec {
            spec[field] = value.clone();
        }
        let mut object = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": self.name, "namespace": "default", "labels": self.labels, "annotations": self.annotations},
            "spec": spec,
        });
        if let Some(ingress) = &self.ingress {
            object["status"] = json!({"loadBalancer": {"ingress": ingress}});
        }
        object
    }

    /// The Service, and then its slices.
    pub fn objects(&self) -> Vec<Value> {
        [vec![self.object()], self.slices()].concat()
    }

    /// A slice for each family, holding all its endpoints.
    pub fn slices(&self) -> Vec<Value> {
        let slice = |&family| self.slice("main", family, &self.endpoints);
        self.families.iter().map(slice).collect()
    }

    /// One slice, told from the family's others by `suffix`. It inherits the Service's labels.
    pub fn slice(&self, suffix: &str, family: Family, endpoints: &[Endpoint]) -> Value {
        let mut labels = self.labels.clone();
        labels.insert(Self::SLICE_LABEL.into(), self.name.as_str().into());
        let endpoints: Vec<_> = endpoints
            .iter()
            .map(|endpoint| endpoint.object(family))
            .collect();
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": format!("{}-{suffix}-{family:?}", self.name).to_lowercase(),
                "namespace": "default",
                "labels": labels,
            },
            "addressType": family,
            "ports": self.ports(self.target_port),
            "endpoints": endpoints,
        })
    }

    fn ports(&self, port: u16) -> Vec<Value> {
        let named = |protocol| {
            let name = format!("{protocol:?}").to_lowercase();
            json!({"name": name, "protocol": protocol, "port": port})
        };
        self.protocols.iter().map(named).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    addresses: Addresses,
    node_name: String,
    pod_name: Option<String>,
    conditions: Value,
    hints: Map<String, Value>,
}

impl Endpoint {
    /// A ready endpoint.
    pub fn new(addresses: Addresses, node_name: &str) -> Self {
        Self {
            addresses,
            node_name: node_name.to_owned(),
            pod_name: None,
            conditions: json!({"ready": true, "serving": true, "terminating": false}),
            hints: Map::new(),
        }
    }

    pub fn of_pod(self, name: &str) -> Self {
        Self {
            pod_name: Some(name.to_owned()),
            ..self
        }
    }

    pub fn conditions(self, conditions: Value) -> Self {
        Self { conditions, ..self }
    }

    pub fn unready(self) -> Self {
        self.conditions(json!({"ready": false, "serving": false, "terminating": false}))
    }

    /// Shutting down, and still serving.
    pub fn terminating(self) -> Self {
        self.conditions(json!({"ready": false, "serving": true, "terminating": true}))
    }

    pub fn for_zone(self, zone: &str) -> Self {
        self.hint("forZones", zone)
    }

    pub fn for_node(self, node_name: &str) -> Self {
        self.hint("forNodes", node_name)
    }

    fn hint(mut self, kind: &str, name: &str) -> Self {
        self.hints.insert(kind.to_owned(), json!([{"name": name}]));
        self
    }

    fn object(&self, family: Family) -> Value {
        let mut endpoint = json!({
            "addresses": [self.addresses.of(family)],
            "nodeName": self.node_name,
            "conditions": self.conditions,
        });
        if let Some(name) = &self.pod_name {
            endpoint["targetRef"] = json!({"kind": "Pod", "namespace": "default", "name": name});
        }
        if !self.hints.is_empty() {
            endpoint["hints"] = self.hints.clone().into();
        }
        endpoint
    }
}
