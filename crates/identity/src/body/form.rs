//! URL-encoded forms and queries.

use std::hint::select_unpredictable as select;

use memchr::{memchr, memchr_iter, memchr2};

use super::{Found, MAX_TEXT, Result};
use crate::fields::{FieldName, form_decoded};

/// Looks only at what stands before an `=`, so that a flood of other signs costs little.
pub fn read(names: &[FieldName], text: &[u8], found: &mut Found<'_>) -> Result<()> {
    let shortest = names.iter().map(FieldName::least_length).min().unwrap_or(0);
    let is_wanted = |name: &[u8]| names.iter().any(|it| it.matches(form_decoded(name)));
    for name in names_in(text, shortest) {
        let (before, after) = (&text[..name.end], &text[name.end + 1..]);
        let up_to = |end: Option<usize>| &after[..end.unwrap_or(after.len())];
        let in_pair = name.pair.map(|start| before[start..].trim_ascii());
        let is_in_pair = in_pair.is_some_and(is_wanted);
        if is_in_pair || name.late.is_some_and(|start| is_wanted(&before[start..])) {
            decode(up_to(memchr(b'&', after)), found)?;
        }
        let is_in_part = match name.part {
            start if start == name.pair => is_in_pair,
            start => start.is_some_and(|start| is_wanted(before[start..].trim_ascii())),
        };
        if is_in_part
            && let end = memchr2(b'&', b';', after)
            && (name.part != name.pair || end.is_some_and(|end| after[end] == b';'))
        {
            decode(up_to(end), found)?;
        }
    }
    Ok(())
}

/// An `=`, and where the name starts that it ends, for each way to read a form.
struct Name {
    end: usize,
    /// It is the first in its pair.
    pair: Option<usize>,
    /// Perl, and older Python, Go and Rack, also end a pair at a semicolon.
    part: Option<usize>,
    /// Express ends the name at the first `]=`, even if another `=` comes before it.
    late: Option<usize>,
}

/// Passes over those that are shorter than `shortest`.
fn names_in(text: &[u8], shortest: usize) -> impl Iterator<Item = Name> {
    /// In place of a start, once its name has ended. No name from here is long enough.
    const ENDED: usize = usize::MAX / 2;
    let (mut pair, mut part, mut late) = (0, 0, 0);
    let mut signs = signs_in(text);
    // Each step picks values and takes no branch, since a client can make any branch unpredictable.
    std::iter::from_fn(move || {
        loop {
            let end = signs.next()?;
            let (byte, next) = (text[end], end + 1);
            let (in_pair, in_part) = (pair, part);
            let is_end = byte == b'=';
            let after = |start, is_start| select(is_start, next, select(is_end, ENDED, start));
            pair = after(pair, byte == b'&');
            part = after(part, (byte == b'&') | (byte == b';'));
            late = select(byte == b'&', next, late);
            let back = |steps: usize| text.get(end.wrapping_sub(steps)).copied().unwrap_or(0);
            let has_bracket = (back(1) == b']')
                | (back(1) | 0x20 == b'd') & (back(2) == b'5') & (back(3) == b'%');
            let in_late = select(is_end & has_bracket & (in_pair == ENDED), late, ENDED);
            late = select(in_late == ENDED, late, ENDED);
            let first = select(is_end, in_pair.min(in_part).min(in_late), ENDED);
            if first + shortest <= end {
                let start = |start: usize| (start + shortest <= end).then_some(start);
                let (pair, part, late) = (start(in_pair), start(in_part), start(in_late));
                return Some(Name {
                    end,
                    pair,
                    part,
                    late,
                });
            }
        }
    })
}

/// The places of `&`, `;` and `=`. Unlike a search for each, it stays cheap where they are dense.
fn signs_in(text: &[u8]) -> impl Iterator<Item = usize> {
    let is_sign = |byte: u8| (byte == b'&') | (byte == b';') | (byte == b'=');
    let mut blocks = text.chunks(64).enumerate();
    let (mut start, mut bits) = (0, 0_u64);
    std::iter::from_fn(move || {
        while bits == 0 {
            let (index, block) = blocks.next()?;
            let mut flags = [0; 64];
            for (flag, &byte) in flags.iter_mut().zip(block) {
                *flag = u8::from(is_sign(byte));
            }
            // The product gathers the lowest bits of eight bytes in its highest byte.
            let gather =
                |eight| u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
            let eights = flags.as_chunks::<8>().0.iter().rev();
            (start, bits) = (
                64 * index,
                eights.fold(0, |bits, &eight| bits << 8 | gather(eight)),
            );
        }
        let at = start + bits.trailing_zeros() as usize;
        bits &= bits - 1;
        Some(at)
    })
}

fn decode(encoded: &[u8], found: &mut Found<'_>) -> Result<()> {
    // What is longer than this is too long however it is read.
    let encoded = &encoded[..encoded.len().min("%41".len() * (MAX_TEXT + 1))];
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
