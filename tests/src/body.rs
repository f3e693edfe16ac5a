//! Requests with a body in each of the formats that keys read.

use crate::Request;

pub const JSON: &str = "application/json";
pub const FORM: &str = "application/x-www-form-urlencoded";
pub const MULTIPART: &str = "multipart/form-data; boundary=B0";

pub fn json(path: &str, body: impl Into<Vec<u8>>) -> Request {
    Request::post(path, body).header("Content-Type", JSON)
}

/// `{"email": address}`
pub fn json_email(path: &str, address: &str) -> Request {
    json(path, serde_json::json!({ "email": address }).to_string())
}

pub fn form(path: &str, body: impl Into<Vec<u8>>) -> Request {
    Request::post(path, body).header("Content-Type", FORM)
}

pub fn multipart(path: &str, fields: &[(&str, &str)]) -> Request {
    let part = |(name, value): &(&str, &str)| {
        format!("--B0\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    Request::post(
        path,
        fields.iter().map(part).collect::<String>() + "--B0--\r\n",
    )
    .header("Content-Type", MULTIPART)
}
