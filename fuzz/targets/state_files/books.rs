//! Overrides, credit, bans and usage, as a file or a store gives them.

use limit_id_engine::book::{BanNote, Book, Credit, Entry, KeyUsage, Override};
use limit_id_engine::rule::Calendar;
use limit_id_engine::state::Persistent;
use limit_id_fuzz::{NOW, WORKER, memory};

pub fn check(bytes: &[u8]) {
    let (Some(entry), memory) = (Entry::decode(bytes, 0), memory()) else { return };
    assert!(Entry::decode(&entry.encode(0), 0) == Some(entry.clone()));
    let _ = (entry.read::<Override<'_>>(), entry.read::<Credit>(), entry.read::<BanNote<'_>>());
    entry
        .read::<KeyUsage<'_>>()
        .inspect(|usage| _ = (usage.current(NOW.wall), usage.previous(&Calendar::utc(), NOW.wall)));
    let book = Book::new(&memory, 0).unwrap();
    book.load(bytes, NOW.wall, &|_| true, NOW, WORKER);
    let mut same = |block: &[u8]| Ok(assert!(Entry::decode(block, 0) == Some(entry.clone())));
    book.save(NOW, WORKER, &mut |_, _| true, &mut same).unwrap();
}
