//! Any order of the same events ends in the same maps: the kernel's, so this needs root.

use std::{collections::BTreeMap, sync::Arc};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use nodeport::{
    dataplane::{flow_table::FLOWS, maps::Maps, pins::Pins, ports, programs::Programs},
    services::{
        catalog::{Affected, Catalog, Change},
        objects::{Name, Service, Slice},
        selector::LabelSelector,
        writer::Writer,
    },
};
use nodeport_common::{WirePort, interest::Bit};
use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed, TestRunner},
};
use serde_json::{from_value, json};

const OBJECTS: usize = 3;

/// Few names, UIDs and ports, so that they collide.
fn service(index: usize) -> impl Strategy<Value = Change> {
    let traits = (
        0..2,
        0..3,
        vec((30080..30083, any::<bool>()), 1..3),
        any::<bool>(),
        prop::bool::weighted(0.1),
    );
    option::weighted(0.8, traits).prop_map(move |traits| {
        let service = traits.and_then(|(uid, day, ports, is_local, is_others)| {
            let port = |&(number, is_udp): &(i32, bool)| json!({"port": 80, "nodePort": number, "protocol": if is_udp { "UDP" } else { "TCP" }});
            let object = json!({
                "metadata": {
                    "uid": format!("uid-{index}-{uid}"),
                    "creationTimestamp": format!("2026-01-0{}T00:00:00Z", day + 1),
                    "labels": if is_others { json!({"service.kubernetes.io/service-proxy-name": "x"}) } else { json!({}) },
                },
                "spec": {
                    "type": "NodePort",
                    "externalTrafficPolicy": if is_local { "Local" } else { "Cluster" },
                    "ports": ports.iter().map(port).collect::<Vec<_>>(),
                },
            });
            Service::new(from_value(object).unwrap(), &LabelSelector::default())
        });
        Change::Service(Name::new("default", &format!("service-{index}")), service)
    })
}

fn slice(index: usize) -> impl Strategy<Value = Change> {
    let traits = (0..OBJECTS, 0..2, vec((1..5, any::<[bool; 3]>()), 0..4));
    option::weighted(0.8, traits).prop_map(move |traits| {
        let slice = traits.and_then(|(service, uid, endpoints)| {
            let endpoint = |&(host, [ready, terminating, is_here]): &(i32, [bool; 3])| {
                json!({
                    "addresses": [format!("10.0.0.{host}")],
                    "conditions": {"ready": ready, "terminating": terminating},
                    "nodeName": if is_here { "me" } else { "other" },
                })
            };
            let name = format!("service-{service}");
            let object = json!({
                "metadata": {
                    "labels": {"kubernetes.io/service-name": name},
                    "ownerReferences": [{"apiVersion": "v1", "kind": "Service", "name": name, "uid": format!("uid-{service}-{uid}")}],
                },
                "addressType": "IPv4",
                "ports": [{"port": 80, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}],
                "endpoints": endpoints.iter().map(endpoint).collect::<Vec<_>>(),
            });
            Slice::new(from_value(object).unwrap(), "me")
        });
        Change::Slice(Name::new("default", &format!("slice-{index}")), slice)
    })
}

/// Each object's own changes stay in order, as a watch keeps them.
fn interleave(histories: &[Vec<Change>], picks: &[Index]) -> Vec<Change> {
    let mut remaining: Vec<_> = histories.iter().map(|history| &history[..]).collect();
    let mut changes = Vec::new();
    for pick in picks.iter().cycle() {
        remaining.retain(|history| !history.is_empty());
        if remaining.is_empty() {
            break;
        }
        changes.extend(pick.get_mut(&mut remaining).split_off_first().cloned());
    }
    changes
}

