//! Overrides, credit, bans and usage, as a file or a store gives them.

use limit_id_fuzz::{NOW, WORKER, memory};
use limit_id_limiter::keyval::{BanNote, Credit, KeyUsage, Keyval, KeyvalEntry, Override};
use limit_id_limiter::rule::Calendar;
use limit_id_limiter::state::Persistent;

pub fn check(bytes: &[u8]) {
    let (Some(entry), memory) = (KeyvalEntry::decode(bytes, 0), memory()) else {
        return;
    };
    assert!(KeyvalEntry::decode(&entry.encode(0), 0) == Some(entry.clone()));
    let _ = (
        entry.read::<Override<'_>>(),
        entry.read::<Credit>(),
        entry.read::<BanNote<'_>>(),
    );
    entry.read::<KeyUsage<'_>>().inspect(|usage| {
        _ = (
            usage.current(NOW.wall),
            usage.previous(&Calendar::utc(), NOW.wall),
        )
    });
    let keyval = Keyval::new(&memory, 0).unwrap();
    keyval.load(bytes, NOW.wall, &|_| true, NOW, WORKER);
    let mut same = |block: &[u8]| {
        assert!(KeyvalEntry::decode(block, 0) == Some(entry.clone()));
        Ok(())
    };
    keyval
        .save(NOW, WORKER, &mut |_, _| true, &mut same)
        .unwrap();
}
