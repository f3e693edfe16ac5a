//! Users' text in a log line.

use std::fmt;

/// Users' text for a quoted place in a log line: cut short, and with `\xHH` for all that could end
/// the quotes or the line.
pub struct Escaped<'t>(pub &'t [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 160;
        for &byte in self.0.iter().take(SHOWN) {
            match byte {
                b' '..=b'~' if byte != b'"' && byte != b'\\' => {
                    fmt::Write::write_char(formatter, byte.into())?
                }
                _ => write!(formatter, "\\x{byte:02X}")?,
            }
        }
        if self.0.len() > SHOWN {
            formatter.write_str("...")
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_text_cannot_end_a_log_line_or_its_quotes() {
        assert_eq!(
            Escaped(b"a\"\r\n\\\xff").to_string(),
            r"a\x22\x0D\x0A\x5C\xFF"
        );
    }
}
