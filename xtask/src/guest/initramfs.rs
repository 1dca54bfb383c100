//! Packs a guest's whole file system.

use std::{
    collections::BTreeSet,
    fs::{self, File, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use nodeport_lab::tools::{self, require};

use super::{Selection, Suite};
use crate::{
    arch::Arch,
    process::Run,
    setup::{cross, kernel::Kernel},
};

/// The real programs, where busybox has none or a lesser one.
const PROGRAMS: &[&str] = &[
    "bpftool", "bridge", "ethtool", "ip", "modprobe", "nft", "tc", "wg",
];

const WIRE_PROGRAMS: &[&str] = &[
    "conntrack",
    "etcd",
    "ip6tables",
    "ip6tables-restore",
    "ip6tables-save",
    "iptables",
    "iptables-restore",
    "iptables-save",
    "kube-apiserver",
    "kube-proxy",
    "openssl",
    "ss",
];
/// iptables loads its matches and targets from here.
const XTABLES: &str = "/usr/lib/x86_64-linux-gnu/xtables";
/// The wire tests write rules and policies of many kinds, so they get every module in these.
const WIRE_MODULE_FOLDERS: &[&str] = &[
    "crypto",
    "net/ipv4/netfilter",
    "net/ipv6/netfilter",
    "net/netfilter",
    "net/sched",
];

/// The kernel loads these, and what they depend on, when a test first uses them.
const MODULES: &[&str] = &[
    "8021q",
    "authenc",
    "bonding",
    "br_netfilter",
    "bridge",
    "cls_bpf",
    "crc32c",
    "crypto_null",
    "dummy",
    "ecb",
    "echainiv",
    "esp4",
    "esp6",
    "ifb",
    "ip6_tunnel",
    "ip_gre",
    "ipip",
    "macvlan",
    "nf_conntrack_netlink",
    "nf_tables",
    "nft_chain_nat",
    "nft_ct",
    "nft_masq",
    "nft_nat",
    "nft_reject_inet",
    "sch_ingress",
    "sch_netem",
    "sctp",
    "sctp_diag",
    "tcp_diag",
    "tun",
    "udp_diag",
    "veth",
    "virtio_net",
    "virtio_pci",
    "vxlan",
    "wireguard",
    "xfrm_user",
];

/// Returns the path of the archive, which it makes in `scratch`.
pub fn build(kernel: &Kernel, suite: &Suite, scratch: &Path) -> Result<PathBuf> {
    let tree = Tree(scratch.join("root"));
    match kernel.arch.is_native() {
        true => tree.add_own_userland()?,
        false => tree.add_foreign_userland(kernel.arch)?,
    }
    tree.link_applets()?;
    tree.add_program(&suite.nodeport, Path::new("sbin/nodeport"))?;
    for test in &suite.tests {
        let name = test.file_name().context("a test has no file name")?;
        tree.add_program(test, &Path::new("tests").join(name))?;
    }
    let (arguments, further_modules) = match &suite.selection {
        Selection::Own(filter) => (format!("-- {filter}"), Vec::new()),
        Selection::Wire(names) => {
            tree.add_wire_tools()?;
            (
                format!("--nocapture --exact {}", names.join(" ")),
                wire_modules(kernel)?,
            )
        }
    };
    tree.add_modules(kernel, &further_modules)?;
    fs::write(tree.0.join("arguments"), arguments)?;
    let init = tree.0.join("init");
    fs::write(&init, include_str!("init.sh"))?;
    fs::set_permissions(init, Permissions::from_mode(0o755))?;
    tree.pack(scratch)
}

fn wire_modules(kernel: &Kernel) -> Result<Vec<String>> {
    let all = (kernel.root).join(format!("lib/modules/{}/kernel", kernel.release));
    let mut names = Vec::new();
    for folder in WIRE_MODULE_FOLDERS {
        for entry in fs::read_dir(all.join(folder))? {
            let file = entry?.file_name();
            let name = file.to_str().and_then(|file| file.split_once(".ko"));
            names.extend(name.map(|(name, _)| name.to_owned()));
        }
    }
    Ok(names)
}

struct Tree(PathBuf);

impl Tree {
    fn add_file(&self, source: &Path, place: &Path) -> Result<PathBuf> {
        let copy = self.0.join(place.strip_prefix("/").unwrap_or(place));
        if !copy.exists() {
            copy.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::copy(source, &copy).with_context(|| format!("cannot copy {}", source.display()))?;
        }
        Ok(copy)
    }

    /// Adds a program with its shared libraries.
    fn add_program(&self, source: &Path, place: &Path) -> Result<()> {
        self.add_file(source, place)?;
        // ldd fails on a static program, which needs nothing.
        let listing = Command::new("ldd").arg(source).read().unwrap_or_default();
        for library in listing.split_whitespace().map(Path::new) {
            if library.is_absolute() {
                self.add_file(library, library)?;
            }
        }
        Ok(())
    }

    fn add_tools(&self, programs: &[&str]) -> Result<()> {
        (programs.iter())
            .try_for_each(|name| self.add_program(&require(name)?, &Path::new("sbin").join(name)))
    }

    fn add_folder(&self, source: &Path, place: &str) -> Result<()> {
        let place = self.0.join(place.trim_start_matches('/'));
        fs::create_dir_all(&place)?;
        let mut copy = Command::new("cp");
        copy.arg("--archive").arg(source.join(".")).arg(place).run()
    }

    fn add_own_userland(&self) -> Result<()> {
        self.add_program(&require("busybox")?, Path::new("bin/busybox"))?;
        // Busybox's own shell would run its applets in place of the real programs.
        self.add_program(Path::new("/bin/sh"), Path::new("bin/sh"))?;
        self.add_tools(PROGRAMS)
    }

    /// With all of its libraries, since ldd cannot say which are needed.
    fn add_foreign_userland(&self, arch: Arch) -> Result<()> {
        let root = cross::userland(arch)?;
        for folder in [
            "lib".to_owned(),
            format!("usr/lib/{}-linux-gnu", arch.name()),
        ] {
            self.add_folder(&root.join(&folder), &folder)?;
        }
        let tools = PROGRAMS.iter().map(|&name| (name, format!("sbin/{name}")));
        let basics = [("busybox", "bin/busybox"), ("dash", "bin/sh")];
        for (name, place) in tools.chain(basics.map(|(name, place)| (name, place.to_owned()))) {
            // The package's own link would lead out of the root.
            let name = if name == "modprobe" { "kmod" } else { name };
            let folders = ["bin", "sbin", "usr/bin", "usr/sbin"].into_iter();
            let source = (folders.map(|folder| root.join(folder).join(name)))
                .find(|path| path.is_file())
                .with_context(|| format!("{} has no {name}; remove it", root.display()))?;
            self.add_file(&source, Path::new(&place))?;
        }
        Ok(())
    }

    fn add_wire_tools(&self) -> Result<()> {
        // Without it nft lists `tcp` as 6, and kube-proxy deletes its own elements as strangers.
        self.add_file(Path::new("/etc/protocols"), Path::new("etc/protocols"))?;
        self.add_tools(WIRE_PROGRAMS)?;
        self.add_folder(Path::new(XTABLES), XTABLES)?;
        self.add_folder(&tools::cni_plugins()?, "cache/cni")?;
        let settings = Path::new("/usr/lib/ssl/openssl.cnf");
        self.add_file(settings, settings).map(drop)
    }

    fn link_applets(&self) -> Result<()> {
        let applets = self.0.join("busybox");
        fs::create_dir(&applets)?;
        for applet in Command::new(require("busybox")?)
            .arg("--list")
            .read()?
            .lines()
        {
            symlink("/bin/busybox", applets.join(applet))?;
        }
        Ok(())
    }

    fn add_modules(&self, kernel: &Kernel, further: &[String]) -> Result<()> {
        let root = kernel.root.canonicalize()?;
        let plan = Command::new(require("modprobe")?)
            .args(["--config", "/dev/null", "--show-depends", "--all"])
            .args(["--set-version", &kernel.release, "--dirname"])
            .arg(&root)
            .args(MODULES)
            .args(further)
            .read()?;
        let modules: BTreeSet<_> = plan
            .lines()
            .filter_map(|line| line.trim_end().strip_prefix("insmod "))
            .map(Path::new)
            .collect();
        for module in modules {
            let copy = self.add_file(module, module.strip_prefix(&root)?)?;
            // Far quicker here than under emulation.
            if copy.extension().is_some_and(|suffix| suffix == "xz") {
                Command::new("xz").arg("--decompress").arg(copy).run()?;
            }
        }
        for list in ["order", "builtin", "builtin.modinfo"] {
            let place = PathBuf::from(format!("lib/modules/{}/modules.{list}", kernel.release));
            self.add_file(&root.join(&place), &place)?;
        }
        kernel.index_modules_in(&self.0)
    }

    fn pack(&self, scratch: &Path) -> Result<PathBuf> {
        let (listing, archive) = (scratch.join("listing"), scratch.join("initramfs"));
        fs::write(&listing, Command::new("find").current_dir(&self.0).read()?)?;
        Command::new("cpio")
            .args(["--create", "--format=newc", "--owner=0:0", "--quiet"])
            .current_dir(&self.0)
            .stdin(File::open(listing)?)
            .stdout(File::create(&archive)?)
            .run()?;
        Ok(archive)
    }
}
