//! A `log_format`, and reading a line by it.

use crate::site::names::pieces;
use jiff::Timestamp;
use limit_id_limiter::clock::{DAY, SECOND};
use std::ops::Range;

pub const COMBINED: &str = r#"$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent""#;
/// The best first.
const TIMES: [&str; 3] = ["msec", "time_iso8601", "time_local"];

pub struct Format {
    pub name: String,
    pub text: String,
    is_json: bool,
    is_raw: bool,
    start: String,
    /// Each variable's name, and the text that follows it.
    columns: Vec<(String, Vec<u8>)>,
    /// Which of [`TIMES`] it has, and in which column.
    time: Option<(usize, usize)>,
    duration: Option<usize>,
}

#[derive(Default)]
pub struct Record {
    pub line: Vec<u8>,
    spans: Vec<Range<u32>>,
    /// In milliseconds since 1970.
    pub start: u64,
    pub end: u64,
    /// Its place in the logs.
    pub number: u64,
}

impl Record {
    /// As `clone_from`, in the memory that it has.
    pub fn copy_from(&mut self, other: &Self) {
        self.line.clone_from(&other.line);
        self.spans.clone_from(&other.spans);
        self.start = other.start;
        self.end = other.end;
        self.number = other.number;
    }

    /// With its escapes.
    pub fn written(&self, column: usize) -> &[u8] {
        &self.line[self.spans[column].start as usize..self.spans[column].end as usize]
    }
}

/// The latest time that was read, and its text. Most lines repeat it.
#[derive(Default)]
pub struct LatestTime(Vec<u8>, u64);

/// From seconds with up to three decimals.
pub fn milliseconds(text: &[u8]) -> Option<u64> {
    let (whole, fraction) = text.split_at(memchr::memchr(b'.', text).unwrap_or(text.len()));
    let mut digits = whole
        .iter()
        .chain(fraction.iter().skip(1).chain(b"000").take(3));
    digits.try_fold(0, |sum, digit| {
        digit
            .is_ascii_digit()
            .then(|| sum * 10 + u64::from(digit - b'0'))
            .filter(|&it| it < 100_000 * DAY)
    })
}

impl Format {
    /// From the words after a `log_format`'s name.
    pub fn new(name: &str, words: &[&str]) -> Self {
        let escape = words.first().and_then(|it| it.strip_prefix("escape="));
        let text = words[usize::from(escape.is_some())..].concat();
        let (mut texts, names): (Vec<_>, Vec<_>) = pieces(&text).unzip();
        texts.push("");
        let columns = names
            .iter()
            .zip(&texts[1..])
            .filter(|(name, _)| !name.is_empty());
        let mut format = Self {
            name: name.to_owned(),
            is_json: escape == Some("json"),
            is_raw: escape == Some("none"),
            start: texts[0].to_owned(),
            columns: columns
                .map(|(name, after)| (name.to_ascii_lowercase(), after.as_bytes().to_vec()))
                .collect(),
            time: None,
            duration: None,
            text: text.clone(),
        };
        format.time = TIMES
            .iter()
            .enumerate()
            .find_map(|(kind, name)| Some((kind, format.column(name)?)));
        format.duration = format.column("request_time");
        format
    }

    pub fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|(its, _)| its == name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|(name, _)| name.as_str())
    }

    pub fn has_time(&self) -> bool {
        self.time.is_some()
    }

    pub fn has_only_seconds(&self) -> bool {
        self.column("msec").is_none()
    }

    /// Finds the columns and times of the record's line. Text after the format's end is passed
    /// over.
    pub fn read(&self, record: &mut Record, latest: &mut LatestTime) -> Option<()> {
        let (line, mut at) = (&record.line, self.start.len());
        line.starts_with(self.start.as_bytes()).then_some(())?;
        record.spans.clear();
        for (index, (_, after)) in self.columns.iter().enumerate() {
            let is_open = after.is_empty() && index + 1 == self.columns.len();
            let end = if is_open {
                line.len()
            } else {
                self.find(line, at, after)?
            };
            record.spans.push(at as u32..end as u32);
            at = end + after.len();
        }
        // More lines, with another kind of end.
        (!line[at..].contains(&b'\r')).then_some(())?;
        let (kind, column) = self.time?;
        let text = record.written(column);
        if kind > 0 && (latest.0 != text || text.is_empty()) {
            let time = match (kind, str::from_utf8(text).ok()?) {
                (1, text) => text.parse(),
                (_, text) => Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", text),
            };
            *latest = LatestTime(text.to_vec(), time.ok()?.as_millisecond().try_into().ok()?);
        }
        let end = Some(if kind == 0 {
            milliseconds(text)?
        } else {
            latest.1
        })
        .filter(|time| (400 * DAY..80_000 * DAY).contains(time))?;
        let duration = self
            .duration
            .map_or(Some(0), |column| milliseconds(record.written(column)))?;
        (record.start, record.end) = (end - duration.min(365 * DAY - SECOND), end);
        Some(())
    }

    fn find(&self, line: &[u8], from: usize, wanted: &[u8]) -> Option<usize> {
        let Some(&first) = wanted.first() else {
            return Some(from);
        };
        let is_escaped = |at: usize| {
            line[from..at]
                .iter()
                .rev()
                .take_while(|&&byte| byte == b'\\')
                .count()
                % 2
                == 1
        };
        let mut places = memchr::memchr_iter(first, &line[from..]).map(|at| from + at);
        places.find(|&at| line[at..].starts_with(wanted) && !(self.is_json && is_escaped(at)))
    }

    /// `None` if the value is just as it is written.
    pub fn unescape(&self, written: &[u8]) -> Option<Vec<u8>> {
        if written == b"-" && !self.is_json && !self.is_raw {
            return Some(Vec::new());
        }
        memchr::memchr(b'\\', written).filter(|_| !self.is_raw)?;
        let (mut value, mut rest) = (Vec::new(), written);
        let hex = |digits: &[u8]| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        while let Some(&first) = rest.first() {
            let (byte, length) = match *rest {
                [b'\\', b'x', high, low, ..] if !self.is_json => {
                    hex(&[high, low]).map(|it| (it, 4))
                }
                [b'\\', b'u', b'0', b'0', high, low, ..] if self.is_json => {
                    hex(&[high, low]).map(|it| (it, 6))
                }
                [b'\\', letter, ..] if self.is_json => Some((
                    b"nrtbf"
                        .iter()
                        .position(|&it| it == letter)
                        .map_or(letter, |it| b"\n\r\t\x08\x0c"[it]),
                    2,
                )),
                _ => None,
            }
            .unwrap_or((first, 1));
            value.push(byte);
            rest = &rest[length..];
        }
        Some(value)
    }
}
