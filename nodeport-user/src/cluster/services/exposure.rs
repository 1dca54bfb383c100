//! A Service's ways in beside its node ports, and who may use them.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use nodeport_common::AddressKind;

use super::objects::Port;
use crate::text::{quoted, some_of};

pub(crate) const SOURCE_RANGES: &str = "nodeport/source-ranges";
pub(super) const MASQUERADE: &str = "nodeport/masquerade";
const MISTAKES_NAMED: usize = 3;

/// Sorted, with none inside another.
pub(crate) type Ranges = Arc<[IpNet]>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Exposure {
    /// An address that is of both kinds is here twice.
    pub addresses: Vec<(IpAddr, AddressKind)>,
    /// Its own, which it has at those addresses.
    pub ports: Vec<Port>,
    pub load_balancer_ranges: Ranges,
    pub node_port_ranges: Option<Ranges>,
    pub mistakes: Vec<String>,
}

impl Exposure {
    /// `None` for the many Services that have nothing of the kind.
    pub(super) fn of(service: &core::Service) -> Option<Box<Self>> {
        let spec = service.spec.as_ref()?;
        let annotations = service.metadata.annotations.as_ref();
        let (node_port_ranges, mistakes) = annotations.map(read_annotations).unwrap_or_default();
        let addresses = addresses(service, spec);
        let own_ports = spec
            .ports
            .iter()
            .flatten()
            .filter(|_| !addresses.is_empty());
        let listed = spec.load_balancer_source_ranges.iter().flatten();
        let exposure = Self {
            ports: own_ports
                .filter_map(|port| {
                    Port::new(port.name.clone(), port.protocol.as_deref(), Some(port.port))
                })
                .collect(),
            addresses,
            load_balancer_ranges: IpNet::aggregate(
                &listed
                    .filter_map(|range| range.trim().parse().ok())
                    .collect(),
            )
            .into(),
            node_port_ranges,
            mistakes,
        };
        (exposure != Self::default()).then(|| Box::new(exposure))
    }
}

/// As kube-proxy has them: not host names, nor addresses whose load balancer is a proxy.
fn addresses(service: &core::Service, spec: &core::ServiceSpec) -> Vec<(IpAddr, AddressKind)> {
    let kind = spec.type_.as_deref();
    if kind == Some("ExternalName") || spec.cluster_ip.as_deref() == Some("None") {
        return Vec::new();
    }
    let status = service
        .status
        .iter()
        .filter(|_| kind == Some("LoadBalancer"));
    let ingress = status
        .flat_map(|status| &status.load_balancer)
        .flat_map(|status| status.ingress.iter().flatten());
    let routed = ingress.filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy"));
    let listed = (routed
        .flat_map(|ingress| &ingress.ip)
        .map(|ip| (ip, AddressKind::LoadBalancer)))
    .chain(
        spec.external_ips
            .iter()
            .flatten()
            .map(|ip| (ip, AddressKind::ExternalIp)),
    );
    let parsed = listed
        .filter_map(|(ip, kind)| Some((ip.trim().parse::<IpAddr>().ok()?.to_canonical(), kind)));
    parsed.filter(|&(ip, _)| is_ordinary(ip)).collect()
}

/// The API server keeps these out of `externalIPs`, but not out of a status.
fn is_ordinary(ip: IpAddr) -> bool {
    let is_link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_link_local || ip.is_unspecified() || ip.is_loopback() || ip.is_multicast())
}

/// The node ports' ranges, if they have any, and what is wrong. A mistake admits nobody.
pub(crate) fn read_annotations(
    annotations: &BTreeMap<String, String>,
) -> (Option<Ranges>, Vec<String>) {
    let is_stray = |name: &&String| {
        let name = name.as_str();
        name.to_ascii_lowercase().starts_with("nodeport/")
            && ![SOURCE_RANGES, MASQUERADE].contains(&name)
    };
    let strays = annotations.keys().filter(is_stray);
    let mut mistakes: Vec<_> = strays
        .map(|name| {
            format!(
                "the annotation {} is ignored: there are only {SOURCE_RANGES} and {MASQUERADE}",
                quoted(name)
            )
        })
        .collect();
    let Some(list) = annotations.get(SOURCE_RANGES) else {
        return (None, mistakes);
    };
    let items = list
        .split(|c: char| c == ',' || c.is_whitespace())
        .filter(|item| !item.is_empty());
    let (mut ranges, mut faults) = (Vec::new(), Vec::new());
    for item in items {
        match parse_range(item) {
            Ok(range) => ranges.push(range),
            Err(fault) => faults.push(format!("{} {fault}", quoted(item))),
        }
    }
    if !faults.is_empty() {
        let faults = some_of(faults, MISTAKES_NAMED);
        mistakes.push(format!(
            "in the annotation {SOURCE_RANGES}, {faults}; such an item admits nobody"
        ));
    } else if ranges.is_empty() {
        mistakes.push(format!(
            "the annotation {SOURCE_RANGES} is empty, so it admits no outside client"
        ));
    }
    (Some(IpNet::aggregate(&ranges).into()), mistakes)
}

/// Bits beyond the prefix suggest a lost digit, which would admit far more than was meant.
fn parse_range(text: &str) -> Result<IpNet, String> {
    let (address, length) = text
        .split_once('/')
        .map_or((text, None), |(address, length)| (address, Some(length)));
    let range = address
        .parse::<IpAddr>()
        .ok()
        .and_then(|address| match length {
            Some(length) => IpNet::new(address, length.parse().ok()?).ok(),
            None => Some(address.into()),
        });
    match range.ok_or("is not a CIDR")? {
        range if range.addr().to_canonical() != range.addr() => {
            Err("is IPv4 in IPv6's form".to_owned())
        }
        range if range != range.trunc() => Err(format!(
            "has bits beyond its prefix (is {} meant?)",
            range.trunc()
        )),
        range => Ok(range),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(list: &str) -> (String, String) {
        let (ranges, mistakes) =
            read_annotations(&[(SOURCE_RANGES.to_owned(), list.to_owned())].into());
        (some_of(ranges.unwrap().iter(), 9), mistakes.concat())
    }

    #[test]
    fn a_list_reads_the_same_however_it_is_laid_out() {
        for list in [
            "10.0.0.0/8,192.0.2.7,fd00::/8",
            " 10.0.0.0/8 ,\r\n\t192.0.2.7/32\u{a0}FD00::/8, 10.1.0.0/16,\n",
        ] {
            assert_eq!(
                read(list),
                (
                    "10.0.0.0/8, 192.0.2.7/32, fd00::/8".to_owned(),
                    String::new()
                )
            );
        }
    }

    #[test]
    fn a_mistake_is_named_and_admits_nobody() {
        for item in [
            "192.0.2.128/2",
            "192.0.2/24",
            "010.0.0.0/8",
            "10.0.0.0/33",
            "10.0.0.0/",
            "::ffff:0:0/96",
            "all",
        ] {
            let (ranges, mistakes) = read(&format!("198.51.100.0/24, {item}"));
            assert!(
                ranges == "198.51.100.0/24" && mistakes.contains(item),
                "{ranges} {mistakes}"
            );
        }
        assert!(read(" ").1.contains("is empty"));
        let (ranges, mistakes) =
            read_annotations(&[("nodeport/source-range".to_owned(), String::new())].into());
        assert!(ranges.is_none() && mistakes[0].contains("is ignored"));
    }
}
