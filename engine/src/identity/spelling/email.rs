//! The mailboxes in an address list. Mail libraries agree on a tidy list and guess at the rest, so
//! each entry is read twice: by RFC 5322, and as any run of text around an `@`.

use super::{folded, is_invisible};
use crate::body::{Found, Unreadable};

pub fn each(mut text: &str, found: &mut Found<'_>) -> Result<(), Unreadable> {
    if !text.contains(ends_run) {
        return report(text, found).map(drop);
    }
    while !text.is_empty() {
        let (entry, rest) = Entry::split_off(text);
        let mut has_address = false;
        for word in entry.words.split(WORD_END) {
            has_address |= report(word, found)?;
        }
        // With no address elsewhere, Nodemailer takes the one in a comment or display name.
        let loose = if has_address { &entry.loose } else { &text[..text.len() - rest.len()] };
        loose.split(ends_run).try_for_each(|run| report(run, found).map(drop))?;
        text = rest;
    }
    Ok(())
}

/// A control character, so no word holds it.
const WORD_END: char = '\n';

/// One entry of a list.
#[derive(Default)]
struct Entry {
    /// Its words by RFC 5322: no comments, quotes or escapes, and no spaces around `.` and `@`.
    words: String,
    /// Its text without the comments and display name that every parser knows for such.
    loose: String,
}

impl Entry {
    fn split_off(mut text: &str) -> (Self, &str) {
        let mut entry = Self::default();
        let mut follows_space = false;
        while let Some(letter) = text.chars().next() {
            let length = if matches!(letter, '"' | '(') { enclosed_length(text) } else { letter.len_utf8() };
            let (piece, rest) = text.split_at(length);
            text = rest;
            let is_aside = letter == '(' || letter == '"' && rest.trim_start().starts_with('<');
            entry.loose.push_str(if is_aside && is_tidy(piece) { " " } else { piece });
            match letter {
                ',' | ';' => break,
                '<' | '>' | ':' => entry.words.push(WORD_END),
                _ if is_aside || is_invisible(letter) && !matches!(letter, '\t' | '\n') => {}
                _ if letter.is_whitespace() => follows_space = true,
                _ => {
                    let joins = matches!(letter, '.' | '@') || entry.words.ends_with(['.', '@']);
                    if std::mem::take(&mut follows_space) && !joins {
                        entry.words.push(WORD_END);
                    }
                    entry
                        .words
                        .extend(piece.chars().filter(|&kept| !matches!(kept, '"' | '\\') && !is_invisible(kept)));
                }
            }
        }
        (entry, text)
    }
}

/// The length of the quoted string or comment that starts `text`. One left open runs to the end.
fn enclosed_length(text: &str) -> usize {
    let is_comment = text.starts_with('(');
    let mut depth = 1;
    let mut bytes = text.bytes().enumerate().skip(1);
    while let Some((at, byte)) = bytes.next() {
        match (byte, is_comment) {
            (b'\\', _) => _ = bytes.next(),
            (b'(', true) => depth += 1,
            (b')', true) | (b'"', false) if depth == 1 => return at + 1,
            (b')', true) => depth -= 1,
            _ => {}
        }
    }
    text.len()
}

fn is_tidy(enclosed: &str) -> bool {
    let close = if enclosed.starts_with('(') { ')' } else { '"' };
    enclosed[1..].strip_suffix(close).is_some_and(|inside| !inside.contains(|letter| letter != ' ' && ends_run(letter)))
}

fn ends_run(letter: char) -> bool {
    matches!(letter, '"' | '(' | ')' | ',' | ':' | ';' | '<' | '>' | '[' | '\\' | ']')
        || !letter.is_ascii_graphic() && (letter.is_whitespace() || is_invisible(letter))
}

/// Reports `word` if it is an address, and says whether it is.
fn report(word: &str, found: &mut Found<'_>) -> Result<bool, Unreadable> {
    let Some((local, domain)) = word.rsplit_once('@') else { return Ok(false) };
    let (local, domain) = (local.trim(), mapped(domain));
    let domain = domain.trim().trim_end_matches('.');
    if local.is_empty() || domain.is_empty() {
        return Ok(false);
    }
    // A leading plus sign starts no tag: SMS gateways have such addresses.
    let tag = local.bytes().skip(1).position(|byte| byte == b'+');
    let mut address = folded(tag.map_or(local, |at| &local[..=at]));
    let is_gmail = matches!(domain, "gmail.com" | "googlemail.com");
    if is_gmail {
        address.retain(|letter| letter != '.');
    }
    address.extend(["@", if is_gmail { "gmail.com" } else { domain }]);
    found(address.as_bytes()).map(|()| true)
}

/// By UTS 46, to Unicode because making Punycode takes quadratic time. Folding once more joins `ß`
/// with `ss`, as senders on IDNA 2003 do.
fn mapped(domain: &str) -> String {
    if domain.is_ascii() && !domain.contains("--") {
        return domain.to_ascii_lowercase();
    }
    folded(&idna::domain_to_unicode(domain).0)
}
