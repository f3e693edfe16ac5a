//! What one trial measured, and which of its checks held.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use limit_id_tests::Nginx;

const BREACHES_SHOWN: usize = 25;

#[derive(Default)]
pub struct Report {
    title: String,
    lines: Vec<String>,
    has_failed: bool,
}

impl Report {
    /// The harness panics when it gives up waiting, which ends the trial and fails it.
    pub fn of(title: &str, trial: impl FnOnce(&mut Self)) -> Self {
        let (mut report, start) = (Self::default(), Instant::now());
        let panic = catch_unwind(AssertUnwindSafe(|| trial(&mut report))).err();
        let cause = panic.map(|panic| {
            panic
                .downcast_ref::<String>()
                .cloned()
                .unwrap_or("see above".to_owned())
        });
        report.check("nginx starts, reloads and stops when it is told to", cause);
        report.title = format!("{title} ({} s)", start.elapsed().as_secs());
        report
    }

    pub fn note(&mut self, line: String) {
        self.lines.push(line);
    }

    pub fn check(&mut self, claim: &str, breaches: impl IntoIterator<Item = String>) {
        let breaches: Vec<String> = breaches.into_iter().collect();
        if breaches.is_empty() {
            return self.note(format!("ok      {claim}"));
        }
        self.has_failed = true;
        self.note(format!("FAILED  {claim} ({} against)", breaches.len()));
        self.lines.extend(
            breaches
                .iter()
                .take(BREACHES_SHOWN)
                .map(|breach| format!("          {breach}")),
        );
    }

    /// Stops nginx first, because that is when it logs leaked connections.
    pub fn check_error_log(&mut self, mut nginx: Nginx) {
        nginx.stop();
        let faults = nginx.faults();
        faults.iter().for_each(|fault| nginx.allow_fault(fault));
        self.check("no process crashes by itself, or logs an alert", faults);
    }

    pub fn has_passed(&self) -> bool {
        !self.has_failed
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "{}", self.title)?;
        self.lines
            .iter()
            .try_for_each(|line| writeln!(formatter, "  {line}"))
    }
}
