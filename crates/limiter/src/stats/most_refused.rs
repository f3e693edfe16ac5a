//! The keys that a zone refuses most: a space-saving list with sampled admission, and no lock.
//!
//! A newcomer takes the place and the weight of the lightest key, so a heavy key stays listed in a
//! flood of light ones. A key that is no longer refused gives way first, unless it is among those
//! refused most of all. Each label has a check word.
//! One that a killed or racing writer tore fails the check, and its key is shown by its hash.

use crate::clock::SECOND;
use crate::lock::Word;
use std::sync::atomic::Ordering::Relaxed;

const PLACES: usize = 20;
/// So many with the highest counts keep their places.
const KEPT_PLACES: usize = 5;
const LABEL_WORDS: usize = 15;
/// In a flood of unlisted keys, one refusal in about half so many pays for an admission.
const MAX_GAP: u64 = 32;
/// So many milliseconds after an admission, it is no flood.
const CALM: u64 = 20;
const IDLE: u64 = 5 * SECOND;

/// A label, padded with zeros.
type Label = [[u8; 8]; LABEL_WORDS];

#[derive(Clone, Copy)]
pub struct MostRefused<'m>(&'m [Word; WORDS]);

// Where each column starts.
const IDS: usize = 0;
const COUNTS: usize = IDS + PLACES;
/// Added to a count, with wrapping, it gives the weight.
const BIASES: usize = COUNTS + PLACES;
const DRY_RUNS: usize = BIASES + PLACES;
const TIMES: usize = DRY_RUNS + PLACES;
const CHECKS: usize = TIMES + PLACES;
const LABELS: usize = CHECKS + PLACES;
/// How many refusals of unlisted keys to pass over before the next admission.
const GAP: usize = LABELS + PLACES * LABEL_WORDS;
const ADMITTED_AT: usize = GAP + 1;
/// A bit for each place that is kept.
const KEPT: usize = ADMITTED_AT + 1;
const RANKED_AT: usize = KEPT + 1;
/// Whole cache lines, so that what follows stays aligned.
const WORDS: usize = (RANKED_AT + 1).next_multiple_of(8);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refused {
    pub id: u64,
    /// `None` if it is no text.
    pub label: Option<String>,
    /// Whether that is only the start of one that is too long.
    pub is_cut: bool,
    /// Since the key entered the list.
    pub count: u64,
    /// How many of those were in a dry run.
    pub dry_runs: u64,
    /// Milliseconds since the latest.
    pub idle: u64,
}

impl<'m> MostRefused<'m> {
    /// As the last byte of a label's room, says that the rest did not fit. No text has it.
    pub const CUT: u8 = 0xff;

    /// Takes the list's words from the front of `memory`, and returns the rest.
    pub fn split_from(memory: &'m [Word]) -> Option<(Self, &'m [Word])> {
        memory
            .split_first_chunk()
            .map(|(words, rest)| (Self(words), rest))
    }

    /// Counts one refusal. Calls `label` only if the key enters the list.
    #[inline]
    pub fn note(self, id: u64, is_dry_run: bool, now: u64, label: impl FnOnce(&mut [u8])) {
        let place = (0..PLACES).find(|place| self.get(IDS + place) == id);
        let Some(place) = place.or_else(|| self.admit(id, now, label)) else {
            return;
        };
        self.0[COUNTS + place].fetch_add(1, Relaxed);
        self.set(TIMES + place, now);
        if is_dry_run {
            self.0[DRY_RUNS + place].fetch_add(1, Relaxed);
        }
    }

    #[cold]
    fn admit(self, id: u64, now: u64, write_label: impl FnOnce(&mut [u8])) -> Option<usize> {
        let is_flood = now < self.get(ADMITTED_AT) + CALM;
        if let Some(gap) = self.get(GAP).checked_sub(1).filter(|_| is_flood) {
            self.set(GAP, gap);
            return None;
        }
        self.set(ADMITTED_AT, now);
        let place = self.take_lightest_place(id, now)?;
        let mut label = Label::default();
        write_label(label.as_flattened_mut());
        for (word, bytes) in self.label_words(place).iter().zip(label) {
            word.store(u64::from_le_bytes(bytes), Relaxed);
        }
        self.set(CHECKS + place, check_of(id, &label));
        Some(place)
    }

