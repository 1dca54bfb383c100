//! The fixed-size text fields of map values.

use nodeport_common::Text;
use zerocopy::IntoBytes;

/// Cuts at a character boundary where the text does not fit before a NUL.
pub fn to_field<const N: usize>(text: &str) -> Text<N> {
    let kept = &text[..text.floor_char_boundary(N - 1)];
    let mut field = [0; N];
    field.as_mut_bytes()[..kept.len()].copy_from_slice(kept.as_bytes());
    field
}

pub fn from_field(field: &[i8]) -> String {
    let text = field
        .as_bytes()
        .split(|&byte| byte == 0)
        .next()
        .unwrap_or_default();
    String::from_utf8_lossy(text).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(from_field(&to_field::<8>("a/b")), "a/b");
        assert_eq!(from_field(&to_field::<4>("aéé")), "aé");
        assert_eq!(from_field(&to_field::<3>("aé")), "a");
    }
}
