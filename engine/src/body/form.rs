//! URL-encoded forms and queries.

use memchr::{memchr, memchr_iter};

use super::{Found, Unreadable};
use crate::identity::fields::{FieldName, form_decoded};

pub fn read(names: &[FieldName], text: &[u8], found: &mut Found<'_>) -> Result<(), Unreadable> {
    // Perl, and older Python, Go and Rack, also end a pair at a semicolon.
    let has_semicolon = memchr(b';', text).is_some();
    for name in names {
        for value in name.in_query(text) {
            read_value(value, found)?;
        }
        if has_semicolon {
            for value in text.split(|&byte| byte == b'&').flat_map(|pair| name.in_cookies(pair)) {
                read_value(value, found)?;
            }
        }
    }
    Ok(())
}

fn read_value(encoded: &[u8], found: &mut Found<'_>) -> Result<(), Unreadable> {
    decode(encoded, found)?;
    // Express ends the name at the first `]=`, even if another `=` comes before it.
    let ends_name = |&at: &usize| matches!(encoded[..at], [.., b']'] | [.., b'%', b'5', b'D' | b'd']);
    memchr_iter(b'=', encoded).find(ends_name).map_or(Ok(()), |at| decode(&encoded[at + 1..], found))
}

fn decode(encoded: &[u8], found: &mut Found<'_>) -> Result<(), Unreadable> {
    let decoded: Vec<u8> = form_decoded(encoded).collect();
    found(&decoded)?;
    // Express leaves every escape in a value as it is if one of them is bad.
    let escapes = memchr_iter(b'%', encoded).count();
    if escapes > 0 && (decoded.len() + 2 * escapes != encoded.len() || str::from_utf8(&decoded).is_err()) {
        found(&encoded.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect::<Vec<_>>())?;
    }
    Ok(())
}
