//! The value of a `limit_id_field`.

use super::sent::each_in_body;
use super::{BodyReader, Failure};
use crate::View;
use crate::config::Field;
use limit_id_identity::body::Unreadable;

pub(super) struct Known<'r> {
    field: &'r Field,
    text: Result<&'r [u8], Failure<'r>>,
    next: Option<&'r Known<'r>>,
}

pub fn field_text<'r>(request: impl View<'r>, field: &'r Field) -> Result<&'r [u8], Failure<'r>> {
    let fields = &request.notes_or_new()?.fields;
    if let Some(known) =
        std::iter::successors(fields.get(), |it| it.next).find(|it| std::ptr::eq(it.field, field))
    {
        return known.text;
    }
    let text = read(request, field);
    if !matches!(text, Err(Failure::NeedsBody(_))) {
        fields.set(Some(request.put(Known {
            field,
            text,
            next: fields.get(),
        })?));
    }
    text
}

fn read<'r>(request: impl View<'r>, field: &'r Field) -> Result<&'r [u8], Failure<'r>> {
    let (reader, mut only) = (
        BodyReader {
            name: &field.name,
            max_body: field.max_body,
        },
        None,
    );
    each_in_body(request, reader, &field.sources, &mut |value| {
        if only.get_or_insert_with(|| value.to_vec()) == value {
            Ok(())
        } else {
            Err(Unreadable::DifferentValues)
        }
    })?;
    let Some(value) = only else {
        return Ok(field.default.as_bytes());
    };
    // The variable may go into a header, where a line end would start another.
    let text = request.copy(&value)?;
    text.iter_mut()
        .filter(|byte| byte.is_ascii_control())
        .for_each(|byte| *byte = b' ');
    Ok(text)
}
