//! Compiles the BPF programs, for `dataplane::programs` to embed.

use std::{env, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use object::{
    build::elf::{Builder, SectionData},
    elf::SHT_STRTAB,
};

fn main() {
    if let Err(error) = build() {
        println!("cargo::error={error:#}");
    }
}

fn build() -> Result<()> {
    let root = nodeport_build::workspace_root();
    for input in ["nodeport-ebpf", "nodeport-common", "Cargo.toml"] {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    println!("cargo::rustc-env=NODEPORT_COMMIT={}", commit());
    // Shared by every profile, and apart from the outer build, which holds its folder's lock.
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").context("cargo set no OUT_DIR")?);
    let target_dir = out_dir.ancestors().nth(4).unwrap_or(&out_dir).join("bpf");
    let object = nodeport_build::compile("dataplane", &target_dir)?;
    let mut bytes = without_dwarf(&fs::read(object)?)?;
    rename_i8_to_char(&mut bytes).context("the BPF object's BTF is not as expected")?;
    Ok(fs::write(out_dir.join("dataplane.o"), bytes)?)
}

fn commit() -> String {
    // Other builds may lag behind, so that a commit does not compile the crate again.
    if env::var("PROFILE").is_ok_and(|profile| profile == "release") {
        let moves = ["HEAD", "logs/HEAD"].map(|file| rev_parse(&["--git-path", file]));
        for file in moves
            .iter()
            .flatten()
            .filter(|file| fs::exists(file).unwrap_or(false))
        {
            println!("cargo::rerun-if-changed={file}");
        }
    }
    rev_parse(&["--short=12", "HEAD"]).unwrap_or_else(|| "unknown".to_owned())
}

fn rev_parse(question: &[&str]) -> Option<String> {
    let git = Command::new("git").arg("rev-parse").args(question).output();
    let git = git.ok().filter(|git| git.status.success())?;
    Some(String::from_utf8_lossy(&git.stdout).trim().to_owned())
}

/// DWARF is five sixths of the object. The linker derives BTF from it, and the loader would read it for nothing.
fn without_dwarf(object: &[u8]) -> Result<Vec<u8>> {
    let mut builder = Builder::read(object)?;
    for section in &mut builder.sections {
        let name = section.name.strip_prefix(b".rel").unwrap_or(&section.name);
        section.delete = name.starts_with(b".debug_");
    }
    builder.delete_orphans();
    // LLVM keeps the sections' names with the symbols', and the builder wants them apart.
    let names = builder.sections.add();
    names.name = ".shstrtab".into();
    names.sh_type = SHT_STRTAB;
    names.data = SectionData::SectionString;
    let mut stripped = Vec::new();
    builder.write(&mut stripped)?;
    Ok(stripped)
}

/// bpftool prints an array as text only if its elements' type is named `char`, and no one-byte type
/// of Rust is.
fn rename_i8_to_char(object: &mut [u8]) -> Option<()> {
    const BTF_HEADER_START: [u8; 8] = [0x9f, 0xeb, 1, 0, 24, 0, 0, 0];
    const KIND_INT: u32 = 1 << 24;
    let find = |within: &[u8], wanted: &[u8]| {
        within
            .windows(wanted.len())
            .position(|window| window == wanted)
    };

    let header = find(object, &BTF_HEADER_START)?;
    let word =
        |at: usize| Some(u32::from_le_bytes(*object.get(header + at..)?.first_chunk()?) as usize);
    let part = |at| Some(header + 24 + word(at)?..header + 24 + word(at)? + word(at + 4)?);
    let (types, strings) = (part(8)?, part(16)?);
    let name = |wanted: &[u8]| Some(find(object.get(strings.clone())?, wanted)? as u32 + 1);
    let (old, new) = (name(b"\0i8\0")?, name(b"\0char\0")?);

    let one_byte_int = [old, KIND_INT, 1].map(u32::to_le_bytes);
    let entry = types.start + find(object.get(types)?, one_byte_int.as_flattened())?;
    object[entry..entry + 4].copy_from_slice(&new.to_le_bytes());
    Some(())
}
