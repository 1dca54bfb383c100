//! Turns a file's bytes into text, whichever Unicode encoding an editor or a shell chose.

use std::borrow::Cow;

use super::Fault;

const BYTE_ORDER_MARK: char = '\u{feff}';

pub(super) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Fault> {
    // Without a byte order mark, the zero half of the first (ASCII) character gives UTF-16 away.
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err(Fault::new(1, "the file is UTF-32; save it as UTF-8"));
        }
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?.into(),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?.into(),
        _ => Cow::Borrowed(utf8(bytes)?),
    };
    // A parser may take NUL for the end of the input and drop what follows.
    if let Some(at) = text.find('\0') {
        let cause = "found a NUL byte; this is not a text file";
        return Err(Fault::new(line_after(&text.as_bytes()[..at]), cause));
    }
    if !text.contains(BYTE_ORDER_MARK) {
        return Ok(text);
    }
    // Files joined by `cat` keep their marks, each at the start of a line.
    let lines = text.split_inclusive('\n');
    Ok(lines
        .map(|line| line.trim_start_matches(BYTE_ORDER_MARK))
        .collect())
}

/// The number of the line on which the text that follows `before` starts.
pub(super) fn line_after(before: &[u8]) -> usize {
    1 + before.iter().filter(|&&byte| byte == b'\n').count()
}

fn utf8(bytes: &[u8]) -> Result<&str, Fault> {
    str::from_utf8(bytes).map_err(|error| {
        let (before, rest) = bytes.split_at(error.valid_up_to());
        let cause = format!(
            "byte {:#04x} is not valid UTF-8; save the file as UTF-8",
            rest[0]
        );
        Fault::new(line_after(before), cause)
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Fault> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    let broken = |text: &str| {
        Fault::new(
            line_after(text.as_bytes()),
            "not valid UTF-16; save the file as UTF-8",
        )
    };
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| broken(&text))?);
    }
    if odd_byte.is_empty() {
        Ok(text)
    } else {
        Err(broken(&text))
    }
}
