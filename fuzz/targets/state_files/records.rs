//! Saved idempotency records come back byte for byte or not at all, and so do keys and responses.

use limit_id_fuzz::{NOW, WORKER, memory};
use limit_id_identity::record::{Keyring, Response, parse_key};
use limit_id_identity::{Class, Secret};
use limit_id_limiter::records::Records;
use std::convert::Infallible;

fn check_import(saved: &[&[u8]]) {
    let memory = memory();
    let records = Records::new(&memory).unwrap();
    let accepted: Vec<_> = saved
        .iter()
        .filter(|bytes| records.import(bytes, NOW.wall, WORKER).is_ok())
        .collect();
    let mut exported = 0;
    let Ok(()) = records.export::<Infallible>(NOW.wall, WORKER, |bytes| {
        assert!(accepted.contains(&&bytes));
        exported += 1;
        Ok(())
    });
    assert_eq!(records.usage().records, exported);
    while records.sweep(u64::MAX, WORKER) {}
    assert_eq!(
        (records.usage().records, records.usage().used_bytes),
        (0, 0)
    );
}

fn check_key(value: &[u8]) {
    let Ok(Some(key)) = parse_key([value]) else {
        return;
    };
    let quoted = format!(
        "\"{}\"",
        str::from_utf8(&key)
            .unwrap()
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
    );
    assert_eq!(parse_key([value, quoted.as_bytes()]), Ok(Some(key)));
}

fn check_sealing(texts: &[&[u8]]) {
    let [body, fields @ ..] = texts else { return };
    let key = Keyring::new(&Secret([7; 32])).record_key(Class::User, &["alice"], b"key");
    assert_eq!(key.open(&mut body.to_vec()), None);
    let headers = fields
        .as_chunks()
        .0
        .iter()
        .map(|&[name, value]| (name, value))
        .collect();
    for form in (Response {
        status: 201,
        headers,
        body: Some(body),
        ..Response::default()
    })
    .forms()
    {
        assert!(
            !form
                .headers
                .iter()
                .any(|(name, _)| name.eq_ignore_ascii_case(b"set-cookie"))
        );
        assert_eq!(key.open(&mut key.seal(&form).unwrap()), Some(form));
    }
}

pub fn check(input: &[u8]) {
    let texts: Vec<_> = input.split(|&byte| byte == b'\n').take(40).collect();
    check_import(&texts);
    check_key(texts[0]);
    check_sealing(&texts);
}
