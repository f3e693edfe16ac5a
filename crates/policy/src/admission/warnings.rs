//! `warn=`: one request in a window learns that its key is past a share of its quota.
//!
//! A mark beside the zone holds the highest share that a key has been warned of, and whoever raises
//! it gives the warning. With a store, the store's mark decides. The node's then only spares it the
//! question, and stands in while the store is down.

use super::{Action, Admission, Check, Driver, Flow, Notice, State, charge};
use crate::claim::{ChargedTo, Claim};
use crate::config::AbuseTable;
use crate::settle::cost_so_far;
use limit_id_limiter::{
    claim::Outcome,
    rule::{MAX_COUNT, Quota, Rule, Window},
    state::mix,
    table::Table,
    warning::{Warning, WarningAnswer},
};
use std::cell::Cell;

/// Of one request.
#[derive(Default)]
pub(super) struct Warnings<'r> {
    /// `$limit_id_warning`
    text: Cell<&'r [u8]>,
    was_read: Cell<bool>,
    /// `None` unless a claim's cost may still rise. Else the sum of the costs, when last looked at.
    costs: Cell<Option<u64>>,
    questions: Cell<&'r [WarningQuestion]>,
}

#[derive(Clone, Copy)]
pub struct WarningQuestion {
    /// Its index among the request's claims.
    pub claim: usize,
    /// As far as this node knows.
    pub reached: Warning,
    /// The cost came after the claim's reading, so the store must look at its own count.
    pub is_late: bool,
    /// The node's mark.
    warned: u64,
}

/// The marks of one claim's key.
struct Marks<'r> {
    table: &'r Table<'r>,
    /// Each period of a plan has its own windows, and so its own mark.
    id: u64,
    quota: &'r Quota<'r>,
}

impl<'r> Marks<'r> {
    /// `None` for a claim that can have no warning.
    fn of(driver: impl Driver<'r>, claim: &Claim<'r>) -> Option<Self> {
        let zone = &*claim.tag.limit.zone;
        match claim.rule {
            // Such a claim only counts, as for the report of a plan that is `off`.
            Rule::Quota(Quota {
                limit: MAX_COUNT, ..
            }) => None,
            Rule::Quota(quota) if !zone.warn.is_empty() && claim.has_reading() => Some(Self {
                table: driver.abuse_table(zone, AbuseTable::Warnings)?,
                id: mix([claim.id, quota.period()]),
                quota,
            }),
            _ => None,
        }
    }

    /// Gives the share that it had.
    fn raise(&self, driver: impl Driver<'r>, Warning { share, end }: Warning) -> u64 {
        let (now, process) = (driver.clock().wall, driver.process());
        self.table
            .set_mark_if_higher(self.id, (share, end), now, process)
    }
}

/// `None` if it is sure that no warning is due.
fn question<'r>(
    driver: impl Driver<'r>,
    (index, claim): (usize, &Claim<'r>),
    is_late: bool,
) -> Option<WarningQuestion> {
    let (zone, clock) = (&*claim.tag.limit.zone, driver.clock());
    let marks = Marks::of(driver, claim)?;
    let claim = claim.without_ban();
    let (spent, now) = if is_late {
        let table = driver
            .seen_and_unsent(zone)
            .map_or(claim.table, |(seen, _)| seen);
        (table.spent(&claim, clock, driver.process()), clock.wall)
    } else {
        (claim.spent(), claim.reading.now)
    };
    let is_reached =
        |share: &&u64| spent > 0 && spent.saturating_mul(100) >= **share * marks.quota.limit;
    let share = zone.warn.iter().rfind(is_reached).copied().unwrap_or(0);
    let may_have_reached = if is_late && is_in_store(&claim) {
        *zone.warn.last()?
    } else {
        share
    };
    let warned = marks
        .table
        .mark(marks.id, clock.wall)
        .map_or(0, |(share, _)| share);
    let mut end = marks.quota.end_of_window(claim.reading.window_end, now);
    if let Window::FromFirstRequest(_) = marks.quota.window {
        end = claim.table.rounded_end(marks.quota.limit.max(spent), end);
    }
    (may_have_reached > warned).then_some(WarningQuestion {
        claim: index,
        reached: Warning { share, end },
        is_late,
        warned,
    })
}

fn is_in_store(claim: &Claim<'_>) -> bool {
    matches!(claim.tag.charged_to, ChargedTo::Store { .. })
}

fn is_charged_later(claim: &Claim<'_>) -> bool {
    let limit = claim.tag.limit;
    claim.outcome == Outcome::Charged && !limit.zone.warn.is_empty() && limit.is_charged_later()
}

impl<'r> Admission<'r> {
    fn warnings(&self) -> Option<&'r Warnings<'r>> {
        Some(&self.history.get()?.warnings)
    }

