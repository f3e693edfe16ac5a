//! AWS event streams, in which Bedrock sends a JSON document in each frame.
//!
//! A frame is read as it passes, and never kept: one may have 24 MB. Its checksums are left to the
//! client.

use crate::scanner::Scanner;
use crate::usage::Reported;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD_INDIFFERENT as BASE64;
use memchr::memmem;

/// The frame's length, that of its headers, and a checksum.
const PRELUDE: usize = 12;
const CHECKSUM: usize = 4;
/// Of the prelude and the headers. Bedrock's have about 100 bytes.
const MAX_HEAD: usize = 512;
/// Each is a header's name, the type of a string, the string's length, and the string.
const IS_EVENT: &[u8] = b":message-type\x07\x00\x05event";
const IS_CHUNK: &[u8] = b":event-type\x07\x00\x05chunk";
/// The member in which a chunk has the model's own event, in base64.
const BYTES: &[u8] = b"\"bytes\"";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Payload {
    /// The headers have not ended.
    #[default]
    Unknown,
    Json,
    /// So much of [`BYTES`] has come.
    BeforeBytes(usize),
    Bytes,
    Ignored,
}

#[derive(Default)]
pub struct Frames {
    head: Vec<u8>,
    /// How much of the frame has come.
    at: usize,
    payload: Payload,
    /// Digits that do not make a whole group of four yet.
    digits: Vec<u8>,
    decoded: Vec<u8>,
    is_damaged: bool,
}

impl Frames {
    /// No frame is so long that its first byte is more.
    pub fn may_start_with(byte: u8) -> bool {
        byte <= 1
    }

    pub fn read(&mut self, mut part: &[u8], scanner: &mut Scanner, reported: &mut Reported) {
        while !part.is_empty() && !self.is_damaged {
            let ends = self.ends();
            let [_, head_end, payload_end, frame_end] = ends;
            let Some(end) = ends.into_iter().find(|&end| end > self.at) else {
                break;
            };
            let (piece, rest) = part.split_at(part.len().min(end - self.at));
            if end <= head_end {
                let room = MAX_HEAD - self.head.len();
                self.head.extend_from_slice(&piece[..piece.len().min(room)]);
            } else if end == payload_end {
                self.read_payload(piece, scanner, reported);
            }
            (self.at, part) = (self.at + piece.len(), rest);
            if self.at == PRELUDE {
                let [_, head_end, payload_end, _] = self.ends();
                self.is_damaged = head_end > payload_end;
            } else if self.at == frame_end {
                self.end_frame(scanner, reported);
            }
        }
    }

    /// Where the prelude, the headers, the payload and the frame end, once the prelude has said.
    fn ends(&self) -> [usize; 4] {
        let Some(&[a, b, c, d, e, f, g, h, ..]) = self.head.first_chunk::<PRELUDE>() else {
            return [PRELUDE, PRELUDE, usize::MAX, usize::MAX];
        };
        let frame = u32::from_be_bytes([a, b, c, d]) as usize;
        let headers = u32::from_be_bytes([e, f, g, h]) as usize;
        [
            PRELUDE,
            PRELUDE.saturating_add(headers),
            frame.saturating_sub(CHECKSUM),
            frame,
        ]
    }

    fn has_header(&self, header: &[u8]) -> bool {
        memmem::find(&self.head[PRELUDE..], header).is_some()
    }

    fn read_payload(&mut self, mut piece: &[u8], scanner: &mut Scanner, reported: &mut Reported) {
        if self.payload == Payload::Unknown {
            self.payload = if !self.has_header(IS_EVENT) {
                Payload::Ignored
            } else if self.has_header(IS_CHUNK) {
                Payload::BeforeBytes(0)
            } else {
                Payload::Json
            };
        }
        while let (Payload::BeforeBytes(matched), [byte, rest @ ..]) = (self.payload, piece) {
            self.payload = match (BYTES.get(matched), byte) {
                (None, b'"') => Payload::Bytes,
                (None, _) => self.payload,
                (Some(wanted), _) if wanted == byte => Payload::BeforeBytes(matched + 1),
                (Some(_), _) => Payload::BeforeBytes((*byte == b'"').into()),
            };
            piece = rest;
        }
        match self.payload {
            Payload::Json => drop(scanner.scan(piece, reported)),
            Payload::Bytes => self.read_base64(piece, scanner, reported),
            _ => {}
        }
    }

    fn read_base64(&mut self, piece: &[u8], scanner: &mut Scanner, reported: &mut Reported) {
        const AT_ONCE: usize = 256;
        let end = memchr::memchr(b'"', piece);
        for digits in piece[..end.unwrap_or(piece.len())].chunks(AT_ONCE) {
            // A slash may be escaped.
            self.digits
                .extend(digits.iter().filter(|digit| !matches!(digit, b'\\' | b'=')));
            self.decode(self.digits.len() / 4 * 4, scanner, reported);
        }
        if end.is_some() {
            self.decode(self.digits.len(), scanner, reported);
            self.payload = Payload::Ignored;
        }
    }

    fn decode(&mut self, length: usize, scanner: &mut Scanner, reported: &mut Reported) {
        self.decoded.clear();
        if BASE64
            .decode_vec(&self.digits[..length], &mut self.decoded)
            .is_ok()
        {
            scanner.scan(&self.decoded, reported);
        }
        self.digits.drain(..length);
    }

    fn end_frame(&mut self, scanner: &mut Scanner, reported: &mut Reported) {
        // Any other frame is an exception or an error.
        reported.has_failed |= !self.has_header(IS_EVENT);
        scanner.give_up(reported);
        self.head.clear();
        self.digits.clear();
        (self.at, self.payload) = (0, Payload::Unknown);
    }
}
