//! Other versions of nodeport: copies of the binary with other instructions in its BPF object.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
};

use anyhow::{Context, Result};
use aya_obj::{Object, generated::bpf_insn};
use nodeport_lab::{Sandbox, tools};

const INSTRUCTION: usize = size_of::<bpf_insn>();
const MOVE_64_CONSTANT: u8 = 0xb7;
const MOVE_32_CONSTANT: u8 = 0xb4;
const NO_SUCH_OPCODE: u8 = 0xff;

/// Every program differs, and does the same: one constant is loaded by the move of the other width.
pub fn equivalent(sandbox: &Sandbox) -> Result<PathBuf> {
    patched(sandbox, "nodeport-next", |program| {
        let changed = program.chunks_mut(INSTRUCTION).find(|instruction| {
            let is_negative = instruction[INSTRUCTION - 1] >= 0x80;
            matches!(instruction[0], MOVE_64_CONSTANT | MOVE_32_CONSTANT) && !is_negative
        })?;
        changed[0] ^= MOVE_64_CONSTANT ^ MOVE_32_CONSTANT;
        Some(())
    })
}

/// The kernel rejects its programs.
pub fn unloadable(sandbox: &Sandbox) -> Result<PathBuf> {
    patched(sandbox, "nodeport-broken", |program| {
        *program.first_mut()? = NO_SUCH_OPCODE;
        Some(())
    })
}

fn patched(sandbox: &Sandbox, name: &str, patch: fn(&mut [u8]) -> Option<()>) -> Result<PathBuf> {
    let mut binary = fs::read(tools::nodeport()?)?;
    let start = object_start(&binary).context("the binary embeds no BPF object")?;
    let bytes = &mut binary[start..];
    let object = Object::parse(bytes)?;
    for (name, program) in &object.programs {
        let function = &object.functions[&program.function_key()];
        let start = section_start(bytes, program.section_index) + function.section_offset;
        let length = function.instructions.len() * INSTRUCTION;
        patch(&mut bytes[start..][..length]).with_context(|| format!("cannot patch {name}"))?;
    }
    let path = sandbox.write(name, binary)?;
    fs::set_permissions(sandbox.outside(&path), Permissions::from_mode(0o755))?;
    Ok(path)
}

fn object_start(binary: &[u8]) -> Option<usize> {
    const E_MACHINE: usize = 18;
    const EM_BPF: [u8; 2] = 247_u16.to_le_bytes();
    (0..binary.len()).step_by(8).find(|&start| {
        binary[start..].starts_with(b"\x7fELF") && binary[start + E_MACHINE..].starts_with(&EM_BPF)
    })
}

fn section_start(elf: &[u8], index: usize) -> usize {
    use std::mem::offset_of;

    use libc::{Elf64_Ehdr, Elf64_Shdr};
    let word = |at: usize| usize::from_le_bytes(*elf[at..].first_chunk().expect("it was parsed"));
    let header = word(offset_of!(Elf64_Ehdr, e_shoff)) + index * size_of::<Elf64_Shdr>();
    word(header + offset_of!(Elf64_Shdr, sh_offset))
}
