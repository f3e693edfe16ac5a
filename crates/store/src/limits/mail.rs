//! Changes that no request waits for: refunds, settlements, pardons, and the counts and bans that
//! this node made alone. Each is a [`Letter`], which is sent until the store has it.
//!
//! The store marks a letter's token as it lands, and passes over any further copy. So any worker
//! may send what is in the node's outbox, and does so ahead of its own calls about that key.

use super::claim::StoredKey;
use super::{StoredLimits, TICK, script};
use crate::outbox::Letter;
use crate::{Call, CallError};
use limit_id_limiter::clock::MINUTE;
use std::collections::{BTreeMap, HashSet, VecDeque};
use std::rc::Rc;

/// Leaves most of the queue to requests.
const MAX_LETTERS_PER_TICK: usize = 2000;
/// Only what was under way when the store failed can overflow the outbox: see `owed.rs`.
const MAX_UNPOSTED: usize = 65_536;
const MARKS_A_CALL: usize = 256;
/// How long a mark outlasts the answer to a posted letter: a copy may be on its way, or on disk.
const REMEMBERED: u64 = 10 * MINUTE;

/// This worker's, for one store.
#[derive(Default)]
pub(super) struct Mail {
    /// Sent past the outbox, which gets them if the call fails. By token, and so in order.
    direct: BTreeMap<u64, Letter>,
    /// The tokens of posted letters that await an answer.
    under_way: HashSet<u64>,
    /// The outbox had no room for them.
    unposted: VecDeque<Letter>,
    /// Keys in the store that have done their work. One command deletes many.
    spent_marks: Vec<String>,
}

impl StoredLimits {
    fn letter(&self, key: StoredKey, call: &Call) -> Letter {
        Letter {
            subject: self.subject(key),
            token: self.token(),
            call: call.pack(),
        }
    }

    pub(super) fn subject(&self, key: StoredKey) -> u64 {
        key.id ^ self.zone_numbers[key.zone]
    }

    /// Has the store run the call once, now or when it is back.
    pub(super) fn tell(self: &Rc<Self>, key: StoredKey, call: &Call) {
        if self.is_down(key) {
            return self.tell_later(key, call);
        }
        let (store, letter) = (self.zones[key.zone].store, self.letter(key, call));
        self.send_letters_about(key);
        if !self.is_clear(store, letter.subject) {
            self.post_in_order(store, letter);
            return self.send_letters_about(key);
        }
        let (limits, token) = (Rc::clone(self), letter.token);
        let sent = self.send_letter(store, &letter, move |mark| {
            let letter = limits.mail[store].borrow_mut().direct.remove(&token);
            match (mark, letter) {
                (Some(mark), Some(_)) => limits.drop_mark(store, mark),
                (None, Some(letter)) => limits.post(store, letter),
                (_, None) => {}
            }
        });
        match sent {
            Ok(()) => drop(self.mail[store].borrow_mut().direct.insert(token, letter)),
            Err(_) => self.post_in_order(store, letter),
        }
    }

    /// As [`Self::tell`], for a store that is down or has just failed.
    pub(super) fn tell_later(&self, key: StoredKey, call: &Call) {
        self.post_in_order(self.zones[key.zone].store, self.letter(key, call));
    }

    /// As [`Self::tell_later`]. False if the outbox has no room.
    pub(super) fn try_to_tell_later(&self, key: StoredKey, call: &Call) -> bool {
        let store = self.zones[key.zone].store;
        self.mail[store].borrow().unposted.is_empty()
            && self.try_to_post(store, &self.letter(key, call))
    }

    fn post_in_order(&self, store: usize, letter: Letter) {
        self.post_the_direct(store);
        self.post(store, letter);
    }

    /// Whether no letter waits that a new one could overtake. Those under way are ahead of it on
    /// this worker's connection.
    fn is_clear(&self, store: usize, subject: u64) -> bool {
        let mail = self.mail[store].borrow();
        let is_waiting = |it, token| it == subject && !mail.under_way.contains(&token);
        let has_none = self.with_memory(store, |memory, process| {
            memory.outbox.is_empty() || memory.outbox.letters(process, is_waiting).is_empty()
        });
        has_none != Some(false) && mail.unposted.is_empty()
    }

    fn try_to_post(&self, store: usize, letter: &Letter) -> bool {
        let posted = self.with_memory(store, |memory, process| {
            memory.outbox.post(letter, (self.clock)(), process)
        });
        posted == Some(true)
    }

    fn post(&self, store: usize, letter: Letter) {
        let unposted = &mut self.mail[store].borrow_mut().unposted;
        if unposted.len() >= MAX_UNPOSTED {
            self.link.report_loss(store);
        } else if !unposted.is_empty() || !self.try_to_post(store, &letter) {
            unposted.push_back(letter);
        }
    }

