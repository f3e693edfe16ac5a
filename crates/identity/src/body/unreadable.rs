//! Why a request's values cannot be told. The text goes to the client, and never quotes the
//! request.

use super::MAX_TEXT;
use super::json::MAX_DEPTH;
use crate::MAX_VALUES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("The request has more than {MAX_VALUES} different values for one key.")]
    TooManyValues,
    #[error("The request's values for one key add up to more than {MAX_TEXT} bytes.")]
    ValuesTooLong,
    #[error(
        "The request has a mail address that is broken up in too many places. Send it as name@example.com."
    )]
    AmbiguousAddress,
    #[error("The request body is larger than {max_body} bytes.")]
    TooLarge { max_body: usize },
    #[error("The request body is compressed. Send it without Content-Encoding.")]
    Compressed,
    #[error("The request has more than one Content-Type.")]
    SeveralContentTypes,
    #[error(
        "The charset in Content-Type is not supported for this text. Send UTF-8, labelled as such."
    )]
    Charset,
    #[error("The request holds text that is not UTF-8, such as UTF-16 or Latin-1. Send UTF-8.")]
    NotUtf8,
    #[error("The request body is not {}.", expected(*.reads_json, *.reads_forms))]
    UnknownFormat { reads_json: bool, reads_forms: bool },
    #[error("The request body is malformed JSON, at line {line}, column {column}.")]
    MalformedJson { line: usize, column: usize },
    #[error("The request body is JSON nested more than {MAX_DEPTH} deep.")]
    TooDeep,
    #[error("The request body is a malformed multipart form: {0}.")]
    MalformedMultipart(&'static str),
    #[error("The request has different values for one field. Send it once.")]
    DifferentValues,
    #[error(
        "The request lacks a field that says what it costs, or that field is not a number in range."
    )]
    NotACost,
    #[error("The request body is not a JSON object.")]
    NotAnObject,
    #[error("The request has \"{0}\" more than once.")]
    Repeated(&'static str),
    #[error("The request's \"{0}\" has the wrong type, value or case.")]
    Mistyped(&'static str),
}

impl Unreadable {
    pub fn status(self) -> u16 {
        match self {
            Self::TooLarge { .. } => 413,
            Self::Compressed => 415,
            _ => 400,
        }
    }
}

fn expected(reads_json: bool, reads_forms: bool) -> &'static str {
    match (reads_json, reads_forms) {
        (true, false) => "JSON",
        (true, true) => {
            "JSON, or a form with Content-Type application/x-www-form-urlencoded or multipart/form-data"
        }
        (false, _) => {
            "a form with Content-Type application/x-www-form-urlencoded or multipart/form-data"
        }
    }
}
