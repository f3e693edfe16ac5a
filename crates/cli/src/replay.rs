//! Takes a log's requests through the module's own admission, on the log's clock.
//!
//! Each request is a future, which [`Replay`] polls when its [`Worker`] has an event due for it.

mod driver;
mod job;
mod memory;
pub mod tally;
mod worker;
pub mod zones;

pub use worker::Worker;

use crate::Result;
use crate::gaps::Gap;
use crate::log::format::{Format, Record};
use crate::route::Router;
use crate::site::Site;
use crate::sources::Sources;
use job::Job;
use limit_id_limiter::stats::Status;
use limit_id_policy::config;
use rustc_hash::FxHashMap;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use tally::Counts;
use zones::ReplayZone;

/// A request's `$limit_id_status` and `$limit_id_name`.
pub type Replayed = Option<(Status, Option<&'static config::Zone>)>;

type Running = Pin<Box<dyn Future<Output = (Job, Replayed)>>>;

pub struct Replay {
    pub site: &'static Site,
    sources: &'static Sources,
    router: &'static Router,
    worker: &'static Worker,
    /// By their records' numbers.
    waiting: FxHashMap<u64, Running>,
    /// For their memory.
    spare_jobs: Vec<Job>,
    late: Gap,
    pub counts: Counts,
    /// With their records' numbers, for the caller to take.
    pub verdicts: Vec<(u64, Replayed)>,
    /// These three are filled in by [`Self::finish`].
    pub zones: Vec<ReplayZone>,
    pub start: u64,
    pub now: u64,
}

impl Replay {
    /// With limits `lifted`, it refuses nobody, and notes what each caller needs.
    pub fn new(
        site: &'static Site,
        format: &'static Format,
        server: Option<&str>,
        is_lifted: bool,
    ) -> Result<Self> {
        let sources = Sources::new(site, format);
        let router = Router::new(sources, server)?;
        let worker = Worker::new(sources, is_lifted).ok_or("a zone is too small")?;
        let late = "The line comes too long after its request began, so it is replayed late.";
        Ok(Self {
            site,
            sources,
            router: Box::leak(Box::new(router)),
            worker: Box::leak(Box::new(worker)),
            waiting: FxHashMap::default(),
            spare_jobs: Vec::new(),
            late: site.gaps.add(format!("{late} Raise --longest.")),
            counts: Counts::default(),
            verdicts: Vec::new(),
            zones: Vec::new(),
            start: 0,
            now: 0,
        })
    }

    /// Gives its path, if that is wanted.
    pub fn add(&mut self, record: &Record, wants_path: bool) -> Vec<u8> {
        self.run_until(record.start);
        if record.start < self.worker.now() {
            self.site.gaps.request.set(record.number);
            self.site.gaps.touch(self.late);
        }
        self.worker.advance_to(record.start);
        let mut job = self.spare_jobs.pop().unwrap_or_default();
        job.record.copy_from(record);
        let path = if wants_path {
            job.path(self.sources, self.worker)
        } else {
            Vec::new()
        };
        self.poll(
            record.number,
            Box::pin(job.run(self.sources, self.router, self.worker)),
        );
        path
    }

    /// After the last line.
    pub fn finish(&mut self) {
        self.run_until(u64::MAX);
        self.start = self.worker.start();
        self.now = self.worker.now();
        self.zones = self.worker.zones.take();
        for zone in &mut self.zones {
            zone.tally.chart.add(self.now - self.start, 0);
        }
    }

    fn run_until(&mut self, end: u64) {
        while let Some((time, number)) = self.worker.next_event(end) {
            if let Some(running) = self.waiting.remove(&number) {
                self.worker.advance_to(time);
                self.poll(number, running);
            }
        }
    }

    fn poll(&mut self, number: u64, mut running: Running) {
        self.site.gaps.request.set(number);
        match running
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            Poll::Pending => _ = self.waiting.insert(number, running),
            Poll::Ready((job, verdict)) => {
                if let Some((status, _)) = verdict {
                    self.counts.add(status);
                }
                self.verdicts.push((number, verdict));
                self.spare_jobs.push(job);
            }
        }
    }
}
