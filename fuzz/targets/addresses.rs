//! Mail addresses, phone numbers, networks and labels.

#![no_main]

use limit_id_identity::spelling::{Region, Spelling};
use limit_id_identity::{Hasher, Network, Prefixes, Secret, hash_label, id_of_label};
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::LazyLock;

static HASHER: LazyLock<Hasher> = LazyLock::new(|| Hasher::new(&Secret([7; 32])));

/// `None` if the request would be refused.
fn spelled(spelling: Spelling, text: &str) -> Option<BTreeSet<String>> {
    let (mut destinations, mut length) = (BTreeSet::new(), 0);
    let mut note = |destination: &[u8]| {
        length += destination.len();
        destinations.insert(String::from_utf8(destination.to_vec()).unwrap());
        Ok(())
    };
    spelling.each(text.as_bytes(), &mut note).ok()?;
    // Unicode spells some single characters as 18, and a broken address has up to 14 starts and 14
    // ends.
    assert!(length <= 18 * 14 * 14 * text.len());
    Some(destinations)
}

/// No text slips past `as=` uncounted, and neither case nor company hides a destination.
fn check_destinations(text: &str) {
    for spelling in [
        Spelling::Email,
        Spelling::Phone,
        Spelling::PhoneIn(Region::named("GB").unwrap()),
        Spelling::Lower,
    ] {
        let destinations = spelled(spelling, text);
        assert!(
            destinations.as_ref().is_none_or(|all| !all.is_empty())
                || !text.contains(char::is_alphanumeric)
        );
        assert_eq!(
            spelled(spelling, &format!(" \t{}\r\n", text.to_ascii_uppercase())),
            destinations
        );
    }
    for list in [
        format!("{text}, V.ictim+x@GoogleMail.com."),
        format!("<victim@gmail.com>, {text}"),
    ] {
        assert!(spelled(Spelling::Email, &list).is_none_or(|all| all.contains("victim@gmail.com")));
    }
    assert!(
        spelled(Spelling::Phone, &format!("{text}, 0044 (20) 7946-0000"))
            .unwrap()
            .contains("442079460000")
    );
}

/// A label that is understood is shown in a form that leads to the same key.
fn check_labels(text: &str, address: IpAddr) {
    let of_address = Prefixes::parse(text).map(|prefixes| Network::of(address, prefixes));
    for network in Network::parse(text).into_iter().chain(of_address) {
        assert_eq!(Network::parse(&network.to_string()), Some(network));
        assert_eq!(
            id_of_label(format!("ip:{network}").as_bytes(), &HASHER),
            Some(network.id(&HASHER))
        );
    }
    match id_of_label(text.as_bytes(), &HASHER) {
        Some(id) if text.starts_with("hash:") => {
            assert!(hash_label(id).eq_ignore_ascii_case(text.as_bytes()))
        }
        Some(_) => assert!(text.starts_with("ip:") || text.starts_with("user:")),
        None => assert!(!text.starts_with("user:")),
    }
}

libfuzzer_sys::fuzz_target!(|input: (IpAddr, &str)| {
    let (address, text) = input;
    check_destinations(text);
    check_labels(text, address);
});
