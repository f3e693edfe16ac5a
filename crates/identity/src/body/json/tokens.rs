//! A flat view of JSON text. It checks nothing, and costs the same at any depth.

pub enum Token<'t> {
    Open,
    Close,
    /// Like a string, with its quotes and escapes.
    Name(&'t str),
    String(&'t str),
    /// A number, `true`, `false` or `null`.
    Bare(&'t str),
}

pub fn tokens(text: &str) -> impl Iterator<Item = Token<'_>> {
    let bytes = text.as_bytes();
    let is_gap = |byte: &u8| matches!(byte, 0..=b' ' | b',' | b':');
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end + bytes[end..].iter().position(|byte| !is_gap(byte))?;
        end = start + 1;
        Some(match bytes[start] {
            b'[' | b'{' => Token::Open,
            b']' | b'}' => Token::Close,
            b'"' => {
                end = string_end(bytes, end)?;
                let is_name = bytes[end..].trim_ascii_start().starts_with(b":");
                if is_name {
                    Token::Name(&text[start..end])
                } else {
                    Token::String(&text[start..end])
                }
            }
            _ => {
                end += bytes[end..]
                    .iter()
                    .take_while(|byte| !is_gap(byte) && !b"[]{}\"".contains(byte))
                    .count();
                Token::Bare(&text[start..end])
            }
        })
    })
}

fn string_end(bytes: &[u8], mut at: usize) -> Option<usize> {
    loop {
        at += memchr::memchr2(b'"', b'\\', bytes.get(at..)?)?;
        if bytes[at] == b'"' {
            return Some(at + 1);
        }
        at += 2;
    }
}
