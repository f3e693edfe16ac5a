//! Idempotency records through their public interface. The model and crash tests are in
//! `src/records`.

use limit_id_identity::record::*;
use limit_id_identity::{Class, Secret};
use limit_id_limiter::lock::{Process, Word};
use limit_id_limiter::records::*;

const PROCESS: Process = Process::among_the_living(1);
const POLICY: Retention = Retention {
    ttl: 1000,
    lock_timeout: 100,
    per_key: None,
};

fn zone(bytes: usize) -> Vec<Word> {
    std::iter::repeat_with(Word::default)
        .take(bytes / 8)
        .collect()
}

fn key(values: &[&str], idempotency_key: &str) -> RecordKey {
    Keyring::new(&Secret([7; 32])).record_key(Class::Sent, values, idempotency_key.as_bytes())
}

fn attempt(key: &RecordKey) -> Attempt {
    Attempt {
        name: key.name,
        owner: key.owner,
        is_unconfirmed: false,
        fingerprint: 1,
        token: 1,
    }
}

fn created(body: &[u8]) -> Response<'_> {
    let headers: Vec<Field<'_>> = vec![
        (b"Content-Type", b"application/json"),
        (b"Location", b"/orders/123456"),
    ];
    Response {
        status: 201,
        status_line: b"201 Created",
        headers,
        body: Some(body),
        ..Response::default()
    }
}

/// Adds a record for each of as many owners as fit, and returns their number.
fn fill(records: Records<'_>, sealed: &[u8]) -> usize {
    let fits = |owner: &usize| {
        let attempt = attempt(&key(&[&owner.to_string()], "k"));
        records.begin(&attempt, &POLICY, 0, PROCESS) == Lookup::Begun
            && records.finish(&attempt, sealed, &POLICY, 0, PROCESS) == Finish::Recorded
    };
    (0..).take_while(fits).count()
}

