//! URL-encoded forms and queries.

use memchr::{memchr, memchr_iter};

use super::{Found, Result};
use crate::fields::{FieldName, form_decoded};

pub fn read(names: &[FieldName], text: &[u8], found: &mut Found<'_>) -> Result<()> {
    // Perl, and older Python, Go and Rack, also end a pair at a semicolon.
    let has_semicolon = memchr(b';', text).is_some();
    for name in names {
        for value in name.in_query(text) {
            decode(value, found)?;
        }
        if has_semicolon {
            for value in text
                .split(|&byte| byte == b'&')
                .flat_map(|pair| name.in_cookies(pair))
            {
                decode(value, found)?;
            }
        }
    }
    for (late_name, value) in text.split(|&byte| byte == b'&').filter_map(split_late) {
        if names
            .iter()
            .any(|name| name.matches(form_decoded(late_name)))
        {
            decode(value, found)?;
        }
    }
    Ok(())
}

/// Express ends the name at the first `]=`, even if another `=` comes before it.
fn split_late(pair: &[u8]) -> Option<(&[u8], &[u8])> {
    let ends_name = |&at: &usize| matches!(pair[..at], [.., b']'] | [.., b'%', b'5', b'D' | b'd']);
    memchr_iter(b'=', pair)
        .skip(1)
        .find(ends_name)
        .map(|at| (&pair[..at], &pair[at + 1..]))
}

fn decode(encoded: &[u8], found: &mut Found<'_>) -> Result<()> {
    let decoded: Vec<u8> = form_decoded(encoded).collect();
    found(&decoded)?;
    // Express leaves every escape in a value as it is if one of them is bad.
    let escapes = memchr_iter(b'%', encoded).count();
    if escapes > 0
        && (decoded.len() + 2 * escapes != encoded.len() || str::from_utf8(&decoded).is_err())
    {
        found(
            &encoded
                .iter()
                .map(|&byte| if byte == b'+' { b' ' } else { byte })
                .collect::<Vec<_>>(),
        )?;
    }
    Ok(())
}
