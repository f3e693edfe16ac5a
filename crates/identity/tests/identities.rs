//! One credential or address is one id, and different ones are not.

use base64::prelude::{BASE64_STANDARD, Engine};
use limit_id_identity::credential::Credential;
use limit_id_identity::{Class, Hasher, Network, Prefixes, Secret, hash_label, id_of_label};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

fn hasher() -> Hasher {
    Hasher::new(&Secret::from_file(b"a secret for test vectors\n").unwrap())
}

fn canonical(credential: Credential<'_>) -> String {
    let mut copy = credential.text().to_vec();
    let text = if credential.needs_rewrite() {
        credential.rewrite(&mut copy)
    } else {
        credential.text()
    };
    text.escape_ascii().to_string()
}

fn bare(text: &str) -> String {
    canonical(Credential::bare(text.as_bytes()))
}

fn authorization(text: &str) -> String {
    canonical(Credential::from_authorization(text.as_bytes()))
}

/// Spells each byte as it is or, where its choice says so, by `escape`.
fn escaped(text: &str, choices: &[bool], escape: fn(u8) -> String) -> String {
    let spell = |(byte, &choice)| {
        if choice {
            escape(byte)
        } else {
            char::from(byte).into()
        }
    };
    text.bytes()
        .zip(choices.iter().cycle())
        .map(spell)
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_token_is_the_same_however_it_is_spelled_or_carried(
        token in "[A-Za-z0-9][A-Za-z0-9+/._~-]{0,40}[A-Za-z0-9]",
        scheme in select(&["Bearer", "bearer", "BEARER", "Token"]),
        (before, after, padding) in ("[ \t]{0,2}", "[ \t]{0,2}", "={0,2}"),
        choices in vec(any::<bool>(), 1..20),
    ) {
        let padded = format!("{token}{padding}");
        let encoded = escaped(&padded, &choices, |byte| format!("%{byte:02X}"));
        let spellings = [
            escaped(&padded, &choices, |byte| format!("%{byte:02x}")),
            encoded.replace('%', "%25"),
            format!("\"{encoded}\""),
            format!("\"{}\"", escaped(&padded, &choices, |byte| format!("\\{byte:03o}"))),
            format!("%22%20{encoded}%20%22"),
            format!("+{padded}++"),
            padded.replace('+', "%20"),
            encoded,
            padded,
        ];
        for spelling in spellings {
            prop_assert_eq!(&bare(&format!("{before}{spelling}{after}")), &token, "{}", spelling);
            prop_assert_eq!(&authorization(&format!("{scheme} {before}{spelling}{after}")), &token, "{}", spelling);
            prop_assert_eq!(&authorization(&spelling), &token, "{}", spelling);
        }
    }

    #[test]
    fn basic_ignores_what_base64_decoders_skip(login in "[a-z]{1,9}:[ -z]{1,20}[a-z]", junk in "[-_%*. ]", place in any::<Index>()) {
        let encoded = BASE64_STANDARD.encode(login);
        let unpadded = encoded.trim_end_matches('=');
        let (head, tail) = unpadded.split_at(place.index(unpadded.len()));
        let with_junk = format!("{head}{junk}{tail}");
        prop_assume!(!["%2B", "%2F", "%3D"].iter().any(|escape| with_junk.to_ascii_uppercase().contains(escape)));
        let in_a_url = encoded.replace('+', "%2B").replace('/', "%2f").replace('=', "%3D");
        for spelling in [&encoded, unpadded, &with_junk, &in_a_url, &format!("={encoded}==")] {
            prop_assert_eq!(authorization(&format!("bAsIc  {spelling}")), bare(&encoded), "{}", spelling);
        }
    }

    #[test]
    fn a_label_leads_back_to_its_id(address in any::<IpAddr>(), v4 in 0..=32u8, v6 in 0..=128u8, id in any::<u64>()) {
        let (hasher, network) = (hasher(), Network::of(address, Prefixes::parse(&format!("{v4}/{v6}")).unwrap()));
        prop_assert_eq!(id_of_label(format!("ip:{network}").as_bytes(), &hasher), Some(network.id(&hasher)));
        prop_assert_eq!(id_of_label(&hash_label(id), &hasher), Some(id));
    }

    #[test]
    fn addresses_share_a_network_exactly_when_their_prefixes_agree(bits in any::<u128>(), flipped in 0..128u8, length in 0..=128u8) {
        let prefixes = Prefixes::parse(&format!("{}/{length}", length / 4)).unwrap();
        let v6 = |bits: u128| Network::of(IpAddr::V6(bits.into()), prefixes);
        prop_assert_eq!(v6(bits) == v6(bits ^ 1 << (127 - flipped)), flipped >= length);
        let mapped = |bits: u32| Network::of(Ipv4Addr::from(bits).to_ipv6_mapped().into(), prefixes);
        let other = Network::of(Ipv4Addr::from(bits as u32 ^ 1 << (31 - flipped / 4)).into(), prefixes);
        prop_assert_eq!(mapped(bits as u32) == other, flipped / 4 >= length / 4);
    }
}

