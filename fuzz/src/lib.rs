//! What the fuzz targets share.

pub mod command;

use limit_id_limiter::claim::Claim;
use limit_id_limiter::clock::Clock;
use limit_id_limiter::decide::decide;
use limit_id_limiter::lock::{Process, Word};
use limit_id_limiter::rule::Rule;
use limit_id_limiter::table::Table;

pub const NOW: Clock = Clock {
    steady: 86_400_000,
    wall: 1_800_000_000_123,
};
pub const WORKER: Process = Process::among_the_living(1);

/// Enough for a table of 64 slots, or for about 100 blocks of records.
pub fn memory() -> Vec<Word> {
    std::iter::repeat_with(Word::default).take(1160).collect()
}

pub fn request<'a>(
    table: &'a Table<'a>,
    rule: &'a Rule<'a>,
    id: u64,
    cost: u64,
    clock: Clock,
) -> Claim<'a, ()> {
    let mut claims = [Claim::new((), table, rule, id, cost)];
    decide(&mut claims, clock, WORKER);
    claims[0]
}

/// The first line and the rest, so that one input can hold two texts.
pub fn two_texts(input: &[u8]) -> (&[u8], &[u8]) {
    input
        .iter()
        .position(|&byte| byte == b'\n')
        .map_or((&[], input), |end| (&input[..end], &input[end + 1..]))
}