    /// `None` if another worker took it at the same moment.
    fn take_lightest_place(self, id: u64, now: u64) -> Option<usize> {
        let kept = self.kept_places(now);
        let places = (0..PLACES).filter(|place| kept >> place & 1 == 0);
        let tenants = places.map(|place| (self.get(IDS + place), place));
        let is_active = |place: &usize| self.idle(*place, now) < IDLE;
        let (weight, tenant, place) = tenants
            .map(|(tenant, place)| (self.weight(place), tenant, place))
            .min_by_key(|&(weight, tenant, place)| {
                (tenant != id, tenant != 0, is_active(&place), weight)
            })?;
        let weight = if is_active(&place) { weight } else { 0 };
        let found = self.0[IDS + place]
            .compare_exchange(tenant, id, Relaxed, Relaxed)
            .unwrap_or_else(|other| other);
        if found != id && found != tenant {
            return None;
        }
        if found != id && tenant != 0 {
            self.set(COUNTS + place, 0);
            self.set(DRY_RUNS + place, 0);
            self.set(BIASES + place, weight);
            // Uneven gaps, so that traffic with a period cannot always fall between the samples.
            self.set(GAP, weight.min(id % MAX_GAP));
        }
        Some(place)
    }

    /// A flood does not pay for a ranking with each admission.
    fn kept_places(self, now: u64) -> u64 {
        if now >= self.get(RANKED_AT) + CALM {
            let mut ranked: [_; PLACES] = std::array::from_fn(|it| (self.get(COUNTS + it), it));
            ranked.sort_unstable();
            let highest = ranked[PLACES - KEPT_PLACES..].iter().filter(|it| it.0 > 0);
            self.set(KEPT, highest.map(|(_, place)| 1 << place).sum());
            self.set(RANKED_AT, now);
        }
        self.get(KEPT)
    }

    #[inline]
    fn get(self, index: usize) -> u64 {
        self.0[index].load(Relaxed)
    }

    #[inline]
    fn set(self, index: usize, value: u64) {
        self.0[index].store(value, Relaxed);
    }

    fn idle(self, place: usize, now: u64) -> u64 {
        now.saturating_sub(self.get(TIMES + place))
    }

    fn weight(self, place: usize) -> u64 {
        let weight = self
            .get(COUNTS + place)
            .wrapping_add(self.get(BIASES + place));
        // Negative only if the place changed hands while it faded.
        (weight as i64).max(0) as u64
    }

    fn label_words(self, place: usize) -> &'m [Word] {
        &self.0[LABELS + place * LABEL_WORDS..][..LABEL_WORDS]
    }

    /// Halves every weight, so that keys that are no longer refused make room for those that are.
    pub fn fade(self) {
        for place in 0..PLACES {
            self.0[BIASES + place].fetch_sub(self.weight(place).div_ceil(2), Relaxed);
        }
    }

    pub fn copy_from(self, other: MostRefused<'_>) {
        for (word, source) in self.0.iter().zip(other.0) {
            word.store(source.load(Relaxed), Relaxed);
        }
    }

    /// The listed keys, most refused first.
    pub fn read(self, now: u64) -> Vec<Refused> {
        let mut listed: Vec<Refused> = Vec::new();
        for place in 0..PLACES {
            let id = self.get(IDS + place);
            let count = self.get(COUNTS + place);
            let dry_runs = self.get(DRY_RUNS + place).min(count);
            let idle = self.idle(place, now);
            let label = self.label(place, id);
            // Two workers may have admitted one key at the same moment.
            match listed.iter_mut().find(|key| key.id == id) {
                Some(key) => {
                    key.count += count;
                    key.dry_runs += dry_runs;
                    key.idle = key.idle.min(idle);
                }
                None if count > 0 => listed.push(Refused {
                    id,
                    is_cut: label.as_ref().is_some_and(|it| it.1),
                    label: label.map(|it| it.0),
                    count,
                    dry_runs,
                    idle,
                }),
                None => {}
            }
        }
        listed.sort_by_key(|key| std::cmp::Reverse(key.count));
        listed
    }

    /// And whether it is cut.
    fn label(self, place: usize, id: u64) -> Option<(String, bool)> {
        let label: Label =
            std::array::from_fn(|index| self.label_words(place)[index].load(Relaxed).to_le_bytes());
        let is_whole = self.get(CHECKS + place) == check_of(id, &label);
        let bytes = label.as_flattened();
        let is_cut = bytes.last() == Some(&Self::CUT);
        let text = if is_cut {
            bytes.utf8_chunks().next()?.valid()
        } else {
            str::from_utf8(bytes).ok()?.trim_end_matches('\0')
        };
        (is_whole && !matches!(text, "" | "user:")).then(|| (text.to_owned(), is_cut))
    }
}

