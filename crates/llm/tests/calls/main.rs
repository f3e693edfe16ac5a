//! Reading calls to models and their responses.

mod asks;
mod frames;
mod hiding;
mod prices;
mod responses;
mod routes;

use limit_id_llm::Meter;

/// Has a meter read the parts, and gives what it passes on.
fn pass<'p>(meter: &mut Meter, parts: impl IntoIterator<Item = &'p [u8]>) -> Vec<u8> {
    let mut passed = Vec::new();
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        match meter.read(part) {
            None => passed.extend(part),
            Some(edit) => passed.extend(edit.before.iter().chain(&part[edit.kept])),
        }
    }
    passed
}

/// Whole, byte by byte, and cut in two at every byte.
fn every_split(body: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    let in_two = (0..body.len()).map(|at| vec![&body[..at], &body[at..]]);
    in_two.chain([body.chunks(1).collect()])
}

fn events(lines: &[&str]) -> String {
    lines
        .iter()
        .map(|line| format!("data: {line}\n\n"))
        .collect()
}
