//! The far end of one of the node's NICs.
//!
//! ```text
//! socket -> inject = feed -(XDP redirect)-> port = the node's uplink
//!                             (XDP sink) <- port
//! ```
//!
//! The redirect makes the node receive raw frames, as from a NIC, rather than socket buffers.

use std::{
    io::{ErrorKind, Read},
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, HashMap, MapData},
    programs::{Xdp, XdpMode},
};
use nix::{
    net::if_::if_nametoindex,
    sys::socket::{setsockopt, sockopt::RcvBufForce},
};
use nodeport_lab::link::{self, Device};
use socket2::Socket;

/// The length of the sink's keys.
const LONGEST_FRAME: usize = 84;
/// A data frame of IPv4, and its packet.
const SHORT_FRAME: usize = 64;
const SHORT_PACKET: usize = 50;
const CAPTURE_BUFFER: usize = 4 << 20;

#[derive(Clone, Copy)]
pub struct Equipment<'a> {
    pub object: &'a [u8],
    /// How many frames a sink can expect. A roomier table would evict more of the node's cache.
    pub capacity: u32,
    /// Our node runs kube-proxy too, as one with ClusterIPs must.
    pub has_kube_proxy: bool,
    pub agent_flags: &'a [&'a str],
}

impl Equipment<'_> {
    pub fn beside_kube_proxy(self) -> Self {
        Self {
            has_kube_proxy: true,
            ..self
        }
    }
}

/// One copy of the programs in `nodeport-ebpf`'s `wire`, attached for as long as it lives.
pub struct Programs(Ebpf);

impl Programs {
    /// Sends every frame that arrives on `from` out of the device `to` in the same namespace.
    pub fn redirect(equipment: &Equipment, from: Device, to: &str) -> Result<Self> {
        let mut loader = EbpfLoader::new();
        loader.map_max_entries("EXPECTED", equipment.capacity);
        let mut programs = Self(loader.load(equipment.object)?);
        let index = from.namespace.enter(|| Ok(if_nametoindex(to)?))?;
        let target = programs.0.map_mut("TARGET");
        Array::try_from(target.context("a wire map is missing")?)?.set(0, index, 0)?;
        programs.attach("redirect", from)?;
        Ok(programs)
    }

    fn attach(&mut self, name: &str, device: Device) -> Result<()> {
        let program = self.0.program_mut(name);
        let program: &mut Xdp = program.context("a wire program is missing")?.try_into()?;
        program.load()?;
        let attach = || Ok(program.attach(device.name, XdpMode::Driver)?);
        device.namespace.enter(attach).map(drop)
    }

    /// Only after the programs that use it are loaded.
    fn take_map(&mut self, name: &str) -> Result<aya::maps::Map> {
        self.0.take_map(name).context("a wire map is missing")
    }
}

pub struct Wire {
    expected: Mutex<HashMap<MapData, [u8; LONGEST_FRAME], u8>>,
    counted: Array<MapData, u64>,
    _programs: Programs,
    inject: Socket,
    capture: Socket,
}

impl Wire {
    pub fn behind(port: Device, equipment: &Equipment) -> Result<Self> {
        let [inject, feed] = ["i", "f"].map(|role| format!("{}{role}", port.name));
        let [inject, feed] = [&inject, &feed].map(|name| port.namespace.device(name));
        link::veth(inject, feed)?;
        let mut programs = Programs::redirect(equipment, feed, port.name)?;
        programs.attach("sink", port)?;

        let capture = port.packet_socket(libc::ETH_P_ALL as u16)?;
        capture.set_nonblocking(true)?;
        setsockopt(&capture, RcvBufForce, &CAPTURE_BUFFER)?;
        Ok(Self {
            expected: Mutex::new(programs.take_map("EXPECTED")?.try_into()?),
            counted: programs.take_map("COUNTED")?.try_into()?,
            _programs: programs,
            inject: inject.packet_socket(0)?,
            capture,
        })
    }

    pub fn send(&self, frame: &[u8]) -> Result<()> {
        self.inject.send(frame).context("cannot send a frame")?;
        Ok(())
    }

    /// From now on the sink counts these frames, and captures all others.
    pub fn expect(&self, frames: &[Vec<u8>]) -> Result<()> {
        let mut expected = self.expected.lock().unwrap_or_else(PoisonError::into_inner);
        for earlier in expected.keys().collect::<Vec<_>>() {
            expected.remove(&earlier?)?;
        }
        for frame in frames {
            // Outer ids and checksums differ from one packet to the next.
            let is_tunnelled =
                frame.len() > SHORT_FRAME && frame[12..14] == (libc::ETH_P_IP as u16).to_be_bytes();
            let frame = if is_tunnelled {
                &frame[frame.len() - SHORT_PACKET..]
            } else {
                frame
            };
            let mut key = [0; LONGEST_FRAME];
            key[..frame.len()].copy_from_slice(frame);
            expected.insert(key, 0, 0)?;
        }
        Ok(())
    }

    pub fn counted(&self) -> Result<u64> {
        Ok(self.counted.get(&0, 0)?)
    }

    /// Adds to `captured`, and returns how many frames that and the sink's count make.
    pub fn arrivals(&self, captured: &mut Vec<Vec<u8>>) -> Result<u64> {
        while let Some(frame) = self.captured()? {
            captured.push(frame);
        }
        Ok(self.counted()? + captured.len() as u64)
    }

    /// The next frame that arrived and was not expected.
    pub fn captured(&self) -> Result<Option<Vec<u8>>> {
        let mut frame = [0; 2 * LONGEST_FRAME];
        match (&self.capture).read(&mut frame) {
            Ok(length) => Ok(Some(frame[..length].to_vec())),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error).context("cannot capture a frame"),
        }
    }
}
