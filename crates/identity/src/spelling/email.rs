//! The mailboxes in an address list. Mail libraries agree on a tidy list and guess at the rest, so
//! each entry is read twice: by RFC 5322, and as any run of text around an `@`.

use std::borrow::Cow;

use super::{folded, is_invisible, push_folded};
use crate::body::{Found, Result, Unreadable};

/// Control characters, so no word holds them.
const WORD_END: char = '\n';
/// Stands where something was dropped from a word. One library joins the sides, and another cuts
/// there.
const SEAM: char = '\0';
/// On each side of an `@`. Every start pairs with every end.
const MAX_SEAMS: usize = 6;

pub fn each(mut text: &str, found: &mut Found<'_>) -> Result<()> {
    if let Some((local, domain)) = split_plain(text) {
        return found(mailbox(untagged(local), &mapped(domain)).as_bytes());
    }
    while !text.is_empty() {
        let (entry, rest) = ListItem::split_off(text);
        let written = &text[..text.len() - rest.len()];
        let is_crowded = is_crowded(written);
        let mut has_address = false;
        for word in entry.words.split(WORD_END) {
            has_address |= match word.strip_prefix('<') {
                Some(bracketed) => report(bracketed, false, found)?,
                None => report(word, is_crowded, found)?,
            };
        }
        // With no address elsewhere, Nodemailer takes the one in a comment or display name.
        // It may find none where a second `<` starts anew.
        has_address &= entry.words.matches('<').count() + entry.empty_pairs < 2;
        let loose = if has_address { &entry.loose } else { written };
        for run in loose.split(ends_run) {
            report(run, !has_address, found)?;
        }
        if !has_address && written.contains('\\') {
            for run in written.replace('\\', "").split(ends_run) {
                report(run, true, found)?;
            }
        }
        // An application that tidies its input drops all white space.
        if written.trim().contains(char::is_whitespace) && written.matches('@').count() == 1 {
            each(&written.replace(char::is_whitespace, ""), found)?;
        }
        text = rest;
    }
    Ok(())
}

/// Nearly every value is one address that all libraries read alike.
fn split_plain(text: &str) -> Option<(&str, &str)> {
    let is_plain =
        |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'_' | b'+');
    let (local, rest) = text.split_at(text.bytes().position(|byte| !is_plain(byte))?);
    let domain = rest.strip_prefix('@')?.trim_end_matches('.');
    (!local.is_empty() && !domain.is_empty() && domain.bytes().all(is_plain))
        .then_some((local, domain))
}

/// Whether an entry has more than one word or `@`, so that a library would search it for an
/// address.
fn is_crowded(entry: &str) -> bool {
    let has_gap = entry
        .trim()
        .contains(|letter: char| !letter.is_ascii_graphic() && ends_run(letter));
    has_gap || entry.bytes().filter(|&byte| byte == b'@').count() > 1
}

/// One entry of a list.
#[derive(Default)]
struct ListItem {
    /// Its words by RFC 5322, with seams for comments, quotes and the spaces around `.` and `@`.
    words: String,
    /// Its text without the comments and display name that every parser knows for such.
    loose: String,
    follows_space: bool,
    empty_pairs: usize,
}

impl ListItem {
    fn split_off(mut text: &str) -> (Self, &str) {
        let mut entry = Self::default();
        while let Some(letter) = text.chars().next() {
            let empty = empty_pair_length(text);
            let length = if matches!(letter, '"' | '(') {
                enclosed_length(text)
            } else {
                empty.unwrap_or(letter.len_utf8())
            };
            let (piece, rest) = text.split_at(length);
            text = rest;
            let is_aside = letter == '('
                || letter == '"'
                    && rest.trim_start().starts_with('<')
                    && empty_pair_length(rest.trim_start()).is_none();
            entry.loose.push_str(if is_aside && is_tidy(piece) {
                " "
            } else {
                piece
            });
            match letter {
                ',' | ';' => break,
                // Nodemailer joins what follows to the word before, even across a space.
                _ if is_aside || empty.is_some() => {
                    entry.empty_pairs += usize::from(empty.is_some());
                    entry.follows_space = false;
                    entry.push_seam();
                }
                '"' => {
                    for letter in piece.chars().filter(|&letter| letter != '\\') {
                        entry.push(letter);
                    }
                }
                _ => entry.push(letter),
            }
        }
        (entry, text)
    }

    fn push(&mut self, letter: char) {
        match letter {
            '<' => self.words.extend([WORD_END, '<']),
            '>' | ':' => self.words.push(WORD_END),
            _ if letter.is_whitespace()
                && (!letter.is_control() || matches!(letter, '\t' | '\n')) =>
            {
                self.follows_space = true;
            }
            _ if ends_run(letter) => self.push_seam(),
            _ => {
                if std::mem::take(&mut self.follows_space) {
                    let joins = matches!(letter, '.' | '@')
                        || self.words.trim_end_matches(SEAM).ends_with(['.', '@', '<']);
                    if joins {
                        self.push_seam()
                    } else {
                        self.words.push(WORD_END)
                    }
                }
                self.words.push(letter);
            }
        }
    }

