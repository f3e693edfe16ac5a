//! Which limits a request meets in the location of an error page, and what becomes of a refusal
//! that has led there.

use super::claims::ZoneSet;
use super::warnings::Warnings;
use super::{Admission, Driver, Notice, Refusal, Stage, State, charge};
use crate::OutOfMemory;
use crate::claim::Claim;
use crate::config::{Block, Limit};
use limit_id_limiter::claim::Outcome;
use std::cell::Cell;

/// What has brought a request to its location.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// Also by `try_files` or another internal redirect.
    Direct,
    /// An `error_page` with a bare `=` or `=2xx`. It meets all the location's limits.
    HandedOn,
    /// Any other. It meets only the lines that are written in the location.
    ErrorPage,
    /// `post_action`. It meets none.
    AfterResponse,
}

/// A refusal, after which the limits of its error page were asked.
pub struct EarlierRefusal<'r> {
    pub refusal: Refusal<'r>,
    /// As they were then.
    pub claims: &'r [Claim<'r>],
    pub block: Option<&'r Block>,
}

/// What few admissions need, so that the others do not pay for its room.
#[derive(Default)]
pub(super) struct History<'r> {
    /// The zones that passed the request uncounted, so that none reports that twice.
    pub skipped: ZoneSet<'r>,
    refusal: Cell<Option<&'r EarlierRefusal<'r>>>,
    /// The zones that the request met before the application gave the status that led to an error
    /// page. They have followed that status, and the others follow the page's.
    answered: ZoneSet<'r>,
    was_answered: Cell<bool>,
    pub warnings: Warnings<'r>,
    /// The answer of `limit_id_usage`.
    pub standing: Cell<Option<&'r [u8]>>,
}

impl<'r> Admission<'r> {
    pub(super) fn history_or_new(
        &self,
        driver: impl Driver<'r>,
    ) -> Result<&'r History<'r>, OutOfMemory> {
        let history = match self.history.get() {
            Some(history) => history,
            None => driver.put(History::default())?,
        };
        self.history.set(Some(history));
        Ok(history)
    }

    /// Whether the request meets any of the stage's limits. If so, it is no longer refused.
    #[inline]
    pub(super) fn begin(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        stage: &Stage,
    ) -> Result<bool, OutOfMemory> {
        if driver.arrival() == Arrival::Direct && !self.is_refused() {
            // `recursive_error_pages` hides that a failure has handed the request on.
            let is_owed = |claim: &Claim<'_>| self.is_owed_again(driver, block, claim);
            if driver.has_had_upstream() && self.claims.borrow().iter().any(is_owed) {
                self.follow_earlier_status(driver, block)?;
            }
            return Ok(true);
        }
        self.begin_in_error_page(driver, block, stage)
    }

