//! The lines of one log.

use crate::Result;
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;
use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

const MAX_LINE: u64 = 1 << 20;
const SAMPLE_LINES: usize = 200;

pub struct File {
    name: String,
    reader: Box<dyn BufRead>,
    /// Its first lines, which are read early to tell the format.
    pub sample: VecDeque<Vec<u8>>,
    /// Why it could not be read to its end.
    pub fault: Option<String>,
}

impl File {
    /// `-` is standard input.
    pub fn open(path: &Path, progress: &ProgressBar) -> Result<Self> {
        let name = path.display().to_string();
        let explain = |error| format!("cannot read {name}: {error}");
        let input: Box<dyn Read> = if name == "-" {
            Box::new(io::stdin())
        } else {
            Box::new(std::fs::File::open(path).map_err(explain)?)
        };
        let mut plain = BufReader::with_capacity(1 << 16, progress.wrap_read(input));
        let reader: Box<dyn BufRead> = match plain.fill_buf().map_err(explain)? {
            [0x1f, 0x8b, ..] => Box::new(BufReader::with_capacity(
                1 << 16,
                MultiGzDecoder::new(plain),
            )),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                return Err(format!("{name} is UTF-16: save it as UTF-8").into());
            }
            _ => Box::new(plain),
        };
        let mut file = Self {
            name,
            reader,
            sample: VecDeque::new(),
            fault: None,
        };
        let mut line = Vec::new();
        while file.sample.len() < SAMPLE_LINES && file.read(&mut line) {
            file.sample.push_back(
                line.strip_prefix("\u{feff}".as_bytes())
                    .unwrap_or(&line)
                    .to_vec(),
            );
        }
        Ok(file)
    }

    /// `false` at the end.
    pub fn next(&mut self, line: &mut Vec<u8>) -> bool {
        self.sample.pop_front().map(|first| *line = first).is_some() || self.read(line)
    }

    /// Passes over empty lines, and cuts one that is too long.
    fn read(&mut self, line: &mut Vec<u8>) -> bool {
        line.clear();
        while line.trim_ascii_start().is_empty() && self.fault.is_none() {
            line.clear();
            let read = self.reader.by_ref().take(MAX_LINE).read_until(b'\n', line);
            match read.and_then(|length| {
                if length as u64 == MAX_LINE && !line.ends_with(b"\n") {
                    self.reader.skip_until(b'\n').and(Ok(1))
                } else {
                    Ok(length)
                }
            }) {
                Ok(0) => return false,
                Ok(_) => while line.pop_if(|last| matches!(last, b'\n' | b'\r')).is_some() {},
                Err(error) => {
                    self.fault = Some(format!("{} cannot be read to its end: {error}", self.name))
                }
            }
        }
        self.fault.is_none()
    }
}
