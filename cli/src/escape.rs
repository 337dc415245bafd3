//! Writes any bytes as one line of harmless text, and reads that text back.
//!
//! Backslashes and quotes are common in real keys, so they cannot be what marks an escape. A field
//! is either wholly literal or wholly in the shell's `$'...'` form, which data almost never has and
//! which can be pasted back into a command line.

/// How much of a key, value or line a message repeats.
const SHOWN_BYTES: usize = 60;

/// Whether `c` could drive a terminal, break a line, reorder the text around it, or pass for a
/// byte-order mark.
pub fn is_hazard(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Whether `bytes` can be printed as they are, with no doubt about what they were.
pub fn is_literal(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| !text.chars().any(is_hazard)) && unquote(bytes).is_none()
}

/// Appends `bytes` as they are if that is safe, and in the `$'...'` form if not.
pub fn write(bytes: &[u8], out: &mut Vec<u8>) {
    if is_literal(bytes) { out.extend_from_slice(bytes) } else { quote(bytes, out) }
}

/// Appends `bytes` in the `$'...'` form.
pub fn quote(bytes: &[u8], out: &mut Vec<u8>) {
    let escape = |bytes: &[u8], out: &mut Vec<u8>| {
        for byte in bytes {
            out.extend(format!(r"\x{byte:02x}").bytes());
        }
    };
    out.extend_from_slice(b"$'");
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            let mut buffer = [0; 4];
            let encoded = c.encode_utf8(&mut buffer).as_bytes();
            match c {
                '\t' => out.extend_from_slice(br"\t"),
                '\n' => out.extend_from_slice(br"\n"),
                '\r' => out.extend_from_slice(br"\r"),
                '\\' | '\'' => out.extend_from_slice(&[b'\\', encoded[0]]),
                c if is_hazard(c) => escape(encoded, out),
                _ => out.extend_from_slice(encoded),
            }
        }
        escape(chunk.invalid(), out);
    }
    out.push(b'\'');
}

/// The bytes that `field` stands for, if all of it is in the form that [`quote`] writes.
pub fn unquote(field: &[u8]) -> Option<Vec<u8>> {
    let mut rest = field.strip_prefix(b"$'")?.strip_suffix(b"'")?;
    let mut bytes = Vec::with_capacity(rest.len());
    loop {
        let (byte, after) = match rest {
            [] => return Some(bytes),
            [b'\\', b't', after @ ..] => (b'\t', after),
            [b'\\', b'n', after @ ..] => (b'\n', after),
            [b'\\', b'r', after @ ..] => (b'\r', after),
            [b'\\', byte @ (b'\\' | b'\''), after @ ..] => (*byte, after),
            [b'\\', b'x', high, low, after @ ..] => (hex::decode([*high, *low]).ok()?[0], after),
            [b'\\' | b'\'', ..] => return None,
            [byte, after @ ..] => (*byte, after),
        };
        bytes.push(byte);
        rest = after;
    }
}

/// `bytes` for a message: quoted, harmless and cut short.
pub fn show(bytes: impl AsRef<[u8]>) -> String {
    let bytes = bytes.as_ref();
    let is_cut_point = |&at: &usize| bytes.get(at).is_none_or(|byte| byte & 0xc0 != 0x80);
    let end = (SHOWN_BYTES..SHOWN_BYTES + 4).find(is_cut_point).unwrap_or(SHOWN_BYTES);
    let start = &bytes[..end.min(bytes.len())];
    let more = if start.len() < bytes.len() { "..." } else { "" };
    if is_literal(start) {
        return format!("`{}`{more}", String::from_utf8_lossy(start));
    }
    let mut quoted = Vec::new();
    quote(start, &mut quoted);
    format!("{}{more}", String::from_utf8_lossy(&quoted))
}

/// `text` with every hazard but the line feed spelled out.
pub fn defuse(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c != '\n' && is_hazard(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// `json`, which has no line breaks of its own, with the hazards that JSON lets through escaped.
pub fn defuse_json(json: &str, out: &mut Vec<u8>) {
    for c in json.chars() {
        if is_hazard(c) {
            out.extend(format!(r"\u{:04x}", u32::from(c)).bytes());
        } else {
            out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(bytes: &[u8]) -> String {
        let mut out = Vec::new();
        write(bytes, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn ordinary_text_is_left_alone() {
        for text in [r"C:\new\table", r"system-systemd\x2dcryptsetup", "it's \"so\"", "é 字", "$'"]
        {
            assert_eq!(written(text.as_bytes()), text);
        }
    }

    #[test]
    fn hazards_are_spelled_out() {
        assert_eq!(written(b"a\tb\n\\'\x1b[2J\xff"), r"$'a\tb\n\\\'\x1b[2J\xff'");
        assert_eq!(written("\u{9b}é\u{202e}".as_bytes()), r"$'\xc2\x9bé\xe2\x80\xae'");
        assert_eq!(written(b"$'a'"), r"$'$\'a\''");
        assert_eq!(defuse("a\u{1b}[m\nb"), "a\\u{1b}[m\nb");
    }

    #[test]
    fn any_bytes_come_back() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let alphabet = b"$'\\xt0a\t\n\x00\xc2\x9b\xff";
            let bytes: Vec<u8> =
                (0..rng.usize(..8)).map(|_| *rng.choice(alphabet).unwrap()).collect();
            let text = written(&bytes);
            assert!(!text.chars().any(is_hazard));
            assert_eq!(unquote(text.as_bytes()).unwrap_or(text.into_bytes()), bytes);
        }
    }

    #[test]
    fn a_message_cuts_between_characters() {
        assert_eq!(show(format!("a{}", "é".repeat(40))), format!("`a{}`...", "é".repeat(30)));
    }
}
