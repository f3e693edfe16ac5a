//! `warn=`: the store picks the one request of the fleet that gives a warning.

use super::owed::ROOM_WHILE_DOWN;
use super::{StoredClaim, StoredLimits, script};
use crate::Result;
use limit_id_limiter::warning::{Warning, WarningAnswer};
use std::rc::Rc;

impl StoredLimits {
    /// With `shares`, the store goes by its own count, after this worker's charges, and not by what
    /// was `reached` here. Unless this fails, `on_reply` runs later.
    pub fn ask_about_warning(
        self: &Rc<Self>,
        claim: &StoredClaim,
        reached: Warning,
        shares: &[u64],
        on_reply: impl FnOnce(Result<WarningAnswer>) + 'static,
    ) -> Result<()> {
        self.send_letters_about(claim.key);
        let call = script::warn(claim, reached, shares, &self.zones);
        self.run(claim.key, call, move |reply| {
            on_reply(reply.and_then(script::read_warning))
        })
    }

    /// Leaves the warning to the key's next request, since the one that asked has gone.
    pub fn pass_warning_on(self: &Rc<Self>, claim: &StoredClaim, answer: WarningAnswer) {
        if answer.reached.share > answer.before {
            self.tell(claim.key, &script::unwarn(claim, answer, &self.zones));
        }
    }

    /// For one that this node has given alone. It leaves the outbox to changes that cost money.
    pub fn note_warning(self: &Rc<Self>, claim: &StoredClaim, reached: Warning) {
        if self.has_room(claim.key.zone, ROOM_WHILE_DOWN) {
            self.tell(claim.key, &script::warn(claim, reached, &[], &self.zones));
        }
    }
}
