//! The ports that manifests hard-code.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    path::{Path, PathBuf},
};

use k8s_openapi::api::core::v1::Service;

use kube::ResourceExt;

use crate::cluster::{
    allocation::{Owner, Role, workloads::Labels},
    manifest::{
        Inventory, Located, LocatedWorkload, ManifestError, Object, Source, Unread, Violation,
    },
    services::exposure::{SOURCE_RANGES, read_annotations},
};

const STANDARD_INPUT: &str = "<stdin>";

#[derive(Default)]
pub struct Input {
    /// In the order in which they would be applied.
    pub(super) services: Vec<Definition>,
    pub(super) workloads: Vec<LocatedWorkload>,
    unread: Vec<Unread>,
    pub errors: Vec<ManifestError>,
}

/// One Service in one manifest.
pub(super) struct Definition {
    pub file: String,
    pub namespace: String,
    /// `namespace/name`
    pub service: String,
    pub claims: Vec<Claim>,
    /// Whether it leaves a port to the allocator, which on an update keeps the old number.
    pub has_automatic_ports: bool,
    pub selector: Labels,
    /// Each with its line.
    pub violations: Vec<(usize, Violation)>,
    /// In its annotations, each with its line.
    pub mistakes: Vec<(usize, String)>,
}

/// One hard-coded number.
pub(super) struct Claim {
    pub port: u16,
    pub line: usize,
    pub role: Role,
    /// The `port` and `protocol` beside a `nodePort`.
    pub front: Option<(i32, String)>,
    /// What the Service lacks for the API server to accept this field.
    pub requires: Option<&'static str>,
}

impl Input {
    /// Reads files, folders and `-`. A file that is named twice counts once.
    pub fn read(sources: &[PathBuf], namespace: &str) -> Self {
        let mut input = Self::default();
        let mut seen = HashMap::new();
        for source in sources {
            let earlier_errors = input.errors.len();
            let (label, objects, hint) = if source == Path::new("-") {
                let label = Path::new(STANDARD_INPUT);
                let manifest = Inventory::of_stream(label, io::stdin().lock(), namespace);
                (
                    label,
                    input.add(label, manifest),
                    "did the command before it fail?",
                )
            } else {
                let found = Source::find(source, sources).map_err(|error| input.errors.push(error));
                let Source { files, unread } = found.unwrap_or_default();
                let mut objects = unread.len();
                input.unread.extend(unread);
                for file in files {
                    objects += *seen
                        .entry(file.canonicalize().unwrap_or_else(|_| file.clone()))
                        .or_insert_with(|| input.add(&file, Inventory::of_file(&file, namespace)));
                }
                (
                    source.as_path(),
                    objects,
                    "in folders, only .yaml, .yml and .json files count",
                )
            };
            // A failed `helm template` must not pass for a clean result, whatever is read beside it.
            if objects == 0 && input.errors.len() == earlier_errors {
                input.errors.push(ManifestError {
                    path: label.to_owned(),
                    line: None,
                    cause: format!("holds no Kubernetes objects; {hint}"),
                });
            }
        }
        input
    }

    /// Returns the number of objects, of every kind.
    fn add(&mut self, file: &Path, inventory: Result<Inventory, ManifestError>) -> usize {
        let Inventory {
            manifest,
            workloads,
            unread,
        } = inventory
            .map_err(|error| self.errors.push(error))
            .unwrap_or_default();
        let objects = manifest.objects.len() + manifest.skipped + unread.len();
        self.workloads.extend(workloads);
        self.unread.extend(unread);
        for found in &manifest.objects {
            if let Object::Service(service) = &found.object {
                self.services.push(Definition::new(file, service, found));
            }
        }
        objects
    }

    pub(crate) fn unread(&self) -> &[Unread] {
        &self.unread
    }

    pub(crate) fn host_ports(&self) -> BTreeSet<u16> {
        let declared = self
            .workloads
            .iter()
            .flat_map(|found| &found.workload.ports);
        declared.map(|declared| declared.port).collect()
    }

    /// Whether the input gives this port to this very Service, and to no other.
    pub(crate) fn gives(&self, owner: &Owner) -> bool {
        let has_port = |definition: &&Definition| {
            definition
                .claims
                .iter()
                .any(|claim| claim.port == owner.port)
        };
        let mut claimants = self.services.iter().filter(has_port).peekable();
        claimants.peek().is_some()
            && claimants.all(|definition| definition.service == owner.service)
    }

    pub(crate) fn ports(&self) -> BTreeSet<u16> {
        let claims = self
            .services
            .iter()
            .flat_map(|definition| &definition.claims);
        claims.map(|claim| claim.port).collect()
    }

    /// Where to ask the allocator: in `preferred`, and then in the input's other namespaces.
    pub(crate) fn namespaces_from<'a>(&'a self, preferred: &'a str) -> Vec<&'a str> {
        let mut others = self.namespaces();
        others.remove(preferred);
        [preferred].into_iter().chain(others).collect()
    }

    /// The namespaces of the Services that hard-code a port.
    pub(super) fn namespaces(&self) -> BTreeSet<&str> {
        let claiming = self
            .services
            .iter()
            .filter(|definition| !definition.claims.is_empty());
        claiming
            .map(|definition| definition.namespace.as_str())
            .collect()
    }
}

impl Definition {
    fn new(file: &Path, service: &Service, found: &Located) -> Self {
        let spec = service.spec.clone().unwrap_or_default();
        let fixed = |port: Option<i32>| u16::try_from(port?).ok().filter(|&port| port != 0);
        let kind = spec.type_.as_deref().unwrap_or_default();
        let has_node_ports = matches!(kind, "NodePort" | "LoadBalancer");
        let has_health_check =
            kind == "LoadBalancer" && spec.external_traffic_policy.as_deref() == Some("Local");
        let ports = spec.ports.unwrap_or_default();

        let node_ports = ports.iter().enumerate().filter_map(|(index, port)| {
            let protocol = port.protocol.as_deref().filter(|name| !name.is_empty());
            Some(Claim {
                port: fixed(port.node_port)?,
                line: found.line_of(&format!("spec.ports[{index}].nodePort")),
                role: Role::NodePort,
                front: Some((port.port, protocol.unwrap_or("TCP").to_owned())),
                requires: (!has_node_ports).then_some("type NodePort or LoadBalancer"),
            })
        });
        let health_check = fixed(spec.health_check_node_port).map(|port| Claim {
            port,
            line: found.line_of("spec.healthCheckNodePort"),
            role: Role::HealthCheckNodePort,
            front: None,
            requires: (!has_health_check)
                .then_some("type LoadBalancer and externalTrafficPolicy Local"),
        });

        let namespace = service.metadata.namespace.clone().unwrap_or_default();
        Self {
            file: file.display().to_string(),
            service: format!(
                "{namespace}/{}",
                service.metadata.name.as_deref().unwrap_or_default()
            ),
            namespace,
            has_automatic_ports: (has_health_check && health_check.is_none())
                || (has_node_ports && ports.iter().any(|port| fixed(port.node_port).is_none())),
            claims: node_ports.chain(health_check).collect(),
            selector: spec.selector.unwrap_or_default(),
            violations: (found.violations().into_iter())
                .map(|violation| (found.line_of(&violation.field), violation))
                .collect(),
            mistakes: (read_annotations(service.annotations()).1.into_iter())
                .map(|mistake| {
                    (
                        found.line_of(&format!("metadata.annotations.{SOURCE_RANGES}")),
                        mistake,
                    )
                })
                .collect(),
        }
    }
}
