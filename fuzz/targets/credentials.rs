//! However a credential is wrapped or encoded, it has one canonical spelling.

#![no_main]

use limit_id_identity::credential::Credential;

fn canonical(credential: Credential<'_>) -> Vec<u8> {
    let rewritten = credential.rewrite(&mut credential.text().to_vec()).to_vec();
    assert!(credential.needs_rewrite() || rewritten == credential.text());
    rewritten
}

fn bare(parts: &[&[u8]]) -> Vec<u8> {
    canonical(Credential::bare(&parts.concat()))
}

fn authorization(parts: &[&[u8]]) -> Vec<u8> {
    canonical(Credential::from_authorization(&parts.concat()))
}

libfuzzer_sys::fuzz_target!(|value: &[u8]| {
    let (expected, basic) = (bare(&[value]), authorization(&[b"Basic ", value]));
    for spelling in [&expected, &basic, &authorization(&[value])] {
        assert_eq!(&bare(&[spelling]), spelling, "not a fixed point");
    }
    assert_eq!(bare(&[b" \t", value, b"== "]), expected);
    assert_eq!(authorization(&[b"Bearer ", value]), expected);
    assert_eq!(authorization(&[b" bEARER \t", value]), expected);
    assert_eq!(authorization(&[b"basic  ", value, b"=="]), basic);

    // A backslash is an escape only between quotes.
    if !value.contains(&b'\\') {
        assert_eq!(bare(&[b"\"", value, b"\""]), expected);
        assert_eq!(
            bare(&[form_urlencoded::byte_serialize(value)
                .collect::<String>()
                .as_bytes()]),
            expected
        );
    }
    if !value.contains(&b'%') {
        let (head, tail) = value.split_at(value.len() / 2);
        assert_eq!(authorization(&[b"Basic ", head, b"-", tail]), basic);
    }
});