    #[cold]
    fn begin_in_error_page(
        &self,
        driver: impl Driver<'r>,
        block: &'r Block,
        stage: &Stage,
    ) -> Result<bool, OutOfMemory> {
        if block.settings.has_stock_rules() {
            return Ok(!self.is_refused() && driver.arrival() != Arrival::AfterResponse);
        }
        let is_new = |limit: &Limit| {
            let claims = self.claims.borrow();
            let is_owed = |claim: &Claim<'_>| {
                claim.tag.limit.zone.index == limit.zone.index
                    && self.is_owed_again(driver, block, claim)
            };
            self.is_refused() || !block.excuses(&claims, limit) || claims.iter().any(is_owed)
        };
        let mut limits = stage.limits.iter();
        if !limits.any(|limit| is_new(limit) && self.reaches(driver, block, limit)) {
            return Ok(false);
        }
        match self.refusal() {
            Some(refusal) => self.set_refusal_aside(driver, refusal)?,
            None => self.follow_earlier_status(driver, block)?,
        }
        Ok(true)
    }

    /// Whether the way that the request has come lets the limit apply.
    #[inline]
    pub(super) fn reaches(&self, driver: impl Driver<'r>, block: &Block, limit: &Limit) -> bool {
        match driver.arrival() {
            Arrival::Direct | Arrival::HandedOn => true,
            Arrival::ErrorPage if block.settings.has_stock_rules() => true,
            Arrival::ErrorPage => {
                block.is_own(limit) && !self.shows_refusal_of(driver, block, limit)
            }
            Arrival::AfterResponse => false,
        }
    }

    /// A page is often served under the very limit whose refusal it shows, which must not refuse
    /// the page too. A POST is no request for a page.
    #[cold]
    fn shows_refusal_of(&self, driver: impl Driver<'r>, block: &Block, limit: &Limit) -> bool {
        let is_of_zone = |claim: &Claim<'_>| claim.tag.limit.zone.index == limit.zone.index;
        let was_asked = |claims: &[Claim<'_>], refused_in: Option<&Block>| {
            refused_in.is_some_and(|it| std::ptr::eq(it, block)) || claims.iter().any(is_of_zone)
        };
        matches!(driver.method(), b"GET" | b"HEAD")
            && match self.earlier_refusal() {
                _ if self.is_refused() => was_asked(&self.claims.borrow(), self.block()),
                Some(earlier) => was_asked(earlier.claims, earlier.block),
                None => false,
            }
    }

    /// The location in which the request last stopped.
    fn block(&self) -> Option<&'r Block> {
        self.position.get().map(|(block, _)| block)
    }

    /// Keeps only the claims that the refusal has left charged, so every other zone is asked afresh.
    pub(super) fn set_refusal_aside(
        &self,
        driver: impl Driver<'r>,
        refusal: Refusal<'r>,
    ) -> Result<(), OutOfMemory> {
        let mut claims = self.claims.borrow_mut();
        let earlier = driver.put(EarlierRefusal {
            refusal,
            claims: driver.copy(&claims)?,
            block: self.block(),
        })?;
        self.history_or_new(driver)?.refusal.set(Some(earlier));
        claims.retain(|claim| claim.outcome == Outcome::Charged);
        self.state.set(State::Running);
        driver.notify(Notice::AskedAfresh);
        Ok(())
    }

    /// Now, because the page's limits may refuse the request, and a wrong password must count all
    /// the same.
    fn follow_earlier_status(
        &self,
        driver: impl Driver<'r>,
        block: &Block,
    ) -> Result<(), OutOfMemory> {
        let Some((status, is_fresh)) = driver.status_before_error_page() else {
            return Ok(());
        };
        let history = self.history_or_new(driver)?;
        if history.was_answered.get() {
            return Ok(());
        }
        charge::follow_status(driver, &self.claims, status, is_fresh, |_| true);
        let stands = |claim: &Claim<'r>| !self.is_owed_again(driver, block, claim);
        self.claims.borrow_mut().retain(stands);
        history.was_answered.set(true);
        for claim in self.claims.borrow().iter() {
            if claim.tag.limit.needs_status() {
                history.answered.insert(driver, &claim.tag.limit.zone)?;
            }
        }
        Ok(())
    }

    /// Whether the claim is refunded for a failure that has handed the request on to this block,
    /// where its zone applies too. The page for a credential that was turned down serves nobody.
    #[cold]
    fn is_owed_again(&self, driver: impl Driver<'r>, block: &Block, claim: &Claim<'_>) -> bool {
        let limit = claim.tag.limit;
        let is_refunded =
            |(status, _)| matches!(status, 400 | 402 | 404..) && limit.refund.has(status);
        !self.was_answered()
            && !block.settings.has_stock_rules()
            && matches!(driver.arrival(), Arrival::Direct | Arrival::HandedOn)
            && driver.status_before_error_page().is_some_and(is_refunded)
            && block.limits().any(|it| it.zone.index == limit.zone.index)
    }

    /// Whether the application had answered before an error page's limits were asked.
    pub(super) fn was_answered(&self) -> bool {
        self.history.get().is_some_and(|it| it.was_answered.get())
    }

    /// Whether that answer has decided what the limit charges.
    #[inline]
    pub(super) fn has_followed_status(&self, limit: &Limit) -> bool {
        let history = self.history.get();
        history.is_some_and(|it| it.answered.contains(&limit.zone))
    }

    #[inline]
    pub fn earlier_refusal(&self) -> Option<&'r EarlierRefusal<'r>> {
        self.history.get()?.refusal.get()
    }

    /// The refusal that a response with this status tells of, though its page's limits have passed.
    #[inline]
    pub fn refusal_on_error_page(
        &self,
        driver: impl Driver<'r>,
        status: u16,
    ) -> Option<&'r EarlierRefusal<'r>> {
        self.earlier_refusal().filter(|earlier| {
            let is_shown =
                driver.arrival() == Arrival::ErrorPage || status == earlier.refusal.status;
            is_shown && !self.is_refused()
        })
    }

    /// Whether one location has refused the request twice in a row.
    #[inline]
    pub fn is_refused_again(&self) -> bool {
        let earlier = self.earlier_refusal().and_then(|it| it.block);
        earlier.is_some_and(|it| self.block().is_some_and(|block| std::ptr::eq(it, block)))
    }
}
