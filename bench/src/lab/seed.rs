//! Fills a cluster by writing to etcd, as a restore would. The API server takes minutes to create
//! 20,000 Services, so it is asked only to complete one of each object, which is then copied.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use nodeport_lab::{Api, Namespace, eventually};
use serde_json::{Value, json};

use super::{
    cluster::{SERVICES_PATH, SLICES_PATH, node_port_range, numbered_service},
    topology::Frontend,
};
use crate::progress;

const ETCD_TRANSACTIONS: &str = "http://127.0.0.1:2379/v3/kv/txn";
/// The most that etcd takes in one transaction.
const BATCH: usize = 128;
const FIRST_CLUSTER_IP: Ipv4Addr = Ipv4Addr::new(10, 96, 1, 0);
const ADDRESSES_PATH: &str = "/apis/networking.k8s.io/v1/ipaddresses";

struct Kind {
    api_path: &'static str,
    etcd_folder: &'static str,
    make: fn(u16) -> Value,
}

/// The addresses come first, or the API server would repair each Service's lack of one.
const KINDS: [Kind; 3] = [
    Kind {
        api_path: ADDRESSES_PATH,
        etcd_folder: "ipaddresses",
        make: address,
    },
    Kind {
        api_path: SERVICES_PATH,
        etcd_folder: "services/specs/default",
        make: service,
    },
    Kind {
        api_path: SLICES_PATH,
        etcd_folder: "endpointslices/default",
        make: slice,
    },
];

/// Writes the first `count` numbered Services. `etcd` is the namespace that etcd runs in.
pub fn write(etcd: &Namespace, api: &Api, count: u16) -> Result<()> {
    let complete = |kind: &Kind| {
        api.call(
            "POST",
            &format!("{}?dryRun=All", kind.api_path),
            Some(&(kind.make)(0)),
        )
    };
    let templates = KINDS.iter().map(complete).collect::<Result<Vec<_>>>()?;
    put(
        etcd,
        [("ranges/servicenodeports".to_owned(), port_allocation(count))].into_iter(),
    )?;
    let numbers: Vec<_> = (0..count).collect();
    for (index, (kind, template)) in KINDS.iter().zip(templates).enumerate() {
        for batch in numbers.chunks(BATCH) {
            progress::count(kind.etcd_folder, batch[0].into(), numbers.len());
            let entry = |&number| {
                let mut object = template.clone();
                overlay(&mut object, (kind.make)(number));
                object["metadata"]["uid"] =
                    format!("{index:08}-0000-4000-8000-{number:012}").into();
                (format!("{}/{}", kind.etcd_folder, name(&object)), object)
            };
            put(etcd, batch.iter().map(entry))?;
        }
        let last = format!(
            "{}/{}?resourceVersion=0",
            kind.api_path,
            name(&(kind.make)(count - 1))
        );
        eventually("the API server has cached them", || {
            api.call("GET", &last, None)
        })?;
    }
    Ok(())
}

fn put(etcd: &Namespace, entries: impl Iterator<Item = (String, Value)>) -> Result<()> {
    let operation = |(key, object): (String, Value)| {
        let [key, value] =
            [format!("/registry/{key}"), object.to_string()].map(|text| BASE64.encode(text));
        json!({"requestPut": {"key": key, "value": value}})
    };
    let body = json!({"success": entries.map(operation).collect::<Vec<_>>()}).to_string();
    let request = ureq::post(ETCD_TRANSACTIONS).config().proxy(None).build();
    etcd.enter(|| request.send(body).map(drop).context("cannot write to etcd"))
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

fn cluster_ip(number: u16) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST_CLUSTER_IP.to_bits() + u32::from(number))
}

fn service(number: u16) -> Value {
    let (service, address) = (
        numbered_service(Frontend::numbered(number)),
        cluster_ip(number),
    );
    service
        .spec("clusterIP", json!(address))
        .spec("clusterIPs", json!([address]))
        .object()
}

fn slice(number: u16) -> Value {
    numbered_service(Frontend::numbered(number))
        .slices()
        .remove(0)
}

fn address(number: u16) -> Value {
    let owner = numbered_service(Frontend::numbered(number)).name;
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "IPAddress",
        "metadata": {
            "name": cluster_ip(number),
            "labels": {
                "ipaddress.kubernetes.io/ip-family": "IPv4",
                "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
            },
        },
        "spec": {"parentRef": {"resource": "services", "namespace": "default", "name": owner}},
    })
}

/// The allocator's bitmap is a big-endian number, with the lowest port in its lowest bit.
fn port_allocation(count: u16) -> Value {
    let mut bitmap = vec![(1 << (count % 8)) - 1];
    bitmap.resize(1 + usize::from(count / 8), u8::MAX);
    json!({"apiVersion": "v1", "kind": "RangeAllocation", "range": node_port_range(), "data": BASE64.encode(bitmap)})
}

/// Sets what `own` has, and keeps what only `base` has.
fn overlay(base: &mut Value, own: Value) {
    match own {
        Value::Object(fields) => fields
            .into_iter()
            .for_each(|(name, field)| overlay(&mut base[name], field)),
        own => *base = own,
    }
}
