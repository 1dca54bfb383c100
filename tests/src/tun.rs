//! A link with no Ethernet header, as WireGuard's and IPIP's are.

use std::{
    fs::File,
    io::{self, PipeReader, Read, Write},
    mem,
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result};

use crate::{
    link::Device,
    traffic::worker::{Worker, readable},
};

/// Two tun devices and the thread that copies packets between them. Dropping it removes them.
pub struct Relay {
    _worker: Worker,
}

impl Relay {
    pub fn start(near: Device, far: Device) -> Result<Self> {
        let ends = [open(near)?, open(far)?];
        Ok(Self {
            _worker: Worker::start(move |stop| relay(&ends, stop))?,
        })
    }
}

fn relay(ends: &[File; 2], stop: &PipeReader) -> io::Result<()> {
    let mut packet = vec![0; usize::from(u16::MAX)];
    while let Some(ready) = readable(&ends.each_ref().map(AsFd::as_fd), stop)? {
        for from in ready {
            let length = (&ends[from]).read(&mut packet)?;
            // A device that is down loses the packet, as a wire would.
            let _ = (&ends[1 - from]).write(&packet[..length]);
        }
    }
    Ok(())
}

fn open(device: Device) -> Result<File> {
    let tun = device.namespace.enter(|| {
        let tun = File::options().read(true).write(true).open("/dev/net/tun");
        tun.context("cannot open /dev/net/tun")
    })?;
    // SAFETY: `ifreq` is plain data, for which all zeroes is a valid value.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    let name = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
    for (slot, byte) in name.iter_mut().zip(device.name.bytes()) {
        *slot = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    let status = unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
    nix::errno::Errno::result(status).with_context(|| format!("cannot create {}", device.name))?;
    device.set("up")?;
    Ok(tun)
}