    /// Posts the letters that still await their answers, so that no later one comes before them.
    fn post_the_direct(&self, store: usize) {
        let direct = std::mem::take(&mut self.mail[store].borrow_mut().direct);
        for letter in direct.into_values() {
            self.post(store, letter);
        }
    }

    fn post_the_unposted(&self, store: usize) {
        self.with_memory(store, |memory, process| memory.outbox.pack(process));
        let unposted = &mut self.mail[store].borrow_mut().unposted;
        while unposted
            .front()
            .is_some_and(|it| self.try_to_post(store, it))
        {
            unposted.pop_front();
        }
    }

    /// Before a call about the key, so that the store knows all that this node does.
    pub(super) fn send_letters_about(self: &Rc<Self>, key: StoredKey) {
        let subject = self.subject(key);
        self.send_posted(self.zones[key.zone].store, |it| it == subject);
    }

    fn send_posted(self: &Rc<Self>, store: usize, is_wanted: impl Fn(u64) -> bool) {
        let letters = self.with_memory(store, |memory, process| {
            if memory.outbox.is_empty() || self.link.is_down(store) {
                return Vec::new();
            }
            let under_way = &self.mail[store].borrow().under_way;
            memory.outbox.letters(process, |subject, token| {
                is_wanted(subject) && !under_way.contains(&token)
            })
        });
        for letter in letters.unwrap_or_default() {
            let (limits, token) = (Rc::clone(self), letter.token);
            let sent = self.send_letter(store, &letter, move |mark| {
                limits.mail[store].borrow_mut().under_way.remove(&token);
                if let Some(mark) = mark {
                    limits.note_landed(store, token);
                    // A mark that this misses expires by itself.
                    let _ = limits
                        .link
                        .run(store, Call::expire(&mark, REMEMBERED), drop);
                }
            });
            match sent {
                Ok(()) => drop(self.mail[store].borrow_mut().under_way.insert(token)),
                // A state file has brought something that is no call.
                Err(CallError::Error(_)) => self.note_landed(store, token),
                Err(_) => return,
            }
        }
    }

    fn note_landed(&self, store: usize, token: u64) {
        self.with_memory(store, |memory, process| {
            memory.outbox.note_landed(token, process)
        });
    }

    /// `on_reply` gets the name of the letter's mark, if it is known to have landed.
    fn send_letter(
        &self,
        store: usize,
        letter: &Letter,
        on_reply: impl FnOnce(Option<String>) + 'static,
    ) -> Result<(), CallError> {
        let (call, mark) = script::once(letter).ok_or_else(CallError::unexpected_reply)?;
        self.link
            .run(store, call, |reply| on_reply(reply.ok().map(|_| mark)))
    }

    /// For a mark or a record whose call is answered, and will never be sent again.
    pub(super) fn drop_mark(self: &Rc<Self>, store: usize, mark: String) {
        let mut mail = self.mail[store].borrow_mut();
        mail.spent_marks.push(mark);
        let is_full = mail.spent_marks.len() >= MARKS_A_CALL;
        drop(mail);
        if is_full {
            self.delete_spent_marks(store);
        }
    }

    pub(super) fn delete_spent_marks(self: &Rc<Self>, store: usize) {
        if self.link.is_down(store) {
            return;
        }
        let mut marks = std::mem::take(&mut self.mail[store].borrow_mut().spent_marks);
        let is_sharded = self.link.is_sharded(store);
        if is_sharded {
            marks.sort_unstable();
        }
        let share_a_call =
            |a: &String, b: &String| !is_sharded || a.split('}').next() == b.split('}').next();
        for marks in marks.chunk_by(share_a_call) {
            let (limits, again) = (Rc::clone(self), marks.to_vec());
            let call = Call::delete(&marks[0], &marks[1..]);
            let _ = self.link.run(store, call, move |reply| {
                // Those of a shard that stays down expire by themselves.
                let spent = &mut limits.mail[store].borrow_mut().spent_marks;
                if reply.is_err() && spent.len() < MARKS_A_CALL {
                    spent.extend(again);
                }
            });
        }
    }

    /// For the keys that do not come again by themselves.
    pub(super) fn tend_mail(self: &Rc<Self>) {
        let now = self.now();
        for store in 0..self.mail.len() {
            self.post_the_unposted(store);
            self.delete_spent_marks(store);
            if !self.link.is_down(store)
                && let Some(due) = self.with_memory(store, |memory, process| {
                    let outbox = memory.outbox;
                    outbox.take_due(MAX_LETTERS_PER_TICK, now, now + 2 * TICK, process)
                })
            {
                self.send_posted(store, |subject| due.contains(&subject));
            }
        }
    }

    /// For a process that is exiting. Other workers send what it has no answer to.
    pub(super) fn leave_mail(&self) {
        for (store, mail) in self.mail.iter().enumerate() {
            self.post_the_direct(store);
            self.post_the_unposted(store);
            if !mail.borrow().unposted.is_empty() {
                self.link.report_loss(store);
            }
        }
    }
}
