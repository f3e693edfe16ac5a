//! The parts of HTTP/1.1 that requests and responses share.

use std::io::{self, BufRead, ErrorKind};

pub(crate) const MAX_HEADERS: usize = 256;

/// Header fields in order, repeats included. Names match in any case.
#[derive(Clone, Debug, Default)]
pub struct Headers(pub Vec<(String, String)>);

impl Headers {
    /// The field's value. A repeated field fails the test: see [`Headers::all`].
    #[track_caller]
    pub fn get(&self, name: &str) -> Option<&str> {
        let values = self.all(name);
        assert!(values.len() <= 1, "{name} is repeated: {values:?}");
        values.first().copied()
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        self.0
            .iter()
            .filter(|(field, _)| field.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
            .collect()
    }

    pub(crate) fn push(&mut self, name: &str, value: &str) {
        self.0.push((name.to_owned(), value.to_owned()));
    }

    pub(crate) fn from_fields<'a>(fields: impl Iterator<Item = (&'a str, &'a [u8])>) -> Self {
        let mut headers = Self::default();
        for (name, value) in fields {
            headers.push(name, &String::from_utf8_lossy(value));
        }
        headers
    }

    pub(crate) fn from_parsed(fields: &[httparse::Header]) -> Self {
        Self::from_fields(fields.iter().map(|field| (field.name, field.value)))
    }
}

/// A whole message: with `Content-Length`, or in chunks of `chunk_size` bytes.
pub(crate) fn encode(
    start_line: &str,
    headers: &Headers,
    body: Option<&[u8]>,
    chunk_size: Option<usize>,
) -> Vec<u8> {
    let mut bytes = format!("{start_line}\r\n").into_bytes();
    for (name, value) in &headers.0 {
        bytes.extend(format!("{name}: {value}\r\n").bytes());
    }
    match (body, chunk_size) {
        (None, _) => bytes.extend(b"\r\n"),
        (Some(body), None) => {
            bytes.extend(format!("Content-Length: {}\r\n\r\n", body.len()).bytes());
            bytes.extend(body);
        }
        (Some(body), Some(size)) => {
            bytes.extend(b"Transfer-Encoding: chunked\r\n\r\n");
            for chunk in body.chunks(size).chain([&[][..]]) {
                bytes.extend(format!("{:x}\r\n", chunk.len()).bytes());
                bytes.extend(chunk);
                bytes.extend(b"\r\n");
            }
        }
    }
    bytes
}

/// Reads up to and including the next empty line.
pub(crate) fn read_head(reader: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    loop {
        let line = read_line(reader)?;
        head.extend(&line);
        if line == b"\r\n" {
            return Ok(head);
        }
    }
}

/// Reads the body that the headers announce, or gives `None` when they announce none.
pub(crate) fn read_body(
    reader: &mut impl BufRead,
    headers: &Headers,
) -> io::Result<Option<Vec<u8>>> {
    if headers.get("Transfer-Encoding") == Some("chunked") {
        return read_chunks(reader).map(Some);
    }
    headers
        .get("Content-Length")
        .map(|length| read_exactly(reader, length.parse().unwrap()))
        .transpose()
}

fn read_chunks(reader: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let (_, size) = httparse::parse_chunk_size(&read_line(reader)?)
            .unwrap()
            .unwrap();
        if size == 0 {
            read_head(reader)?;
            return Ok(body);
        }
        body.extend(read_exactly(reader, size as usize)?);
        read_line(reader)?;
    }
}

fn read_line(reader: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line)?;
    if line.ends_with(b"\n") {
        Ok(line)
    } else {
        Err(ErrorKind::UnexpectedEof.into())
    }
}

fn read_exactly(reader: &mut impl BufRead, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    reader.read_exact(&mut bytes)?;
    Ok(bytes)
}
