//! Keys, tokens and the names in signed requests.

#![no_main]

use limit_id_identity::auth_name;
use limit_id_identity::jwt::{Issuer, KeySet, Verifier};
use std::rc::Rc;

const KEYS: &[u8] = br#"{"kty": "oct", "k": "YSBzZWNyZXQgdGhhdCB0aGUgZnV6emVyIGRvZXMgbm90IHVzZQ"}"#;

fn names(header: &[u8], query: &[u8]) -> Vec<Vec<u8>> {
    let mut names = Vec::new();
    let mut note = |name: &[u8]| {
        names.push(name.to_vec());
        Ok(())
    };
    auth_name::in_header(header, &mut note)
        .and_then(|()| auth_name::in_query(query, &mut note))
        .unwrap();
    names
}

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let _ = KeySet::parse(text, true);
    let keys = Some(Rc::new(KeySet::parse(KEYS, false).unwrap())).into();
    let issuers = Rc::new([Issuer {
        name: None,
        audiences: Vec::new(),
        leeway: 0,
        keys,
    }]);
    assert!(
        Verifier::new(issuers, vec![0], Rc::new(["sub".to_owned()]))
            .claim((1, text), 0, 1, |_| ())
            .is_err()
    );

    assert!(names(text, text).concat().len() <= 2 * text.len());
    let (header, query) = (
        [b"Hawk id=\"ann\", ", text].concat(),
        [text, b"&AWSAccessKeyId=bob"].concat(),
    );
    let found = names(&header, &query);
    assert!(found.contains(&b"ann".to_vec()) && found.contains(&b"bob".to_vec()));
});
