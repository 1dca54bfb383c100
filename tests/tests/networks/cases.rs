//! Who dials what, and what comes of it.

use std::{
    collections::HashMap,
    fmt, io,
    net::{IpAddr, SocketAddr},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::ifaddrs::getifaddrs;
use nodeport_lab::{
    Addresses, Cni, Dial, Family, Host, Lab, Node, Pod, Protocol, Service, fresh_source_port,
    network::BALANCED,
};

const HOST_NETWORK_PORT: u16 = 9090;
const FIRST_PORT: u16 = 30_010;
/// Every Service has it, on the number of its node port less this.
const SHARED: Addresses = BALANCED.host(1);
const OWN_PORT_OFFSET: u16 = 22_000;
const HEALTH_CHECK_OFFSET: u16 = 2_000;
/// Most of a silent case is waiting.
const AT_ONCE: usize = 24;
const FRAGMENTED: usize = 4000;
pub const NO_FRAGMENTS: &str = "no fragmented datagram arrives";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    Outside,
    OnSubnet,
    Pod,
    Node,
}

/// As node-a sees it. The second pods are those on a secondary NIC, or with a bandwidth limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Local,
    /// Also the calling pod itself.
    SecondLocal,
    Remote,
    SecondRemote,
    LocalHostNetwork,
    RemoteHostNetwork,
    RemoteHostPort,
    None,
}

const BACKENDS: [Backend; 8] = {
    use Backend::*;
    [
        Local,
        SecondLocal,
        Remote,
        SecondRemote,
        LocalHostNetwork,
        RemoteHostNetwork,
        RemoteHostPort,
        None,
    ]
};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub caller: Caller,
    /// A position among the nodes.
    pub dialled: usize,
    /// The Service's own address, which leads to that node, in place of its node port.
    pub is_at_address: bool,
    pub backend: Backend,
    pub is_local_policy: bool,
    pub family: Family,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Seen {
    /// By whom, and who the backend took the client for.
    Answered(String, Source),
    Refused,
    Silence,
    /// Anything else, such as a transfer that stalls or a flow that splits.
    Broken(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Client,
    /// Any address of this node.
    Node(usize),
    Other(IpAddr),
}

impl Backend {
    pub fn node(self) -> Option<usize> {
        match self {
            Self::Local | Self::SecondLocal | Self::LocalHostNetwork => Some(0),
            Self::None => None,
            _ => Some(1),
        }
    }

    fn service(self, lab: &Lab, is_local_policy: bool) -> Service {
        let port = self.port(is_local_policy);
        let service = Service::new(&name_of(port), port).own_port(port - OWN_PORT_OFFSET);
        let service = match (self, is_local_policy) {
            (Self::SecondLocal | Self::RemoteHostNetwork, _) => service.external_ips(SHARED),
            (_, false) => service.load_balancer(SHARED),
            (_, true) => service
                .load_balancer(SHARED)
                .spec("healthCheckNodePort", port + HEALTH_CHECK_OFFSET),
        };
        let service = match (self, self.node().map(|position| &lab.nodes[position])) {
            (_, None) => service,
            (Self::Local | Self::Remote, Some(node)) => service.pods([&node.pods[0]]),
            (Self::SecondLocal | Self::SecondRemote, Some(node)) => service.pods([&node.pods[1]]),
            (Self::RemoteHostPort, Some(node)) => service
                .endpoints([node.endpoint()])
                .target_port(Cni::HOST_PORT),
            (_, Some(node)) => service
                .endpoints([node.endpoint()])
                .target_port(HOST_NETWORK_PORT),
        };
        if is_local_policy {
            service.local_policy()
        } else {
            service
        }
    }

    fn port(self, is_local_policy: bool) -> u16 {
        FIRST_PORT + 2 * self as u16 + u16::from(is_local_policy)
    }
}

impl Case {
    pub fn all() -> Vec<Self> {
        use Caller::*;
        let mut cases = Vec::new();
        for (caller, dialled, is_at_address) in [
            (Outside, 0, false),
            (OnSubnet, 0, false),
            (Pod, 0, false),
            (Pod, 1, false),
            (Node, 0, false),
            (Node, 1, false),
            (Outside, 0, true),
            (Pod, 0, true),
            (Node, 0, true),
        ] {
            for (backend, is_local_policy) in BACKENDS
                .into_iter()
                .flat_map(|backend| [(backend, false), (backend, true)])
            {
                for family in Family::ALL {
                    cases.extend(Protocol::ALL.map(|protocol| Self {
                        caller,
                        dialled,
                        is_at_address,
                        backend,
                        is_local_policy,
                        family,
                        protocol,
                    }));
                }
            }
        }
        cases
    }

    /// Zero at an address, as `list` has it.
    pub fn node_port(&self) -> u16 {
        match self.is_at_address {
            true => 0,
            false => self.backend.port(self.is_local_policy),
        }
    }

    pub fn service_name(&self) -> String {
        name_of(self.backend.port(self.is_local_policy))
    }

    pub fn address(&self) -> Option<SocketAddr> {
        let port = self.backend.port(self.is_local_policy) - OWN_PORT_OFFSET;
        self.is_at_address.then(|| SHARED.socket(self.family, port))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            caller,
            dialled,
            backend,
            family,
            protocol,
            ..
        } = self;
        let policy = if self.is_local_policy {
            "Local"
        } else {
            "Cluster"
        };
        let way = self
            .address()
            .map_or(format!("node {dialled}"), |address| address.to_string());
        write!(
            out,
            "{caller:?} by {way} to {backend:?}, {policy}, {protocol:?} {family:?}"
        )
    }
}

