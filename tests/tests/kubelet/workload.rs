//! A Deployment behind a NodePort Service, and its outside client.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, Write},
    net::TcpStream,
    panic,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nodeport_lab::{
    Family, Node,
    kubelet::{BUSYBOX_IMAGE, KubeletLab},
    wait::{PATIENCE, within},
};
use serde_json::{Value, json};

use crate::agents::{ROLLOUT, name_of, settled_pods};

pub const NODE_PORT: u16 = 30080;
const TARGET_PORT: u16 = 8080;
const LONGEST_LOAD: Duration = Duration::from_secs(600);

/// Creates, scales or rolls the Deployment, and waits until exactly its pods answer on every node.
pub fn deploy(lab: &KubeletLab, replicas: usize, version: &str) -> Result<()> {
    let greet_and_echo = "echo $HOSTNAME; exec /busybox cat";
    let port = TARGET_PORT.to_string();
    lab.cluster().apply_object(&json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web", "namespace": "default"},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": "web"}},
            "strategy": {"rollingUpdate": {"maxSurge": "100%"}},
            "template": {
                "metadata": {"labels": {"app": "web", "version": version}},
                "spec": {
                    "terminationGracePeriodSeconds": 1,
                    "containers": [{
                        "name": "web",
                        "image": BUSYBOX_IMAGE,
                        "command": ["/busybox", "nc", "-ll", "-p", port, "-e", "/busybox", "sh", "-c", greet_and_echo],
                        "readinessProbe": {"tcpSocket": {"port": TARGET_PORT}, "periodSeconds": 1, "failureThreshold": 30},
                    }],
                },
            },
        },
    }))?;
    lab.cluster().apply_object(&service())?;
    within(ROLLOUT, "only the new pods are left", || {
        let pods = settled_pods(lab, "default", "app=web", replicas)?;
        let is_new = pods
            .iter()
            .all(|pod| pod["metadata"]["labels"]["version"] == version);
        ensure!(is_new, "an old one remains");
        Ok(())
    })?;
    every_pod_answers(lab)
}

pub fn service() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "web", "namespace": "default"},
        "spec": {
            "type": "NodePort",
            "selector": {"app": "web"},
            "ports": [{"port": 80, "protocol": "TCP", "targetPort": TARGET_PORT, "nodePort": NODE_PORT}],
        },
    })
}

pub fn is_refused(lab: &KubeletLab, node: &Node) -> Result<()> {
    let failure = Call::to(lab, node).err();
    let failure = failure.with_context(|| format!("{} still answers", node.name()))?;
    let kind = failure.downcast_ref().map(io::Error::kind);
    ensure!(
        kind == Some(io::ErrorKind::ConnectionRefused),
        "{failure:#}"
    );
    Ok(())
}

pub fn every_pod_answers(lab: &KubeletLab) -> Result<()> {
    let pods = lab.find_pods("default", "app=web")?;
    let expected: BTreeSet<_> = pods.iter().map(name_of).collect();
    lab.nodes.iter().try_for_each(|node| {
        within(
            ROLLOUT,
            &format!("{expected:?} answer on {}", node.name()),
            || {
                let answered = (0..30).map(|_| Ok(Call::to(lab, node)?.pod));
                let answered: BTreeSet<_> = answered.collect::<Result<_>>()?;
                ensure!(answered == expected, "{answered:?} did");
                Ok(())
            },
        )
    })
}

/// A connection from the outside client.
pub struct Call {
    stream: BufReader<TcpStream>,
    pod: String,
}

impl Call {
    pub fn to(lab: &KubeletLab, node: &Node) -> Result<Self> {
        let target = node.addresses.socket(Family::V4, NODE_PORT);
        let connect = || Ok(TcpStream::connect_timeout(&target, PATIENCE)?);
        let stream = lab.client.namespace.enter(connect)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut stream = BufReader::new(stream);
        let pod = read_line(&mut stream)?;
        Ok(Self { stream, pod })
    }

    fn echo(&mut self, text: &str) -> Result<()> {
        self.stream
            .get_mut()
            .write_all(format!("{text}\n").as_bytes())?;
        let echoed = read_line(&mut self.stream)?;
        ensure!(echoed == text, "{} echoed {echoed:?}", self.pod);
        Ok(())
    }
}

fn read_line(stream: &mut impl BufRead) -> Result<String> {
    Ok(stream.lines().next().context("the pod hung up")??)
}

/// Runs `change` while the client keeps opening connections through every node, and using old ones.
/// One failed connection fails it.
pub fn under_load(lab: &KubeletLab, change: impl FnOnce() -> Result<()>) -> Result<()> {
    let calls = lab
        .nodes
        .iter()
        .cycle()
        .take(8)
        .map(|node| Call::to(lab, node));
    let mut held: Vec<_> = calls.collect::<Result<_>>()?;
    let (is_over, started) = (AtomicBool::new(false), Instant::now());
    let load = || -> Result<usize> {
        let mut opened = 0;
        loop {
            let is_last = is_over.load(Ordering::SeqCst);
            for node in &lab.nodes {
                let call = Call::to(lab, node).and_then(|mut call| call.echo("new"));
                call.with_context(|| format!("connection {opened}, through {}", node.name()))?;
                opened += 1;
            }
            let old = held.iter_mut().try_for_each(|call| call.echo("held"));
            old.context("a connection from before the change")?;
            if is_last {
                return Ok(opened);
            }
            ensure!(started.elapsed() < LONGEST_LOAD, "the change has not ended");
            // Leaves the kubelets some CPU.
            thread::sleep(Duration::from_millis(10));
        }
    };
    thread::scope(|scope| {
        let load = scope.spawn(load);
        let changed = change();
        is_over.store(true, Ordering::SeqCst);
        let opened = load
            .join()
            .unwrap_or_else(|cause| panic::resume_unwind(cause))?;
        eprintln!("        {opened} connections, none failed");
        changed
    })
}