fn check_of(id: u64, label: &Label) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    label.iter().fold(id, |check, &bytes| {
        (check ^ u64::from_le_bytes(bytes))
            .wrapping_mul(ODD)
            .rotate_left(32)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory() -> Vec<Word> {
        (0..WORDS).map(|_| Word::new(0)).collect()
    }

    fn id_of(user: u64) -> u64 {
        check_of(user + 1, &Label::default())
    }

    fn labelled(label: impl AsRef<[u8]>) -> impl FnOnce(&mut [u8]) {
        move |room| room[..label.as_ref().len()].copy_from_slice(label.as_ref())
    }

    fn refuse(list: MostRefused<'_>, user: u64) {
        list.note(id_of(user), false, 0, labelled(format!("user:{user}")));
    }

    fn top(list: MostRefused<'_>, count: usize) -> Vec<String> {
        list.read(0)
            .into_iter()
            .take(count)
            .map(|key| key.label.unwrap_or_default())
            .collect()
    }

    #[test]
    fn counts_are_exact_while_the_keys_fit() {
        let memory = memory();
        let (list, _) = MostRefused::split_from(&memory).unwrap();
        (1..=20).for_each(|user| (0..user).for_each(|_| refuse(list, user)));
        let listed: Vec<_> = list
            .read(0)
            .into_iter()
            .map(|key| (key.label.unwrap(), key.count))
            .collect();
        assert_eq!(
            listed,
            (1..=20)
                .rev()
                .map(|user| (format!("user:{user}"), user))
                .collect::<Vec<_>>()
        );
    }

    #[test]
    fn heavy_keys_surface_in_a_flood_that_rarely_writes_a_label() {
        let memory = memory();
        let (list, _) = MostRefused::split_from(&memory).unwrap();
        let mut labels = 0;
        for light in 100..100_000 {
            list.note(id_of(light), false, 0, |_| labels += 1);
            if light > 50_000 && light % 10 == 0 {
                refuse(list, light % 30 / 20);
            }
        }
        assert_eq!(top(list, 2), ["user:0", "user:1"]);
        assert_eq!(list.read(0).len(), PLACES);
        assert!(labels < 10_000, "{labels}");
    }

    #[test]
    fn keys_that_are_no_longer_refused_make_room() {
        let memory = memory();
        let (list, _) = MostRefused::split_from(&memory).unwrap();
        (0..1000).for_each(|_| (0..20).for_each(|user| refuse(list, user)));
        (0..10).for_each(|_| list.fade());
        (0..50).for_each(|_| (100..120).for_each(|user| refuse(list, user)));
        assert!(
            list.read(0).iter().all(|key| key.count <= 50),
            "{:?}",
            list.read(0)
        );
    }

    #[test]
    fn callers_who_are_refused_now_enter_at_once_past_heavy_ones_that_have_stopped() {
        let memory = memory();
        let (list, _) = MostRefused::split_from(&memory).unwrap();
        (0..20).for_each(|user| (0..1000 * (user + 1)).for_each(|_| refuse(list, user)));
        (100..110).for_each(|user| list.note(id_of(user), user == 100, IDLE, |_| ()));
        let now: Vec<_> = list
            .read(IDLE)
            .into_iter()
            .filter(|key| key.idle == 0)
            .map(|key| key.dry_runs)
            .collect();
        assert_eq!((now.len(), now.iter().sum()), (10, 1));
    }

    #[test]
    fn the_key_that_was_refused_most_outlasts_a_pause() {
        let memory = memory();
        let (list, _) = MostRefused::split_from(&memory).unwrap();
        (0..2000).for_each(|_| refuse(list, 0));
        (0..20).for_each(|_| list.fade());
        (1..=25).for_each(|user| list.note(id_of(user), false, IDLE + CALM * user, |_| ()));
        let listed = list.read(2 * IDLE);
        assert_eq!((listed[0].id, listed[0].count), (id_of(0), 2000));
        assert!(listed.iter().any(|key| key.id == id_of(25)));
    }

    #[test]
    fn a_label_that_is_torn_too_long_or_no_text_is_left_out() {
        let memory = memory();
        let (list, _) = MostRefused::split_from(&memory).unwrap();
        list.note(1, false, 0, labelled("user:alice"));
        list.label_words(0)[1].store(0, Relaxed);
        list.note(2, false, 0, labelled("user:"));
        list.note(3, false, 0, labelled(b"user:\xff"));
        assert_eq!(top(list, 3), ["", "", ""]);
    }
}
