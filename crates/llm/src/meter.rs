//! Finds the usage in a response as it passes.

use crate::events::{Edit, Events};
use crate::{Receipt, Usage};
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use std::io::Write;

pub struct Meter {
    events: Events,
    coding: Coding,
}

enum Coding {
    Plain,
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Box<ZlibDecoder<Vec<u8>>>),
    /// An unknown coding, or a stream that is damaged from here on.
    Unreadable,
}

/// Deflate makes at most about 1,000 times as much of them.
const COMPRESSED_BYTES_AT_ONCE: usize = 64;

impl Meter {
    /// `hides_usage` takes out the event that `include_usage` has added, unless the response is
    /// compressed.
    pub fn new(content_encoding: &[u8], hides_usage: bool) -> Self {
        let coding = match &content_encoding.trim_ascii().to_ascii_lowercase()[..] {
            b"" | b"identity" => Coding::Plain,
            b"gzip" | b"x-gzip" => Coding::Gzip(Box::new(MultiGzDecoder::new(Vec::new()))),
            b"deflate" => Coding::Deflate(Box::new(ZlibDecoder::new(Vec::new()))),
            _ => Coding::Unreadable,
        };
        Self {
            events: Events::new(hides_usage && matches!(coding, Coding::Plain)),
            coding,
        }
    }

    pub fn for_choices(mut self, choices: u64) -> Self {
        self.events.reported.choices = choices;
        self
    }

    /// `None` if the part goes on as it is.
    #[inline]
    pub fn read(&mut self, part: &[u8]) -> Option<Box<Edit>> {
        if let Coding::Plain = self.coding {
            return self.events.read(part);
        }
        for piece in part.chunks(COMPRESSED_BYTES_AT_ONCE) {
            self.read_compressed(piece);
        }
        None
    }

    #[cold]
    fn read_compressed(&mut self, piece: &[u8]) {
        let (result, text) = match &mut self.coding {
            Coding::Gzip(decoder) => (
                decoder.write_all(piece).and_then(|()| decoder.flush()),
                decoder.get_mut(),
            ),
            Coding::Deflate(decoder) => (
                decoder.write_all(piece).and_then(|()| decoder.flush()),
                decoder.get_mut(),
            ),
            Coding::Plain | Coding::Unreadable => return,
        };
        self.events.read(&std::mem::take(text));
        if result.is_err() {
            self.coding = Coding::Unreadable;
        }
    }

    /// No part follows. Gives any bytes that are still to go on.
    pub fn end(&mut self, is_whole: bool) -> Option<Box<Edit>> {
        let events = &mut self.events;
        if is_whole {
            events.reported.end_response();
            let is_readable = !matches!(self.coding, Coding::Unreadable);
            if is_readable && !events.reported.is_final() && events.is_cut_short() {
                events.reported.has_failed = true;
            }
        }
        if events.held.is_empty() {
            return None;
        }
        Some(Box::new(Edit {
            before: std::mem::take(&mut events.held),
            kept: 0..0,
        }))
    }

    /// Changes whenever the model stops, first runs a tool, or states its final usage.
    #[inline]
    pub fn progress(&self) -> u32 {
        self.events.reported.progress()
    }

    /// Whether the model has stopped, in every choice.
    pub fn has_finished(&self) -> bool {
        let reported = &self.events.reported;
        reported.finished >= reported.choices.max(1) || reported.is_done || reported.is_final()
    }

    /// Whether the provider has run a tool of its own.
    pub fn has_run_tools(&self) -> bool {
        self.events.reported.has_run_tools()
    }

    /// Whether the provider has failed, declined or dropped the call, under a status of success.
    pub fn has_failed(&self) -> bool {
        self.events.reported.has_failed
    }

    /// Bedrock states a call's usage in the head.
    pub fn read_header(&mut self, name: &[u8], value: &[u8]) {
        self.events.reported.note_header(name, value);
    }

    /// `None` until the response has stated all that the call used.
    pub fn usage(&self) -> Option<Usage> {
        let reported = &self.events.reported;
        reported.is_final().then(|| reported.usage())
    }

    /// All that the response has stated so far about its bill.
    pub fn receipt(&self) -> Receipt {
        self.events.reported.receipt()
    }

    /// What the response has stated so far, with at least an estimate of the output in it.
    pub fn usage_so_far(&self) -> Usage {
        let reported = &self.events.reported;
        let stated = reported.usage();
        let seen = reported.output_seen.tokens() + self.events.scanner.unfinished_output();
        Usage {
            output: stated.output.max(seen),
            ..stated
        }
    }
}