/// As a restarted agent would: over whatever the last one left.
fn run_agent(maps: &Arc<Maps>, batches: Vec<Vec<Change>>) -> String {
    let (mut catalog, mut writer) = (Catalog::default(), Writer::adopt(maps.clone()).unwrap());
    let mut affected = Affected::default();
    affected.keys.extend(writer.installed_keys());
    for batch in batches {
        batch
            .into_iter()
            .for_each(|change| catalog.apply(change, &mut affected));
        for key in std::mem::take(&mut affected).keys {
            writer.write(key, &catalog.wanted(key)).unwrap();
        }
    }
    assert_consistent(maps);
    format!("{:#?}", ports::all(maps).unwrap())
}

fn assert_consistent(maps: &Maps) {
    let is_set = |bit: Bit| bit.is_set_in(maps.interest.get(&bit.word()).unwrap().unwrap());
    let mut slots = BTreeMap::new();
    let mut backends = 0;
    for (key, _) in maps.services.entries().unwrap() {
        let (service, set) = ports::read_consistently(maps, key).unwrap().unwrap();
        let frontend = service.frontend;
        assert_eq!(set.len() as u32, frontend.set_size());
        assert_eq!(
            slots.insert(frontend.slot, key),
            None,
            "a slot has one port"
        );
        assert_eq!(
            maps.revisions.get(&frontend.slot).unwrap(),
            Some(frontend.revision)
        );
        assert!(is_set(Bit::of_node_port(WirePort::new(key.node_port))));
        assert!(
            set.iter()
                .flat_map(|backend| Bit::of_backend(&backend.address, backend.port))
                .all(is_set)
        );
        backends += set.len();
    }
    assert_eq!(
        maps.backends.count().unwrap(),
        backends,
        "no backend has leaked"
    );
}

fn private_maps(dir: &std::path::Path) -> Arc<Maps> {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS).expect("this test needs root");
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
    mount(Some("bpf"), dir, Some("bpf"), MsFlags::empty(), NONE).unwrap();
    let pins = Pins::new(&dir.join("nodeport"));
    pins.claim().unwrap();
    Programs::open(&pins, FLOWS, 2, false).unwrap();
    pins.mark_installed().unwrap();
    Arc::new(Maps::open(&pins).unwrap())
}

#[test]
fn any_order_of_events_ends_in_the_maps_of_a_fresh_list() {
    let maps = private_maps(&std::env::temp_dir());
    let services = (0..OBJECTS).map(|index| vec(service(index), 1..4).boxed());
    let histories: Vec<_> = services
        .chain((0..2 * OBJECTS).map(|index| vec(slice(index), 1..3).boxed()))
        .collect();
    let mut runner = TestRunner::new(Config {
        cases: 48,
        max_shrink_iters: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    });
    let result = runner.run(
        &(histories, vec(vec(any::<Index>(), 16), 2)),
        |(histories, orders)| {
            let (mut services, mut slices) = (
                std::collections::HashMap::new(),
                std::collections::HashMap::new(),
            );
            for last in histories
                .iter()
                .filter_map(|history| history.last().cloned())
            {
                match last {
                    Change::Service(name, service) => {
                        services.extend(service.map(|service| (name, service)))
                    }
                    Change::Slice(name, slice) => slices.extend(slice.map(|slice| (name, slice))),
                    _ => unreachable!(),
                }
            }
            let list = vec![Change::AllServices(services), Change::AllSlices(slices)];
            let expected = run_agent(&maps, vec![list.clone()]);
            let one_by_one = |picks| {
                interleave(&histories, picks)
                    .into_iter()
                    .map(|change| vec![change])
            };
            prop_assert_eq!(
                &run_agent(&maps, one_by_one(&orders[0]).collect()),
                &expected
            );
            // A watch that breaks off, and a relist that hides what was deleted meanwhile.
            let broken_off = one_by_one(&orders[1]).take(2 * OBJECTS).chain([list]);
            prop_assert_eq!(&run_agent(&maps, broken_off.collect()), &expected);
            Ok(())
        },
    );
    result.unwrap();
}
