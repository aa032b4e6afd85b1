//! Text in fixed-size fields. Text that is too long is cut.

/// An ASCII field such as a serial number or an address: padded with spaces.
pub fn space_padded<const N: usize>(text: &str) -> [u8; N] {
    padded(text, b' ')
}

/// A UTF-8 field such as an NQN: padded with zeros.
pub fn zero_padded<const N: usize>(text: &str) -> [u8; N] {
    padded(text, 0)
}

fn padded<const N: usize>(text: &str, padding: u8) -> [u8; N] {
    let mut field = [padding; N];
    let length = text.floor_char_boundary(N);
    field[..length].copy_from_slice(&text.as_bytes()[..length]);
    field
}

/// The text of a field with either padding, or `None` if it is not UTF-8.
pub fn unpadded(field: &[u8]) -> Option<&str> {
    Some(until_zero(field)?.trim_end_matches(' '))
}

/// The name in an NQN field, or `None` if it is empty, too long or not UTF-8.
pub fn nqn(field: &[u8; 256]) -> Option<&str> {
    until_zero(field).filter(|name| (1..=super::fabrics::NQN_LENGTH_MAX).contains(&name.len()))
}

fn until_zero(field: &[u8]) -> Option<&str> {
    str::from_utf8(field.split(|&byte| byte == 0).next()?).ok()
}
