//! Field values in a request body. Frameworks disagree on what a body says, so every reading that
//! one of them could take is reported, and a body with readings that cannot be listed is refused.

mod content_type;
mod form;
pub mod json;
pub mod multipart;
mod unreadable;

use crate::fields::{FieldName, same_header};
use content_type::{Charset, Format};
pub use json::BadPointer;
use json::Pointer;
pub use unreadable::Unreadable;

pub type Result<T, E = Unreadable> = std::result::Result<T, E>;

/// Takes each candidate value, and may stop the reading.
pub type Found<'f> = dyn FnMut(&[u8]) -> Result<()> + 'f;

/// The most text that one body's values may add up to, repeats included. It bounds the work of
/// respelling them, which costs far more a byte than skipping does.
const MAX_TEXT: usize = 16 * 1024;

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// What is reported of a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Aspect {
    /// Every text that an application might make of it.
    #[default]
    Readings,
    /// The same, but a number only as it is written.
    Text,
    /// How many elements a JSON array has, or how many values a form has.
    Length,
}

/// The `json=` and `form=` sources of one key or `limit_id_field`.
#[derive(Debug, Default)]
pub struct Fields {
    aspect: Aspect,
    pointers: Vec<Pointer>,
    names: Vec<FieldName>,
    /// The pointers as a form would name them. JSON that is labelled as a form may hide one in a
    /// string.
    pointer_names: Vec<FieldName>,
}

impl Fields {
    pub fn new(aspect: Aspect) -> Self {
        Self {
            aspect,
            ..Self::default()
        }
    }

    pub fn add_json(&mut self, pointer: &str) -> Result<(), BadPointer> {
        if pointer.is_empty() && self.aspect == Aspect::Length {
            self.pointers.push(Pointer::WHOLE_BODY);
            return Ok(());
        }
        let pointer = Pointer::parse(pointer)?;
        self.pointer_names.push(pointer.as_form_name());
        self.pointers.push(pointer);
        Ok(())
    }

    pub fn add_form(&mut self, name: &str) {
        self.names.push(FieldName::new(name));
    }

    pub fn is_empty(&self) -> bool {
        self.pointers.is_empty() && self.names.is_empty()
    }

    /// Calls `found` with every candidate value, decoded and trimmed. Values may repeat.
    pub fn read(
        &self,
        content_type: Option<&[u8]>,
        body: &[u8],
        found: &mut Found<'_>,
    ) -> Result<()> {
        let text = text_of(body)?;
        if text.trim_ascii_start().is_empty() {
            return Ok(());
        }
        let content_type = content_type.unwrap_or_default();
        let charset = Charset::of(content_type)?;
        let mut bounded = trimmed_and_bounded(found);
        let found = &mut |value: &[u8]| bounded(charset.check(value)?);
        let reads_json = !self.pointers.is_empty();
        let reads_forms = !self.names.is_empty();
        let is_json = reads_json && json::opens(text);
        let unknown = Unreadable::UnknownFormat {
            reads_json,
            reads_forms,
        };
        let read_json =
            |found: &mut Found<'_>| json::read(&self.pointers, self.aspect, text, found);
        match Format::of(content_type) {
            // Rack reads a body with no Content-Type as a form.
            Format::UrlEncoded | Format::Unstated if is_json => {
                read_json(found)?;
                let names = if reads_forms {
                    &self.names
                } else {
                    &self.pointer_names
                };
                self.in_form(found, |found| form::read(names, text, found))
            }
            Format::UrlEncoded if reads_forms => {
                self.in_form(found, |found| form::read(&self.names, text, found))
            }
            Format::Multipart if reads_forms && !is_json => self.in_form(found, |found| {
                multipart::read(&self.names, content_type, body, |_, value| found(value))
            }),
            _ if is_json => read_json(found),
            Format::Other if reads_json => read_json(found).map_err(|_| unknown),
            _ => Err(unknown),
        }
    }

    /// The `form=` fields of a query string, which many frameworks merge with the body's.
    pub fn read_query(&self, query: &[u8], found: &mut Found<'_>) -> Result<()> {
        if query.is_empty() {
            return Ok(());
        }
        self.in_form(&mut trimmed_and_bounded(found), |found| {
            form::read(&self.names, query, found)
        })
    }

    fn in_form(
        &self,
        found: &mut Found<'_>,
        read: impl FnOnce(&mut Found<'_>) -> Result<()>,
    ) -> Result<()> {
        if self.aspect != Aspect::Length {
            return read(found);
        }
        let mut count = 0_usize;
        read(&mut |_| {
            count += 1;
            Ok(())
        })?;
        if count == 0 {
            Ok(())
        } else {
            found(count.to_string().as_bytes())
        }
    }
}

/// Refuses, before it is read, a body that the application would decode into other text.
pub fn check_headers<'h>(headers: impl Iterator<Item = (&'h [u8], &'h [u8])>) -> Result<()> {
    let mut content_type = None;
    for (name, value) in headers {
        if same_header(name, b"Content-Type") {
            if content_type
                .replace(value)
                .is_some_and(|earlier| earlier != value)
            {
                return Err(Unreadable::SeveralContentTypes);
            }
            Charset::of(value)?;
        } else if same_header(name, b"Content-Encoding")
            && !value.is_empty()
            && !value.eq_ignore_ascii_case(b"identity")
        {
            return Err(Unreadable::Compressed);
        }
    }
    Ok(())
}

pub fn is_multipart(content_type: &[u8]) -> bool {
    matches!(Format::of(content_type), Format::Multipart)
}

/// Without a byte-order mark.
pub fn text_of(body: &[u8]) -> Result<&[u8]> {
    match body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body) {
        // UTF-16 and UTF-32, which Python's JSON reader accepts with no label.
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [0, ..] | [_, 0, ..] => Err(Unreadable::NotUtf8),
        text => Ok(text),
    }
}

fn trimmed_and_bounded(found: &mut Found<'_>) -> impl FnMut(&[u8]) -> Result<()> {
    let mut room = MAX_TEXT;
    move |value| {
        room = room
            .checked_sub(value.len().max(1))
            .ok_or(Unreadable::ValuesTooLong)?;
        match value.trim_ascii() {
            [] => Ok(()),
            value => found(value),
        }
    }
}
