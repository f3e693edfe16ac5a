//! The changes that are made to a call's body. They leave every other byte as it is.

use crate::object::Object;
use crate::{Format, settings};
use limit_id_identity::body::Result;

/// Puts `text` in the place of some bytes of the body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Splice<T = &'static str> {
    pub start: usize,
    pub end: usize,
    pub text: T,
}

impl<T> Splice<T> {
    /// `part` is a slice of `body`.
    fn replacing(body: &[u8], part: &str, text: T) -> Self {
        let start = part.as_ptr().addr() - body.as_ptr().addr();
        let end = start + part.len();
        Self { start, end, text }
    }

    /// Just after the object's `{`.
    fn inside(body: &[u8], object: &str, text: T) -> Self {
        Self::replacing(body, &object[1..1], text)
    }
}

fn is_empty(object: &str) -> bool {
    object[1..].trim_ascii_start().starts_with('}')
}

/// For a `…/completions` stream. `None` if it has asked.
pub(crate) fn ask_for_usage(body: &[u8], top: &Object<'_>) -> Result<Option<Splice>> {
    if let Some(asks) = top.member(Some("stream_options"), "include_usage") {
        let has_asked = asks.get::<bool>()? == Some(true);
        return Ok((!has_asked).then(|| Splice::replacing(body, asks.value, "true")));
    }
    let options = top.member(None, "stream_options").map(|it| it.value);
    Ok(Some(match options {
        None => Splice::inside(
            body,
            top.text,
            r#""stream_options":{"include_usage":true},"#,
        ),
        Some(null @ "null") => Splice::replacing(body, null, r#"{"include_usage":true}"#),
        Some(empty) if is_empty(empty) => Splice::inside(body, empty, r#""include_usage":true"#),
        Some(options) => Splice::inside(body, options, r#""include_usage":true,"#),
    }))
}

/// What lowers each of the call's caps to `cap`, or else gives it one. The last in the body comes
/// first, so that none moves the next.
pub fn lower_cap(
    format: Format,
    model: &str,
    body: &[u8],
    cap_field: &str,
    cap: u64,
) -> Result<Vec<Splice<String>>> {
    let top = Object::read(format, body, cap_field)?;
    let mut splices = Vec::new();
    for sent in top.caps() {
        if sent.count()?.is_none_or(|sent| sent > cap) {
            splices.insert(0, Splice::replacing(body, sent.value, cap.to_string()));
        }
    }
    let own = settings::own_cap(format, model, cap_field);
    let Some((outer, name)) = own.filter(|_| top.caps().next().is_none()) else {
        return Ok(splices);
    };
    let put_inside = |object: &str, member: String| {
        let comma = if is_empty(object) { "" } else { "," };
        Splice::inside(body, object, member + comma)
    };
    let member = format!("\"{name}\":{cap}");
    let object = outer.map(|outer| (outer, top.member(None, outer).map(|it| it.value)));
    Ok(vec![match (top.member(outer, name), object) {
        (Some(null), _) => Splice::replacing(body, null.value, cap.to_string()),
        (None, None) => put_inside(top.text, member),
        (None, Some((outer, None))) => put_inside(top.text, format!("\"{outer}\":{{{member}}}")),
        (None, Some((_, Some(null @ "null")))) => {
            Splice::replacing(body, null, format!("{{{member}}}"))
        }
        (None, Some((_, Some(object)))) => put_inside(object, member),
    }])
}
