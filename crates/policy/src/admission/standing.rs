//! `limit_id_usage`: a caller's standing is what its claims read when they cost nothing.

use super::{Action, Admission, Check, Driver, Flow, Notice, Reason, Stage, State, rejections};
use crate::answer;
use crate::config::Block;
use crate::identify::Identifier;
use limit_id_limiter::decide::Verdict;

impl<'r> Admission<'r> {
    pub(super) fn read_standing(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        stage: &'r Stage,
    ) -> Flow<'r> {
        if !matches!(driver.method(), b"GET" | b"HEAD") {
            return Ok(());
        }
        if let Some(refusal) = self.refusal() {
            self.set_refusal_aside(driver, refusal)?;
        }
        // As an error page, it would answer the very guess that was refused.
        if let Some(earlier) = self.earlier_refusal()
            && let Reason::Rejections(_) = earlier.refusal.reason
        {
            return self.wait(State::Refused(earlier.refusal), Action::Refuse);
        }
        rejections::reject_unknown(driver, stage);

        let first = self.claims.borrow().len();
        let mut identifier = Identifier::default();
        let identified = stage
            .limits
            .iter()
            .try_for_each(|it| self.identify_limit(driver, block, stage, it, &mut identifier))
            .and_then(|()| self.require_payer(driver, block, stage, &mut identifier));
        if identified.is_err() {
            self.claims.borrow_mut().truncate(first);
            return identified;
        }
        for claim in &mut self.claims.borrow_mut()[first..] {
            // A dry run's ban keeps nobody out.
            claim.abuse.take_if(|_| claim.dry_run);
            // So that a ban in one zone keeps no other from being read.
            claim.dry_run = true;
        }
        let check = Check {
            stage,
            first,
            verdict: Verdict::default(),
            waiting: None,
        };
        self.charge(driver, check)
    }

    /// The claims are dropped, so that no header, report or settlement takes them for a request's.
    pub(super) fn keep_standing(&self, driver: impl Driver<'r>, check: Check<'r>) -> Flow<'r> {
        let claims = self.claims.borrow()[check.first..].to_vec();
        self.claims.borrow_mut().truncate(check.first);
        if let Some(unread) = claims.iter().find(|it| !it.has_reading()) {
            return Err(self.refuse_without_store(driver, &unread.tag.limit.zone));
        }
        let document = answer::standing::document(&check.stage.limits, &claims);
        let kept = driver.copy(document.as_bytes())?;
        self.history_or_new(driver)?.standing.set(Some(kept));
        for limit in &check.stage.limits {
            driver.notify(Notice::StandingRead(&limit.zone));
        }
        Ok(())
    }

    /// As JSON, once a location with `limit_id_usage` has let a GET pass.
    pub fn standing(&self) -> Option<&'r [u8]> {
        self.history.get()?.standing.get()
    }
}
