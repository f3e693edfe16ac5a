//! Named values in queries, forms and cookies, found as any common framework would find them.

/// A field name, kept in the form that other spellings reduce to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldName(Vec<u8>);

impl FieldName {
    pub fn new(name: &str) -> Self {
        Self(significant(name.bytes()).filter_map(fold).collect())
    }

    /// Whether some framework would read `name` as this field or as an element of it. Case does not
    /// count. PHP drops leading spaces, stops at a NUL, and reads `.`, a space and `[` as `_`.
    /// Express reads `[email]` as `email`, and both read `email[]` and `email[0]` as its elements.
    pub fn matches(&self, name: impl Iterator<Item = u8>) -> bool {
        let mut name = significant(name);
        let starts_alike = self
            .0
            .iter()
            .all(|&wanted| name.find_map(fold) == Some(wanted));
        starts_alike && matches!(name.next(), None | Some(b'[' | b']'))
    }

    /// No shorter name matches.
    pub(crate) fn least_length(&self) -> usize {
        self.0.len()
    }

    /// The values, still encoded, that a query or a URL-encoded form has for this field.
    pub fn in_query<'t>(&self, query: &'t [u8]) -> impl Iterator<Item = &'t [u8]> {
        self.in_pairs(query, b'&')
    }

    pub fn in_cookies<'t>(&self, header: &'t [u8]) -> impl Iterator<Item = &'t [u8]> {
        self.in_pairs(header, b';')
    }

    fn in_pairs<'t>(&self, text: &'t [u8], separator: u8) -> impl Iterator<Item = &'t [u8]> {
        let mut start = 0;
        memchr::memchr_iter(separator, text)
            .chain([text.len()])
            .filter_map(move |end| {
                let pair = &text[std::mem::replace(&mut start, end + 1)..end];
                let equals = pair.iter().position(|&byte| byte == b'=')?;
                self.matches(form_decoded(pair[..equals].trim_ascii()))
                    .then(|| &pair[equals + 1..])
            })
    }
}

/// Without what no framework reads.
pub(crate) fn significant(name: impl Iterator<Item = u8>) -> impl Iterator<Item = u8> {
    let mut is_between = false;
    // Express passes over whatever stands between a `]` and the next `[`.
    let is_kept = move |&byte: &u8| {
        let is_kept = !is_between || byte == b'[';
        is_between = byte == b']' || !is_kept;
        is_kept
    };
    name.skip_while(|byte| matches!(byte, b' ' | b'['))
        .filter(is_kept)
        .take_while(|&byte| byte != 0)
}

fn fold(byte: u8) -> Option<u8> {
    match byte {
        b']' => None,
        b'.' | b' ' | b'[' => Some(b'_'),
        _ => Some(byte.to_ascii_lowercase()),
    }
}

/// Whether two header names are the same to an application. CGI reads `-` and `_` alike.
#[inline]
pub fn same_header(name: &[u8], other: &[u8]) -> bool {
    let fold = |byte: u8| {
        if byte == b'_' {
            b'-'
        } else {
            byte.to_ascii_lowercase()
        }
    };
    name.len() == other.len()
        && name
            .iter()
            .zip(other)
            .all(|(&a, &b)| a == b || fold(a) == fold(b))
}

/// Decodes as it goes, so that a passing request allocates nothing for the names that it skips.
pub fn form_decoded(mut text: &[u8]) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        if let [b'%', high, low, rest @ ..] = text
            && let Some(byte) = hex_pair(*high, *low)
        {
            text = rest;
            return Some(byte);
        }
        text.split_off_first()
            .map(|&byte| if byte == b'+' { b' ' } else { byte })
    })
}

pub(super) fn hex_pair(high: u8, low: u8) -> Option<u8> {
    Some((char::from(high).to_digit(16)? << 4 | char::from(low).to_digit(16)?) as u8)
}
