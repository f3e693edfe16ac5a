//! Damage to a state file is noticed, and no content, however odd, upsets the table that loads it.

#![no_main]

mod keyvals;
mod records;

use limit_id_fuzz::{NOW, WORKER, memory, request};
use limit_id_limiter::clock::HOUR;
use limit_id_limiter::rule::{Bucket, Quota, Rate, Rule, Window};
use limit_id_limiter::state::format::{FormatError, Header, Reader, Writer};
use limit_id_limiter::state::{Content, Counts, Persistent, SecretRecord};
use limit_id_limiter::table::{OnFull, Table};

fn write(header: &Header, blocks: &[Vec<u8>]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut writer = Writer::new(&mut file, header).unwrap();
    blocks.iter().for_each(|block| writer.block(block).unwrap());
    writer.finish().unwrap();
    file
}

fn read(file: &[u8]) -> Result<(Header, Vec<Vec<u8>>), FormatError> {
    let ((header, reader), mut blocks) = (Reader::new(file)?, Vec::new());
    reader.for_each_block(|block| blocks.push(block.to_vec()))?;
    Ok((header, blocks))
}

fn check_format(bytes: &[u8], saved_at: u64, place: usize) {
    let secret = SecretRecord {
        fingerprint: 1,
        random_secret: Some([7; 32]),
    };
    let header = Header {
        content: Content::Rates,
        saved_at,
        secret,
    };
    let blocks: Vec<_> = bytes
        .chunks(place + 1)
        .take(4)
        .map(<[u8]>::to_vec)
        .collect();
    let mut file = write(&header, &blocks);
    assert!(read(&file).unwrap() == (header, blocks));

    let place = place % file.len();
    let spliced = [&file[..place], bytes].concat();
    assert!(read(&spliced).map_or(true, |(header, blocks)| write(&header, &blocks) == spliced));
    assert!(read(&file[..place]).is_err());
    file[place] ^= 1 << (saved_at % 8);
    assert!(!matches!(read(&file), Ok(_) | Err(FormatError::Newer(_))));
}

fn check_loading(rule: Rule<'_>, block: &[u8], saved_at: u64) {
    let memories = [memory(), memory()];
    let [table, copy] = memories
        .each_ref()
        .map(|memory| Table::new(memory, rule.kind(), OnFull::Evict).unwrap());
    Counts::of(&table).load(block, saved_at, &|_| true, NOW, WORKER);
    let entries: Vec<_> = table.entries(NOW).collect();
    assert_eq!(table.usage().live, entries.len() as u64);

    let mut load = |block: &[u8]| {
        Counts::of(&copy).load(block, NOW.wall, &|_| true, NOW, WORKER);
        Ok(())
    };
    Counts::of(&table)
        .save(NOW, WORKER, &mut |_, _| true, &mut load)
        .unwrap();
    for (id, entry) in entries {
        assert!(copy.get(id, NOW) == Some(entry) || copy.usage().forgotten > 0);
        let claim = request(&table, &rule, id, 1, NOW);
        assert!(claim.remaining() < 5 && claim.wait().seconds().is_some());
    }
}

libfuzzer_sys::fuzz_target!(|input: (u64, u16, &[u8])| {
    let (age, place, bytes) = input;
    let saved_at = NOW.wall.wrapping_sub(age);
    check_format(bytes, saved_at, place.into());
    check_loading(
        Rule::Rate(Bucket::new(Rate::parse("7r/s").unwrap(), 4, None).unwrap()),
        bytes,
        saved_at,
    );
    check_loading(
        Rule::Quota(Quota {
            limit: 5,
            window: Window::FromFirstRequest(HOUR),
        }),
        bytes,
        saved_at,
    );
    records::check(bytes);
    keyvals::check(bytes);
});