    fn push_seam(&mut self) {
        if !self.words.ends_with(SEAM) {
            self.words.push(SEAM);
        }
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

/// The length of the `<>` or `""` that starts `text`, with any blanks inside.
fn empty_pair_length(text: &str) -> Option<usize> {
    let (inside, close) = text
        .strip_prefix('<')
        .zip(Some('>'))
        .or(text.strip_prefix('"').zip(Some('"')))?;
    let rest =
        inside.trim_start_matches(|letter: char| letter.is_whitespace() || is_invisible(letter));
    Some(text.len() - rest.strip_prefix(close)?.len())
}

fn is_tidy(enclosed: &str) -> bool {
    let close = if enclosed.starts_with('(') { ')' } else { '"' };
    enclosed[1..]
        .strip_suffix(close)
        .is_some_and(|inside| !inside.contains(|letter| letter != ' ' && ends_run(letter)))
}

fn ends_run(letter: char) -> bool {
    matches!(
        letter,
        '"' | '(' | ')' | ',' | ':' | ';' | '<' | '>' | '[' | '\\' | ']'
    ) || !letter.is_ascii_graphic() && (letter.is_whitespace() || is_invisible(letter))
}

/// Reports each address that `word` may be read as, and says whether there is one. A library that
/// `searches` for an address drops all but ASCII letters and digits from its ends.
fn report(word: &str, searches: bool, found: &mut Found<'_>) -> Result<bool> {
    let is_dropped = |letter: char| searches && !letter.is_ascii_alphanumeric() && letter != '_';
    let mut has_address = false;
    for (before, after) in word.split('@').zip(word.split('@').skip(1)) {
        let before = before.trim_matches(SEAM);
        let after = after.trim_matches(SEAM);
        let starts = before.match_indices(SEAM).map(|(at, _)| &before[at + 1..]);
        let locals = readings(before, starts, |local| local.trim_start_matches(is_dropped))?;
        if locals.is_empty() {
            continue;
        }
        let locals: Vec<String> = locals.iter().map(|local| untagged(local)).collect();
        let ends = after.match_indices(SEAM).map(|(at, _)| &after[..at]);
        for domain in readings(after, ends, |domain| domain.trim_end_matches(is_dropped))? {
            let domain = mapped(&domain);
            for local in locals.iter().filter(|_| !domain.is_empty()) {
                has_address = true;
                found(mailbox(local.clone(), &domain).as_bytes())?;
            }
        }
    }
    Ok(has_address)
}

/// One side of an `@`: whole and cut at each seam, as written and trimmed.
fn readings<'w>(
    whole: &'w str,
    cuts: impl Iterator<Item = &'w str>,
    trim: impl Fn(&'w str) -> &'w str,
) -> Result<Vec<Cow<'w, str>>> {
    let mut readings = Vec::new();
    for (seams, side) in std::iter::once(whole).chain(cuts).enumerate() {
        if seams > MAX_SEAMS {
            return Err(Unreadable::AmbiguousAddress);
        }
        let trimmed = Some(trim(side)).filter(|trimmed| trimmed.len() < side.len());
        let joined = |text: &'w str| {
            if text.contains(SEAM) {
                text.replace(SEAM, "").into()
            } else {
                text.into()
            }
        };
        readings.extend(
            std::iter::once(side)
                .chain(trimmed)
                .filter(|text| !text.is_empty())
                .map(joined),
        );
    }
    Ok(readings)
}

fn untagged(local: &str) -> String {
    // A leading plus sign starts no tag: SMS gateways have such addresses.
    let tag = local.bytes().skip(1).position(|byte| byte == b'+');
    // With room for a usual domain.
    let mut untagged = String::with_capacity(local.len() + 32);
    push_folded(&mut untagged, tag.map_or(local, |at| &local[..=at]));
    untagged
}

fn mailbox(local: String, domain: &str) -> String {
    let mut address = local;
    let is_gmail = matches!(domain, "gmail.com" | "googlemail.com");
    if is_gmail {
        address.retain(|letter| letter != '.');
    }
    address.push('@');
    address.push_str(if is_gmail { "gmail.com" } else { domain });
    address
}

/// Libraries that read a domain as a URL's host take `0x7f.1` for `127.0.0.1`.
fn mapped(domain: &str) -> Cow<'_, str> {
    let name = mapped_name(domain);
    let is_number = |byte: u8| byte.is_ascii_hexdigit() || matches!(byte, b'x' | b'.');
    let may_be_address =
        name.starts_with(|first: char| first.is_ascii_digit()) && name.bytes().all(is_number);
    if may_be_address && let Ok(url::Host::Ipv4(address)) = url::Host::parse(&name) {
        return address.to_string().into();
    }
    name
}

/// By UTS 46, to Unicode because making Punycode takes quadratic time. Folding once more joins `ß`
/// with `ss`, as senders on IDNA 2003 do.
fn mapped_name(domain: &str) -> Cow<'_, str> {
    let is_mapped = domain
        .bytes()
        .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.'));
    if is_mapped {
        return domain.trim_end_matches('.').into();
    }
    let is_ascii = domain.is_ascii() && !domain.contains("--");
    let domain = if is_ascii {
        folded(domain)
    } else {
        folded(&idna::domain_to_unicode(domain).0)
    };
    domain.trim().trim_end_matches('.').to_owned().into()
}
