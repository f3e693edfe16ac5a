//! From what an operator typed to the keys that it may stand for, read as the zone reads a request.

use limit_id_identity::{Class, Network, credential::Credential, id_of_label, spelling::Spelling};
use limit_id_policy::{
    answer::Scope,
    config::{Key, Source, Zone, ZoneKey},
    report::id_text,
};
use std::net::IpAddr;

pub struct Candidate {
    pub id: u64,
    label: Option<String>,
    /// Whether the label's text might have been meant as a credential.
    pub is_guess: bool,
    /// Whether the text was a label or an address, and so is hardly anything else.
    pub is_sure: bool,
    /// `None` for a hash.
    pub class: Option<Class>,
}

impl Candidate {
    fn hashed(id: u64, class: Option<Class>) -> Self {
        Self {
            id,
            label: None,
            is_guess: false,
            is_sure: false,
            class,
        }
    }

    fn of(zone: &Zone, class: Class, text: &[u8]) -> Self {
        Self::hashed(zone.hasher.hash(class, text), Some(class))
    }

    fn shown(self, zone: &Zone, label: String) -> Self {
        Self {
            label: (zone.scope != Scope::Destination).then_some(label),
            ..self
        }
    }

    pub fn reading(&self) -> &'static str {
        match self.class {
            None => "hash",
            Some(Class::User) => "user",
            Some(Class::Sent) => "credential",
            Some(Class::Text) => "text",
            Some(Class::Address) => "address",
        }
    }

    /// A guess is confirmed by having spent something under that name.
    pub fn label(&self, has_spent: bool) -> String {
        self.label
            .clone()
            .filter(|_| has_spent || !self.is_guess)
            .unwrap_or_else(|| id_text(self.id))
    }
}

/// For a label. Empty if the zone cannot have such a key.
pub fn of_label(zone: &Zone, label: &[u8]) -> Vec<Candidate> {
    if let Some(address) = label.strip_prefix(b"ip:") {
        of_address(zone, address)
    } else if let Some(name) = label.strip_prefix(b"user:") {
        of_user(zone, name)
    } else {
        id_of_label(label, &zone.hasher)
            .map(|id| Candidate::hashed(id, None))
            .into_iter()
            .collect()
    }
}

/// For a raw value or a label, the likeliest reading first.
pub fn of_text(zone: &Zone, text: &[u8]) -> Vec<Candidate> {
    let mut found = of_label(zone, text);
    found.extend(of_address(zone, text));
    for candidate in &mut found {
        candidate.is_sure = true;
    }
    match zone.counted {
        ZoneKey::Constant(id) => found.push(Candidate::hashed(id, None)),
        ZoneKey::Text(..) => found.push(Candidate::of(zone, Class::Text, text)),
        ZoneKey::Key(ref key) => {
            if key.has_sent_source() {
                for labelled in &mut found {
                    labelled.is_guess = text.starts_with(b"user:");
                }
            }
            for source in &key.sources {
                match source {
                    Source::User(_) => {
                        found.extend(of_user(zone, text).into_iter().map(|user| Candidate {
                            is_guess: key.has_sent_source(),
                            ..user
                        }))
                    }
                    Source::Sent => found.extend(of_sent(zone, key, text)),
                    Source::Address(_) => {}
                }
            }
        }
    }
    let mut seen = std::collections::HashSet::new();
    found.retain(|candidate| seen.insert(candidate.id));
    found
}

fn of_address(zone: &Zone, text: &[u8]) -> Vec<Candidate> {
    let text = String::from_utf8_lossy(text);
    let address = text
        .parse::<IpAddr>()
        .ok()
        .map(|address| address.to_canonical());
    match (&zone.counted, address) {
        (ZoneKey::Key(key), _) => {
            let Some(&Source::Address(prefixes)) = key.sources.last() else {
                return Vec::new();
            };
            // A network counts as its first address, so that a wrong prefix length still finds the
            // key.
            let address = Network::parse(&text).map(|network| match network {
                Network::V4(address, _) => IpAddr::from(address),
                Network::V6(address, _) => IpAddr::from(address),
            });
            let network = address.map(|address| Network::of(address, prefixes));
            let candidate = |it: Network| {
                Candidate::hashed(it.id(&zone.hasher), Some(Class::Address))
                    .shown(zone, format!("ip:{it}"))
            };
            network.map(candidate).into_iter().collect()
        }
        // As `$binary_remote_addr` and `$remote_addr` give it.
        (ZoneKey::Text(..), Some(address)) => {
            let binary = match address {
                IpAddr::V4(address) => address.octets().to_vec(),
                IpAddr::V6(address) => address.octets().to_vec(),
            };
            let spellings = [binary, address.to_string().into_bytes()];
            spellings
                .map(|text| Candidate::of(zone, Class::Text, &text))
                .into()
        }
        _ => Vec::new(),
    }
}

fn of_user(zone: &Zone, name: &[u8]) -> Vec<Candidate> {
    let key = match &zone.counted {
        ZoneKey::Key(key) if key.variables().next().is_some() => key,
        _ => return Vec::new(),
    };
    let candidate = |name: Vec<u8>| match (Candidate::of(zone, Class::User, &name), key.spelling) {
        (user, Some(spelling)) if spelling.is_personal() => user,
        (user, _) => user.shown(zone, format!("user:{}", String::from_utf8_lossy(&name))),
    };
    key.spelling
        .map_or_else(|| vec![name.to_vec()], |spelling| spelled(spelling, name))
        .into_iter()
        .map(candidate)
        .collect()
}

fn of_sent(zone: &Zone, key: &Key, text: &[u8]) -> Vec<Candidate> {
    let with_scheme = key
        .sent
        .authorization
        .then(|| Credential::from_authorization(text));
    let credentials = with_scheme.into_iter().chain([Credential::bare(text)]);
    let values = match key.spelling {
        Some(spelling) => spelled(spelling, text),
        None => credentials
            .map(|credential| credential.rewrite(&mut credential.text().to_vec()).to_vec())
            .collect(),
    };
    values
        .iter()
        .map(|value| Candidate::of(zone, Class::Sent, value))
        .collect()
}

/// Empty for a list of more values than a request may carry.
fn spelled(spelling: Spelling, text: &[u8]) -> Vec<Vec<u8>> {
    let mut values = Vec::new();
    let read = spelling.each(text, &mut |value| {
        values.push(value.to_vec());
        if values.len() > limit_id_identity::MAX_VALUES {
            return Err(limit_id_identity::body::Unreadable::TooManyValues);
        }
        Ok(())
    });
    read.map_or(Vec::new(), |()| values)
}
