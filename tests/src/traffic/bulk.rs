//! Bulk data followed by its CRC-32, which the receiver checks.

use std::{
    io::{Read, Write},
    sync::LazyLock,
};

use anyhow::{Result, ensure};

/// A prime, so that no segment size lines up with the pattern's repeats.
const BLOCK: usize = 65_521;

static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let byte = |position: usize| crc32fast::hash(&position.to_le_bytes()) as u8;
    (0..BLOCK).map(byte).collect()
});

fn blocks(length: usize) -> impl Iterator<Item = usize> {
    (0..length)
        .step_by(BLOCK)
        .map(move |done| BLOCK.min(length - done))
}

pub fn send(mut sink: impl Write, length: usize) -> Result<()> {
    let mut checksum = crc32fast::Hasher::new();
    for size in blocks(length) {
        checksum.update(&PATTERN[..size]);
        sink.write_all(&PATTERN[..size])?;
    }
    Ok(sink.write_all(&checksum.finalize().to_be_bytes())?)
}

pub fn receive(mut source: impl Read, length: usize) -> Result<()> {
    let mut checksum = crc32fast::Hasher::new();
    let mut block = vec![0; BLOCK];
    for size in blocks(length) {
        source.read_exact(&mut block[..size])?;
        checksum.update(&block[..size]);
    }
    let mut sent = [0; 4];
    source.read_exact(&mut sent)?;
    ensure!(
        sent == checksum.finalize().to_be_bytes(),
        "{length} bytes arrived with the wrong checksum"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn one_flipped_bit_fails_the_transfer() {
        let mut wire = Vec::new();
        super::send(&mut wire, 200_000).unwrap();
        super::receive(&wire[..], 200_000).unwrap();
        wire[150_000] ^= 1;
        assert!(super::receive(&wire[..], 200_000).is_err());
    }
}
