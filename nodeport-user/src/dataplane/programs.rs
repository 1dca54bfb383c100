//! Loads the embedded programs over the pinned maps.

use std::{
    collections::HashMap,
    os::fd::{AsFd, OwnedFd},
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    programs::{Program, ProgramError},
    util::KernelVersion,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::{
    flow_table::FLOWS,
    maps::Maps,
    memlock,
    pins::{NEEDED_RIGHTS, Pins},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/dataplane.o"));

pub const XDP: &str = "nodeport_xdp";
/// In its place where the kernel has no frames of several buffers.
const XDP_OF_ONE_BUFFER: &str = "nodeport_xdp_1";
pub const INGRESS: &str = "nodeport_in";
pub const EGRESS: &str = "nodeport_out";
pub const INGRESS_L3: &str = "nodeport_in_l3";
pub const EGRESS_L3: &str = "nodeport_out_l3";
pub const EXPIRE: &str = "nodeport_expire";

static PREPARED_LOADER: Mutex<Option<EbpfLoader<'static>>> = Mutex::new(None);

pub struct Programs {
    ebpf: Ebpf,
    loaded: HashMap<&'static str, Arc<OwnedFd>>,
}

pub fn require_supported_kernel() -> Result<KernelVersion> {
    let version = KernelVersion::current()
        .map_err(|error| anyhow!("cannot tell the kernel's version: {error}"))?;
    ensure!(
        version >= KernelVersion::new(5, 10, 0),
        "Linux {version} is too old; nodeport needs 5.10 or later"
    );
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    ensure!(
        read("/sys/kernel/realtime").trim() != "1"
            && !read("/proc/sys/kernel/version").contains("PREEMPT_RT"),
        "this is a PREEMPT_RT kernel, where one packet can interrupt the programs' work on another; \
         boot a kernel without it, or leave this node to kube-proxy"
    );
    Ok(version)
}

/// Each new loader of aya parses the kernel's BTF if it can open it, which takes some 20 MiB, and our
/// programs need none. So this one is made while no file can be opened: call it before any thread starts.
pub fn prepare_loader() -> Result<()> {
    // The layout's map comes before the others, and the user's other maps may have used up the limit.
    memlock::raise();
    let (usual, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, 0, most)?;
    let loader = new_loader();
    setrlimit(Resource::RLIMIT_NOFILE, usual, most)?;
    if let Ok(mut slot) = PREPARED_LOADER.lock() {
        *slot = Some(loader);
    }
    Ok(())
}

fn new_loader<'a>() -> EbpfLoader<'a> {
    let mut loader = EbpfLoader::new();
    loader.btf(None);
    loader
}

impl Programs {
    /// Opens the pinned maps and creates the missing ones, the flow table under the name
    /// `flows_pin`. No program is verified yet.
    pub fn open(
        pins: &Pins,
        flows_pin: &str,
        flow_entries: u32,
        with_diagnostics: bool,
    ) -> Result<Self> {
        Self::open_for(pins, flows_pin, flow_entries, with_diagnostics, false)
    }

    /// Without `with_frontends` the programs know only node ports, and pay nothing for the others.
    pub(crate) fn open_for(
        pins: &Pins,
        flows_pin: &str,
        flow_entries: u32,
        with_diagnostics: bool,
        with_frontends: bool,
    ) -> Result<Self> {
        let path = |name| pins.path(if name == FLOWS { flows_pin } else { name });
        let paths = Maps::pinned_names().map(|name| (name, path(name)));
        Self::with_pins(
            paths.collect(),
            flow_entries,
            with_diagnostics,
            with_frontends,
        )
    }

    /// Over maps of its own, which go when it does.
    pub fn open_unpinned() -> Result<Self> {
        Self::with_pins(Vec::new(), 1, false, true)
    }

    fn with_pins(
        pins: Vec<(&'static str, PathBuf)>,
        flow_entries: u32,
        with_diagnostics: bool,
        with_frontends: bool,
    ) -> Result<Self> {
        require_supported_kernel()?;
        memlock::raise();
        let log_level = if with_diagnostics { u8::MAX } else { 0 };
        let has_frontends = u8::from(with_frontends);
        let prepared = PREPARED_LOADER.lock().ok().and_then(|mut slot| slot.take());
        let mut loader = prepared.unwrap_or_else(new_loader);
        loader
            .verifier_log_level(VerifierLogLevel::DEBUG | VerifierLogLevel::STATS)
            .override_global(aya_log::LEVEL, &log_level, true)
            .override_global("HAS_FRONTENDS", &has_frontends, true)
            .map_max_entries(FLOWS, flow_entries);
        for (name, path) in pins {
            loader.map_pin_path(name, path);
        }
        let ebpf = loader.load(OBJECT).context("cannot create the BPF maps");
        let ebpf = ebpf.map_err(memlock::explain)?;
        Ok(Self {
            ebpf,
            loaded: HashMap::new(),
        })
    }

    /// Verifies the programs that every node needs, and those for devices with no link header if asked to.
    pub fn load_essentials(&mut self, with_xdp: bool, with_l3: bool) -> Result<()> {
        let mut names = [INGRESS, EGRESS, EXPIRE]
            .into_iter()
            .chain(with_xdp.then_some(XDP))
            .chain([INGRESS_L3, EGRESS_L3].into_iter().filter(|_| with_l3));
        names.try_for_each(|name| self.load(name).map(drop))
    }

    /// Has the kernel verify the program, the first time that it is asked for.
    pub fn load(&mut self, name: &'static str) -> Result<Arc<OwnedFd>> {
        if let Some(fd) = self.loaded.get(name) {
            return Ok(fd.clone());
        }
        let is_old = name == XDP && require_supported_kernel()? < KernelVersion::new(5, 18, 0);
        let program = self
            .ebpf
            .program_mut(if is_old { XDP_OF_ONE_BUFFER } else { name })
            .with_context(|| format!("the BPF object has no {name}"))?;
        match program {
            Program::Xdp(program) => program.load(),
            Program::SchedClassifier(program) => program.load(),
            _ => bail!("{name} is neither an XDP nor a TC program"),
        }
        .map_err(|error| describe_rejection(name, error))?;
        if let Some(instructions) = program.info()?.verified_instruction_count() {
            tracing::debug!(program = name, instructions, "verified");
        }
        let fd = Arc::new(program.fd()?.as_fd().try_clone_to_owned()?);
        self.loaded.insert(name, fd.clone());
        Ok(fd)
    }

    pub fn take_diagnostics(&mut self) -> Result<aya_log::EbpfLogger<&'static dyn log::Log>> {
        aya_log::EbpfLogger::init(&mut self.ebpf).context("cannot read the programs' diagnostics")
    }
}

fn describe_rejection(name: &str, error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError {
        io_error,
        verifier_log,
    } = error
    else {
        return anyhow!(error).context(format!("cannot load {name}"));
    };
    if io_error.raw_os_error() == Some(libc::EPERM) {
        let refusal = format!("no permission to load BPF programs; {NEEDED_RIGHTS}");
        return memlock::explain(anyhow!(io_error).context(refusal));
    }
    let log = verifier_log.to_string();
    let lines: Vec<_> = log.lines().collect();
    for line in &lines[lines.len().saturating_sub(200)..] {
        tracing::error!(program = name, "verifier: {line}");
    }
    // A pod's status keeps only the end of the log, so the cause is repeated there.
    let statistics = [
        "processed ",
        "stack depth ",
        "subprog ",
        "verification time ",
    ];
    let is_cause =
        |line: &&&str| !line.is_empty() && !statistics.iter().any(|start| line.starts_with(start));
    let cause = lines.iter().rfind(is_cause);
    let cause = cause.map_or(io_error.to_string(), |line| format!("{io_error}: {line}"));
    anyhow!(
        "the kernel rejected {name} ({cause}); please report the verifier's lines above with `uname -r`"
    )
}
