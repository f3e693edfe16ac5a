//! Access logs, merged and put in the order in which their requests began.

mod file;
pub mod format;

use crate::Result;
use crate::site::Site;
use crate::words::shape_of;
use file::File;
use format::{COMBINED, Format, LatestTime, Record};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use limit_id_limiter::clock::SECOND;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::path::PathBuf;

pub struct Logs {
    pub format: &'static Format,
    /// Each with the records of it that come next.
    files: Vec<(File, VecDeque<Record>)>,
    /// The files, by when their next records end.
    heads: BinaryHeap<Reverse<(u64, usize)>>,
    /// Records wait until no later line can have begun before them. Most come in order, and need no
    /// tree.
    in_order: VecDeque<Record>,
    out_of_order: BTreeMap<(u64, u64), Record>,
    longest: u64,
    spare: Vec<Record>,
    latest_time: LatestTime,
    progress: ProgressBar,
    pub requests: u64,
    pub unreadable: u64,
    first_unreadable: Option<String>,
    /// Whether two files cover the same time.
    overlaps: bool,
    latest_file: Option<usize>,
}

impl Logs {
    pub fn open(
        paths: &[PathBuf],
        sites: &[&Site],
        wanted: Option<&str>,
        longest: u64,
    ) -> Result<Self> {
        let size = paths
            .iter()
            .filter_map(|path| path.metadata().ok())
            .map(|it| it.len())
            .sum();
        let style =
            ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")?;
        let progress = ProgressBar::new(size)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        // The order of the arguments must not decide a tie.
        let mut paths = paths.to_vec();
        paths.sort();
        paths.dedup();
        let files: Vec<_> = paths
            .iter()
            .map(|path| File::open(path, &progress))
            .collect::<Result<_>>()?;
        let mut logs = Self {
            format: Box::leak(Box::new(choose_format(&files, sites, wanted)?)),
            files: files
                .into_iter()
                .map(|file| (file, VecDeque::new()))
                .collect(),
            heads: BinaryHeap::new(),
            in_order: VecDeque::new(),
            out_of_order: BTreeMap::new(),
            longest,
            spare: Vec::new(),
            latest_time: LatestTime::default(),
            progress,
            requests: 0,
            unreadable: 0,
            first_unreadable: None,
            overlaps: false,
            latest_file: None,
        };
        (0..logs.files.len()).for_each(|index| logs.read_ahead(index));
        Ok(logs)
    }

    fn read_record(&mut self, index: usize) -> Option<Record> {
        let mut record = self.spare.pop().unwrap_or_default();
        while self.files[index].0.next(&mut record.line) {
            if self
                .format
                .read(&mut record, &mut self.latest_time)
                .is_some()
            {
                return Some(record);
            }
            self.unreadable += 1;
            self.first_unreadable
                .get_or_insert_with(|| shape_of(&record.line));
        }
        None
    }

    /// Where the log has only seconds, the lines of each are spread evenly over it.
    fn read_ahead(&mut self, index: usize) {
        if self.files[index].1.len() <= 1 {
            let is_in_one_second = |ahead: &VecDeque<Record>| {
                ahead.front().map(|it| it.end) == ahead.back().map(|it| it.end)
            };
            let spreads = self.format.has_only_seconds();
            while (self.files[index].1.is_empty()
                || spreads && is_in_one_second(&self.files[index].1))
                && let Some(record) = self.read_record(index)
            {
                self.files[index].1.push_back(record);
            }
            let ahead = &mut self.files[index].1;
            let count = ahead.iter().take_while(|it| it.end == ahead[0].end).count() as u64;
            for (offset, record) in (0..count).map(|n| n * SECOND / count).zip(ahead) {
                record.start += offset;
                record.end += offset;
            }
        }
        self.heads.extend(
            self.files[index]
                .1
                .front()
                .map(|next| Reverse((next.end, index))),
        );
    }