#[test]
fn the_unused_bits_of_basic_and_what_follows_its_padding_do_not_count() {
    for spelling in ["YWw6cB==", "YWw6cP", "YWw6cA==junk"] {
        assert_eq!(authorization(&format!("Basic {spelling}")), "YWw6cA");
    }
}

#[test]
fn a_prefix_longer_than_its_address_is_no_network() {
    for text in [
        "203.0.113.0/33",
        "::ffff:203.0.113.0/120",
        "::/129",
        "203.0.113.0/",
        "203.0.113.0/+8",
    ] {
        assert_eq!(Network::parse(text), None, "{text}");
    }
}

#[test]
fn every_byte_the_length_and_the_class_count_toward_the_hash() {
    let (hasher, mut seen) = (hasher(), BTreeSet::new());
    for length in (0..70).chain([1023, 1024, 1025, 1031, 1040, 2049]) {
        for class in [Class::Sent, Class::User, Class::Address, Class::Text] {
            assert!(
                seen.insert(hasher.hash(class, &vec![0; length])),
                "{class:?}, {length} bytes"
            );
        }
        for place in 0..length {
            let mut input = vec![0; length];
            input[place] = 0x80;
            assert!(
                seen.insert(hasher.hash(Class::Sent, &input)),
                "byte {place} of {length}"
            );
        }
    }
}

/// State files and stores hold these ids. If this fails, they need a new format version.
#[test]
fn the_hash_never_changes() {
    let hasher = hasher();
    for (length, id) in [
        (0, 0x4843_62b4_55ed_cebb),
        (6, 0x443b_7a05_75ae_f9b7),
        (7, 0x5fb6_1290_e7ad_0a1c),
        (8, 0xb94b_7057_1e26_6b16),
        (15, 0xdf1f_da78_ae4b_a124),
        (16, 0x2132_d002_f8ce_1b1e),
        (17, 0x4d96_c13f_060e_59d1),
        (40, 0x5aac_6fef_12ad_a619),
        (800, 0x1b76_f89e_9112_26b2),
        (1024, 0x9ed3_b596_4de1_e84d),
        (1025, 0x3dea_da53_2f18_6635),
        (4000, 0xeb24_b2aa_843c_290e),
    ] {
        let input: Vec<u8> = (0..length).map(|place| (place % 251) as u8).collect();
        assert_eq!(hasher.hash(Class::Sent, &input), id, "{length} bytes");
    }
    for (label, id) in [
        ("user:alice", 0xfa4d_9138_8772_0d4a),
        ("ip:203.0.113.7", 0xb1c0_629f_874b_415f),
        ("ip:2001:db8::/64", 0x1300_c5a0_6a28_6020),
    ] {
        assert_eq!(id_of_label(label.as_bytes(), &hasher), Some(id), "{label}");
    }
}