    /// For a stage that has just been decided.
    #[cold]
    pub(super) fn warn_of_stage(&self, driver: impl Driver<'r>, check: Check<'r>) -> Flow<'r> {
        let mut for_store = Vec::new();
        for (index, claim) in self.claims.borrow().iter().enumerate().skip(check.first) {
            if is_charged_later(claim) {
                self.history_or_new(driver)?.warnings.costs.set(Some(0));
                if is_in_store(claim) {
                    driver.watch_last_part()?;
                }
            }
            match question(driver, (index, claim), false) {
                Some(question) if is_in_store(claim) => for_store.push(question),
                Some(question) => self.warn_alone(driver, claim, question),
                None => {}
            }
        }
        if for_store.is_empty() {
            return Ok(());
        }
        let warnings = &self.history_or_new(driver)?.warnings;
        warnings.questions.set(driver.copy(&for_store)?);
        self.wait(State::AskingAboutWarnings(check), Action::AskAboutWarnings)
    }

    pub fn warning_questions(&self) -> &'r [WarningQuestion] {
        self.warnings().map_or(&[], |it| it.questions.get())
    }

    /// An answer for each question, in their order. This node decides those without one.
    pub fn hear_warnings(&self, driver: impl Driver<'r>, answers: &[Option<WarningAnswer>]) {
        let questions = self.warnings().map_or(&[][..], |it| it.questions.take());
        let claims = self.claims.borrow();
        for (index, &question) in questions.iter().enumerate() {
            let Some(claim) = claims.get(question.claim) else {
                continue;
            };
            let Some(&Some(WarningAnswer { reached, before })) = answers.get(index) else {
                self.warn_alone(driver, claim, question);
                continue;
            };
            if let Some(marks) = Marks::of(driver, claim) {
                let share = reached.share.max(before);
                marks.raise(driver, Warning { share, ..reached });
            }
            self.announce(driver, claim, before.max(question.warned), reached.share);
        }
    }

    fn warn_alone(&self, driver: impl Driver<'r>, claim: &Claim<'r>, question: WarningQuestion) {
        let Some(marks) = Marks::of(driver, claim) else {
            return;
        };
        let before = marks.raise(driver, question.reached);
        if before < question.reached.share && claim.tag.limit.zone.store.is_some() {
            driver.warn_in_store(claim, question.reached);
        }
        self.announce(driver, claim, before, question.reached.share);
    }

    /// One request may pass several shares.
    fn announce(&self, driver: impl Driver<'r>, claim: &Claim<'r>, before: u64, reached: u64) {
        let zone = &claim.tag.limit.zone;
        for &share in zone.warn.iter().filter(|&&it| before < it && it <= reached) {
            driver.notify(Notice::Warned(claim, share));
            // Without memory the log line must do.
            if let Ok(history) = self.history_or_new(driver) {
                let text = &history.warnings.text;
                let comma = if text.get().is_empty() { "" } else { "," };
                let more = format!("{comma}{}:{share}%", zone.name);
                if let Ok(longer) = driver.copy(&[text.get(), more.as_bytes()].concat()) {
                    text.set(longer);
                }
            }
        }
    }

    /// The response's last part has been passed on. Says whether there are
    /// [questions](Self::warning_questions), whose answers the access log must wait for.
    pub fn on_last_part(&self, driver: impl Driver<'r>) -> bool {
        let Some(warnings) = self.warnings().filter(|_| !self.is_refused()) else {
            return false;
        };
        self.raise_to_settlement(driver);
        let claims = self.claims.borrow();
        let charged = claims.iter().enumerate();
        let charged =
            charged.filter(|(_, it)| is_charged_later(it) && it.cost > 0 && is_in_store(it));
        let questions = Vec::from_iter(charged.filter_map(|it| question(driver, it, true)));
        warnings
            .questions
            .set(driver.copy(&questions).map_or(&[], |it| it));
        !warnings.questions.get().is_empty()
    }

    /// `$limit_id_warning`
    pub fn warning(&self, driver: impl Driver<'r>) -> &'r [u8] {
        let Some(warnings) = self.warnings() else {
            return b"";
        };
        // The access log comes before `on_end`, so the settlement cannot wait for that.
        let is_idle =
            matches!(self.state.get(), State::Running) && self.claims.try_borrow_mut().is_ok();
        if is_idle && let Some(costs) = warnings.costs.take() {
            // Meanwhile it is `None`, in case `settle=` reads this variable.
            self.raise_to_settlement(driver);
            warnings.was_read.set(true);
            self.warn_of_new_costs(driver, warnings, costs);
        }
        warnings.text.get()
    }

    /// Where the variable is used, a warning that is too late for it is left to the next request.
    #[inline]
    pub(super) fn warn_at_end(&self, driver: impl Driver<'r>) {
        if let Some(warnings) = self.warnings().filter(|it| !it.was_read.get())
            && let Some(costs) = warnings.costs.get()
        {
            self.warn_of_new_costs(driver, warnings, costs);
        }
    }

    /// Only if this request's own costs have changed: nginx may read a variable once for its length
    /// and again for its bytes, whatever other workers do in between.
    #[cold]
    fn warn_of_new_costs(&self, driver: impl Driver<'r>, warnings: &Warnings<'r>, earlier: u64) {
        let claims = self.claims.borrow();
        let charged = claims.iter().enumerate();
        let charged = charged.filter(|(_, it)| is_charged_later(it) && !is_in_store(it));
        let costs = charged.clone().map(|(_, claim)| claim.cost).sum();
        warnings.costs.set(Some(costs));
        for (index, claim) in charged.filter(|_| costs != earlier) {
            if let Some(question) = question(driver, (index, claim), true) {
                self.warn_alone(driver, claim, question);
            }
        }
    }

    /// The variable of `settle=` may not have its last value, so nothing is refunded yet.
    fn raise_to_settlement(&self, driver: impl Driver<'r>) {
        let count = self.claims.borrow().len();
        for index in 0..count {
            let claim = self.claims.borrow()[index];
            if is_charged_later(&claim)
                && let Some(cost) = cost_so_far(driver, claim.tag.limit)
                && cost > claim.cost
            {
                charge::amend(driver, &mut self.claims.borrow_mut()[index], cost);
            }
        }
    }
}
