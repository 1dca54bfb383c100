//! The images that every node starts with.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Result, ensure};

use crate::{
    CommandExt, Namespace, Sandbox,
    image::{self, Build},
    tools,
};

/// Has `/busybox`, and by default sleeps.
pub const BUSYBOX_IMAGE: &str = "localhost/busybox:lab";
/// The shipped image, but with BPF programs that the verifier rejects.
pub const UNLOADABLE_IMAGE: &str = "localhost/nodeport:unloadable";

const BUSYBOX_CONTAINERFILE: &str = r#"FROM scratch
COPY busybox /busybox
CMD ["/busybox", "sleep", "1d"]
"#;

pub(super) fn build_all(namespace: &Namespace) -> Result<()> {
    // buildah keeps a cache there, whatever its flags say.
    namespace.run("mount -t tmpfs lib /var/lib")?;
    let nodeport = fs::read(tools::static_nodeport()?)?;
    let shipped = fs::read_to_string(image::shipped_containerfile())?;
    let busybox = fs::read(tools::require("busybox")?)?;
    build(
        namespace,
        BUSYBOX_IMAGE,
        BUSYBOX_CONTAINERFILE,
        ("busybox", &busybox),
    )?;
    build(
        namespace,
        image::NODEPORT,
        &shipped,
        ("nodeport", &nodeport),
    )?;
    build(
        namespace,
        UNLOADABLE_IMAGE,
        &shipped,
        ("nodeport", &without_gpl(nodeport)?),
    )
}

/// The programs call helpers that the kernel keeps for those under the GPL.
fn without_gpl(mut binary: Vec<u8>) -> Result<Vec<u8>> {
    const LICENCE: &[u8] = b"Dual MIT/GPL\0";
    let places: Vec<_> = (0..binary.len())
        .filter(|&at| binary[at] == LICENCE[0] && binary[at..].starts_with(LICENCE))
        .collect();
    ensure!(!places.is_empty(), "the binary has no BPF licence");
    for at in places {
        binary[at..][..LICENCE.len()].copy_from_slice(b"Closed terms\0");
    }
    Ok(binary)
}

fn build(
    namespace: &Namespace,
    name: &str,
    containerfile: &str,
    (program, contents): (&str, &[u8]),
) -> Result<()> {
    let sandbox = namespace.sandbox();
    let stem = format!("images/{}", name.replace(['/', ':'], "-"));
    let program = sandbox.write(&format!("{stem}/{program}"), contents)?;
    fs::set_permissions(sandbox.outside(program), Permissions::from_mode(0o755))?;
    let context = Path::new(Sandbox::DIR).join(&stem);
    let build = Build {
        containerfile: &sandbox.write(&format!("{stem}/Containerfile"), containerfile)?,
        context: &context,
        name,
        archive: &context.with_added_extension("tar"),
        storage: &context.with_added_extension("storage"),
    };
    namespace
        .command("buildah")?
        .args(build.arguments())
        .read()
        .map(drop)
}
