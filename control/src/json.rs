//! JSON that is safe to show.

use std::fmt::Write;

/// Of compact JSON, which lets through characters that a terminal interprets, such as U+009B and U+202E.
pub fn to_ascii(json: String) -> String {
    if json.bytes().all(|byte| byte < 0x7f) {
        return json;
    }
    json.encode_utf16().fold(String::new(), |mut text, unit| {
        match unit {
            0x20..0x7f => text.push(unit as u8 as char),
            _ => drop(write!(text, "\\u{unit:04x}")),
        }
        text
    })
}
