//! The images that every node starts with.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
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

/// That of an image with the released binary.
pub const RELEASED_TAG: &str = "released";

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
    )?;
    build_released(namespace)
}

/// That binary was built for the tests, so it needs this machine's libraries.
fn build_released(namespace: &Namespace) -> Result<()> {
    let binary = tools::released_nodeport()?;
    let name = format!("{}:{RELEASED_TAG}", image::REPOSITORY);
    let root = format!("{}/root", context_of(&name));
    let listing = Command::new("ldd").arg(&binary).read()?;
    for library in listing
        .split_whitespace()
        .filter(|word| word.starts_with('/'))
    {
        write_program(
            namespace.sandbox(),
            &format!("{root}{library}"),
            &fs::read(library)?,
        )?;
    }
    let stripped = tempfile::NamedTempFile::new()?;
    (Command::new("strip")
        .arg(binary)
        .arg("-o")
        .arg(stripped.path()))
    .read()?;
    let containerfile =
        fs::read_to_string(tools::release_dir()?.join("Containerfile"))? + "COPY root /\n";
    build(
        namespace,
        &name,
        &containerfile,
        ("nodeport", &fs::read(stripped)?),
    )
}

fn context_of(image: &str) -> String {
    format!("images/{}", image.replace(['/', ':'], "-"))
}

fn write_program(sandbox: &Sandbox, name: &str, contents: &[u8]) -> Result<()> {
    let program = sandbox.outside(sandbox.write(name, contents)?);
    Ok(fs::set_permissions(program, Permissions::from_mode(0o755))?)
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
    let stem = context_of(name);
    write_program(sandbox, &format!("{stem}/{program}"), contents)?;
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
        .args(build.arguments(&[]))
        .read()
        .map(drop)
}