#[test]
fn a_key_is_the_same_quoted_or_bare() {
    let parse = |values: &[&str]| parse_key(values.iter().map(|value| value.as_bytes()));
    let longest = "k".repeat(255);
    assert_eq!(parse(&[]), Ok(None));
    assert_eq!(
        parse(&["a b", "\"a b\"", "\ta b "]),
        Ok(Some(b"a b".to_vec()))
    );
    assert_eq!(
        parse(&[r#""a\"b\\""#, r#"a"b\"#]),
        Ok(Some(br#"a"b\"#.to_vec()))
    );
    assert_eq!(
        parse(&[&longest, &format!("\"{longest}\"")]),
        Ok(Some(longest.clone().into_bytes()))
    );
    assert_eq!(parse(&[&format!("{longest}k")]), Err(MalformedKey::TooLong));
    assert_eq!(parse(&["a", "b"]), Err(MalformedKey::Several));
    for empty in ["", " ", "\"\""] {
        assert_eq!(parse(&[empty]), Err(MalformedKey::Empty));
    }
    for unprintable in ["é", "a\tb", "a\x7f"] {
        assert_eq!(parse(&[unprintable]), Err(MalformedKey::NotPrintable));
    }
    for misquoted in ["\"", "\"a", "\"a\"b", r#""a\b""#, r#""a\""#, r#""a", "b""#] {
        assert_eq!(
            parse(&[misquoted]),
            Err(MalformedKey::BadQuoting),
            "{misquoted}"
        );
    }
}

#[test]
fn an_owner_is_the_set_of_its_values() {
    let both = key(&["a", "b"], "k");
    assert_eq!(key(&["b", "a", "b"], "k").name, both.name);
    assert_eq!(key(&["a", "b"], "other").owner, both.owner);
    let as_user = Keyring::new(&Secret([7; 32])).record_key(Class::User, &["a", "b"], b"k");
    for other in [
        key(&["a"], "k"),
        key(&["ab"], "k"),
        key(&["a", "b", "k"], ""),
        key(&["a"], "b"),
        as_user,
    ] {
        assert!(other.name != both.name && other.owner != both.owner);
    }
}

#[test]
fn names_and_fingerprints_never_change() {
    let key = key(&["alice"], "k");
    let fingerprint = key
        .fingerprint(b"POST", b"example.com", b"/orders")
        .finish();
    assert_eq!(
        (key.owner, key.name, fingerprint),
        (
            0x65c11b91af82cf37,
            0xa75d022bd62512702df915f6ecb3d19b,
            0x6f6410969e9dba3c
        )
    );
}

#[test]
fn a_fingerprint_covers_every_part_however_the_body_is_cut() {
    let print = |key: RecordKey, [method, host, uri]: [&str; 3], body: &[&str]| {
        let mut fingerprint = key.fingerprint(method.as_bytes(), host.as_bytes(), uri.as_bytes());
        body.iter()
            .for_each(|part| fingerprint.add(part.as_bytes()));
        fingerprint.finish()
    };
    let alice = key(&["alice"], "k");
    let first = print(alice, ["POST", "h", "/a"], &["body"]);
    assert_eq!(print(alice, ["POST", "h", "/a"], &["bo", "", "dy"]), first);
    assert_ne!(print(alice, ["PATCH", "h", "/a"], &["body"]), first);
    assert_ne!(print(alice, ["POST", "i", "/a"], &["body"]), first);
    assert_ne!(print(alice, ["POST", "h", "/ab"], &["ody"]), first);
    assert_ne!(print(alice, ["POST", "h", "/a"], &["bodY"]), first);
    assert_ne!(
        print(key(&["bob"], "k"), ["POST", "h", "/a"], &["body"]),
        first
    );
}

#[test]
fn only_its_own_key_opens_an_unchanged_record() {
    let response = Response {
        trailers: vec![(b"grpc-status", b"0")],
        completes_location: true,
        ..created(b"a secret")
    };
    let own = key(&["alice"], "k");
    let sealed = own.seal(&response).unwrap();
    assert_eq!(own.open(&mut sealed.clone()), Some(response.clone()));
    assert_ne!(own.seal(&response).unwrap(), sealed);
    assert!(
        !sealed
            .windows(6)
            .any(|window| window == b"secret" || window == b"orders")
    );
    assert_eq!(key(&["bob"], "k").open(&mut sealed.clone()), None);
    assert_eq!(key(&["alice"], "l").open(&mut sealed.clone()), None);
    for index in 0..sealed.len() {
        let mut changed = sealed.clone();
        assert_eq!(own.open(&mut changed.clone()[..index]), None);
        changed[index] ^= 1;
        assert_eq!(own.open(&mut changed), None);
    }
}

#[test]
fn a_response_shrinks_to_its_reserved_room_and_keeps_its_location() {
    let filler = [b'x'; 100];
    let mut response = created(b"body");
    response.headers.splice(
        ..0,
        [
            (&b"set-cookie"[..], &b"a=b"[..]),
            (b"X-A", &filler),
            (b"X-B", &filler),
            (b"X-RateLimit-Limit", b"1"),
        ],
    );
    let forms: Vec<_> = response.forms().collect();
    let names = |form: &Response<'_>| {
        form.headers
            .iter()
            .map(|(name, _)| str::from_utf8(name).unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        forms.iter().map(names).collect::<Vec<_>>(),
        [
            "X-A X-B Content-Type Location",
            "X-A X-B Location",
            "Location X-A"
        ]
    );
    assert_eq!(
        forms.iter().map(|form| form.body).collect::<Vec<_>>(),
        [Some(&b"body"[..]), None, None]
    );
    assert!(key(&["alice"], "k").seal(&forms[2]).unwrap().len() <= RESERVED_BYTES);
}

#[test]
fn ten_mebibytes_hold_ten_thousand_responses_and_free_them_in_small_steps() {
    let words = zone(10 << 20);
    let records = Records::new(&words).unwrap();
    let count = fill(
        records,
        &key(&["any"], "k").seal(&created(&[b'x'; 500])).unwrap(),
    );
    assert!(count >= 10_500, "{count}");
    let held = records.usage().records;
    assert!(records.sweep(1000, PROCESS));
    assert_eq!(records.usage().records, held - 64);
    while records.sweep(1000, PROCESS) {}
    assert_eq!(
        (records.usage().records, records.usage().used_bytes),
        (0, 0)
    );
}

#[test]
fn an_import_counts_what_does_not_fit_and_refuses_damage() {
    let (large, small) = (zone(256 << 10), zone(32 << 10));
    let (large, small) = (Records::new(&large).unwrap(), Records::new(&small).unwrap());
    fill(large, b"sealed");
    let lost = small.copy_from(large, 0, PROCESS) as u64;
    assert!(lost > 0);
    assert_eq!(small.usage().records + lost, large.usage().records);
    let mut exported = large
        .export(0, PROCESS, |bytes| Err(bytes.to_vec()))
        .unwrap_err();
    assert_eq!(small.import(&exported, 1000, PROCESS), Ok(()), "expired");
    assert_eq!(
        small.import(&exported[..50], 0, PROCESS),
        Err(ImportError::Damaged)
    );
    exported[0] += 1;
    assert_eq!(
        small.import(&exported, 0, PROCESS),
        Err(ImportError::Damaged)
    );
}

#[test]
fn of_many_threads_exactly_one_begins_each_key() {
    let words = zone(1 << 20);
    let records = Records::new(&words).unwrap();
    let attempts: Vec<_> = (0..1000)
        .map(|owner| attempt(&key(&[&owner.to_string()], "k")))
        .collect();
    let race = |id| {
        let process = Process { id, ..PROCESS };
        attempts
            .iter()
            .filter(|attempt| records.begin(attempt, &POLICY, 0, process) == Lookup::Begun)
            .count()
    };
    let begun: usize = std::thread::scope(|scope| {
        [1, 2, 3, 4]
            .map(|id| scope.spawn(move || race(id)))
            .map(|thread| thread.join().unwrap())
            .iter()
            .sum()
    });
    assert_eq!(begun, attempts.len());
}