    /// Hands each request to `work`.
    pub fn each(&mut self, mut work: impl FnMut(&Record) -> Result<()>) -> Result<()> {
        loop {
            let head = self.heads.pop();
            let until = head.map_or(u64::MAX, |Reverse((end, _))| {
                end.saturating_sub(self.longest)
            });
            while let Some(record) = self.take_first(until) {
                work(&record)?;
                self.spare.push(record);
            }
            let Some(Reverse((end, index))) = head else {
                break;
            };
            let has_more = |other: usize| {
                other != index
                    && self.files[other]
                        .1
                        .front()
                        .is_some_and(|next| next.end > end + SECOND)
            };
            self.overlaps |= self.latest_file.is_some_and(has_more);
            self.latest_file = Some(index);
            if let Some(mut record) = self.files[index].1.pop_front() {
                record.number = self.requests;
                self.requests += 1;
                match self
                    .in_order
                    .back()
                    .is_some_and(|last| last.start > record.start)
                {
                    true => {
                        _ = self
                            .out_of_order
                            .insert((record.start, record.number), record)
                    }
                    false => self.in_order.push_back(record),
                }
            }
            self.read_ahead(index);
        }
        self.progress.finish_and_clear();
        if let Some(fault) = self
            .files
            .iter_mut()
            .find_map(|(file, _)| file.fault.take())
        {
            return Err(fault.into());
        }
        match &self.first_unreadable {
            Some(line) if self.unreadable > self.requests => {
                Err(mismatch(self.format, line).into())
            }
            _ if self.requests == 0 => Err("the logs have no lines".into()),
            _ => Ok(()),
        }
    }

    fn take_first(&mut self, until: u64) -> Option<Record> {
        let first = self
            .in_order
            .front()
            .map_or((u64::MAX, 0), |it| (it.start, it.number));
        match self
            .out_of_order
            .first_entry()
            .filter(|other| *other.key() < first)
        {
            Some(other) => (other.key().0 < until).then(|| other.remove()),
            None => (first.0 < until).then(|| self.in_order.pop_front())?,
        }
    }

    /// What a reader must know about the logs as a whole.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if let Some(line) = &self.first_unreadable {
            notes.push(format!(
                "{} of the lines could not be read, such as: {line}",
                self.unreadable
            ));
        }
        if self.format.has_only_seconds() {
            notes.push("The log has whole seconds, so the requests of each are spread evenly over it. Add $msec to log_format.".into());
        }
        if self.overlaps {
            notes.push("Some logs cover the same time. They share each budget here, as nodes do with store=.".into());
        }
        notes
    }
}

fn mismatch(format: &Format, line: &str) -> String {
    let expected = if format.has_time() {
        "Name the log's format with --format."
    } else {
        "A format needs $msec, $time_iso8601 or $time_local."
    };
    format!(
        "most lines do not have the format \"{}\":\n  {}\nOne of them is:\n  {line}\n{expected}",
        format.name, format.text
    )
}

/// The one that reads most of the first lines, and of equals the one with most in it.
fn choose_format(files: &[File], sites: &[&Site], wanted: Option<&str>) -> Result<Format> {
    let lines = sites
        .iter()
        .flat_map(|site| &site.formats)
        .map(|line| line.words());
    let own = lines.filter_map(|words| Some(Format::new(words.get(1)?, words.get(2..)?)));
    let mut formats = vec![Format::new("combined", &[COMBINED])];
    formats.extend(own);
    match wanted {
        Some(text) if text.contains('$') => {
            formats = vec![Format::new(
                "--format",
                &[
                    if text.starts_with('{') {
                        "escape=json"
                    } else {
                        "escape=default"
                    },
                    text,
                ],
            )]
        }
        Some(name) => formats.retain(|format| format.name == name),
        None => {}
    }
    let sample = || files.iter().flat_map(|file| &file.sample);
    let reads = |format: &Format, line: &Vec<u8>| {
        let mut record = Record::default();
        record.line.clone_from(line);
        format
            .read(&mut record, &mut LatestTime::default())
            .is_some()
    };
    let best = formats.into_iter().max_by_key(|format| {
        (
            sample().filter(|line| reads(format, line)).count(),
            format.names().count(),
        )
    });
    let best = best.ok_or_else(|| {
        format!(
            "the configuration has no log_format \"{}\"",
            wanted.unwrap_or_default()
        )
    })?;
    let failed: Vec<_> = sample().filter(|line| !reads(&best, line)).collect();
    if 10 * failed.len() > 9 * sample().count() {
        return Err(mismatch(&best, &shape_of(failed[0])).into());
    }
    if best
        .column("request")
        .or(best.column("request_uri"))
        .or(best.column("uri"))
        .is_none()
    {
        return Err(format!(
            "the format \"{}\" does not say what was asked for: add $request to it",
            best.name
        )
        .into());
    }
    Ok(best)
}