/// The Services and servers of every case.
pub struct Stage<'a> {
    lab: &'a Lab,
    neighbour: Host,
    node_of_address: HashMap<IpAddr, usize>,
    transfer: usize,
    _servers: Vec<nodeport_lab::Server>,
}

impl<'a> Stage<'a> {
    pub fn set(lab: &'a Lab, transfer: usize) -> Result<Self> {
        lab.announce()?;
        for backend in BACKENDS {
            [false, true]
                .into_iter()
                .try_for_each(|is_local| lab.cluster().apply(&backend.service(lab, is_local)))?;
        }
        // It takes the largest frames that a node may send, and sends none that a node may refuse.
        let neighbour = lab.add_lan_host("neighbour", 20)?;
        for device in [
            neighbour.namespace.device("eth0"),
            lab.fabric.device("neighbour"),
        ] {
            device.set("mtu 9001")?;
        }
        for ip in lab.nodes[0].addresses.both() {
            neighbour
                .namespace
                .ip(&format!("route add {ip} dev eth0 mtu 1500"))?;
        }
        let mut node_of_address = HashMap::new();
        for (position, node) in lab.nodes.iter().enumerate() {
            node_of_address.extend(addresses_of(node)?.into_iter().map(|ip| (ip, position)));
        }
        Ok(Self {
            lab,
            neighbour,
            node_of_address,
            transfer,
            _servers: lab
                .nodes
                .iter()
                .map(|node| node.serve(HOST_NETWORK_PORT))
                .collect::<Result<_>>()?,
        })
    }

    /// `patience` gives each case its time for an answer.
    pub fn play(&self, cases: &[Case], patience: impl Fn(usize) -> Duration + Sync) -> Vec<Seen> {
        let mut seen = Vec::new();
        // Bulk transfers overflow a veth's short XDP queue, and a datagram is sent only once.
        for protocol in Protocol::ALL {
            let next = AtomicUsize::new(0);
            let work = || {
                let positions = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                positions
                    .take_while(|&position| position < cases.len())
                    .filter(|&position| cases[position].protocol == protocol)
                    .map(|position| (position, self.see(&cases[position], patience(position))))
                    .collect::<Vec<_>>()
            };
            thread::scope(|scope| {
                let workers: Vec<_> = (0..AT_ONCE).map(|_| scope.spawn(work)).collect();
                for worker in workers {
                    seen.extend(worker.join().expect("no case panics"));
                }
            });
        }
        seen.sort_by_key(|&(position, _)| position);
        seen.into_iter().map(|(_, seen)| seen).collect()
    }

    fn see(&self, case: &Case, patience: Duration) -> Seen {
        let pod: &Pod = &self.lab.nodes[0].pods[1];
        let caller: &Host = match case.caller {
            Caller::Outside => &self.lab.client,
            Caller::OnSubnet => &self.neighbour,
            Caller::Pod => pod,
            Caller::Node => &self.lab.nodes[0],
        };
        let node = &self.lab.nodes[case.dialled];
        let target = case
            .address()
            .unwrap_or(node.addresses.socket(case.family, case.node_port()));
        let dial =
            Dial::new(&caller.namespace, case.protocol, target).source_port(fresh_source_port());
        let first = dial
            .timeout(patience)
            .connect()
            .and_then(|mut connection| Ok((connection.echo(b"first")?, connection)));
        let (answer, mut connection) = match first {
            Ok(opened) => opened,
            Err(error) => {
                return match error.downcast_ref().map(io::Error::kind) {
                    Some(io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock) => Seen::Silence,
                    Some(io::ErrorKind::ConnectionRefused) => Seen::Refused,
                    _ => Seen::Broken(error.root_cause().to_string()),
                };
            }
        };
        let mut rest = || {
            let later = match case.protocol {
                Protocol::Tcp => {
                    connection.set_timeout(nodeport_lab::wait::PATIENCE)?;
                    connection
                        .download(self.transfer)
                        .and_then(|_| connection.upload(self.transfer))?
                }
                // The first tells the sender of a narrower path.
                Protocol::Udp => (0..3)
                    .find_map(|_| connection.echo(&[7; FRAGMENTED]).ok())
                    .ok_or(anyhow::anyhow!(NO_FRAGMENTS))?,
            };
            ensure!(later == answer, "the flow splits");
            Ok(())
        };
        if let Err(error) = rest() {
            return Seen::Broken(error.root_cause().to_string());
        }
        let source = match (
            answer.peer.ip(),
            self.node_of_address.get(&answer.peer.ip()),
        ) {
            (_, Some(&position)) => Source::Node(position),
            (ip, None) if ip == caller.addresses.of(case.family) => Source::Client,
            (ip, None) => Source::Other(ip),
        };
        Seen::Answered(answer.pod, source)
    }
}

fn name_of(node_port: u16) -> String {
    format!("case-{node_port}")
}

fn addresses_of(node: &Node) -> Result<Vec<IpAddr>> {
    node.namespace.enter(|| {
        let addresses = getifaddrs()?.filter_map(|entry| {
            let address = entry.address?;
            let v4 = address.as_sockaddr_in().map(|socket| socket.ip().into());
            v4.or(address.as_sockaddr_in6().map(|socket| socket.ip().into()))
        });
        Ok(addresses.collect())
    })
}
