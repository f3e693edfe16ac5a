//! From what an operator has given to the keys that a request with it would have in a zone.
//!
//! nginx works a KEY's text out, through any `map` or `geo`. Whenever that reads a variable of the
//! request, each given value that could be in there is tried.

use super::given::Given;
use crate::early_reads::EarlyReads;
use crate::identity::Identity;
use crate::nginx::{Input, Request, Supposition};
use crate::tokens;
use limit_id_identity::{Class, Network, hash_label};
use limit_id_policy::{
    answer::Scope,
    config::{Key, Source, Template, Variable, Zone, ZoneKey},
    identify::{Caller, address_in, ids_of_credential, ids_of_name},
};
use std::cell::Cell;
use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};

/// For each zone. They also end a `map` that reads its own key.
const MAX_TRIES: usize = 200;
/// Each may cost calls to a store.
const MAX_CANDIDATES: usize = 12;

/// How likely a request would have the key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    Sure,
    /// It is worth telling of only if the zone knows it.
    Possible,
    /// The same, and it lacks a part of the KEY, so that the caller may well have other keys.
    Partial,
}

#[derive(Clone)]
pub struct Candidate {
    pub id: u64,
    /// `None` for one that is shown by its hash.
    label: Option<Vec<u8>>,
    /// Whether the label has text in it that may be a credential.
    pub is_guess: bool,
    pub fit: Fit,
    /// Whether a `map` has turned the caller into something that others may share, such as a tier.
    pub is_shared: bool,
    /// `None` for a hash.
    pub class: Option<Class>,
}

/// What can be searched for in one zone.
pub struct Naming {
    /// The likeliest first.
    pub candidates: Vec<Candidate>,
    /// The variables that its KEY is made of.
    pub needs: Vec<String>,
}

impl Candidate {
    fn new(id: u64, class: Option<Class>, fit: Fit) -> Self {
        Self {
            id,
            label: None,
            is_guess: false,
            fit,
            is_shared: false,
            class,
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

    /// A guess is shown only once a request has been counted under it.
    pub fn label(&self, is_seen: bool) -> Option<String> {
        let label = self.label.as_ref().filter(|_| is_seen || !self.is_guess)?;
        Some(String::from_utf8_lossy(label).into_owned())
    }

    /// As its key's variable has it.
    fn text(&self) -> Vec<u8> {
        self.label
            .clone()
            .unwrap_or_else(|| hash_label(self.id).to_vec())
    }
}

pub fn in_zone(request: Request<'_>, zone: &Zone, values: &[Given]) -> Naming {
    let search = Search {
        request,
        zone,
        tries: Cell::new(0),
    };
    let mut candidates: Vec<_> = match &zone.counted {
        ZoneKey::Constant(id) => values
            .iter()
            .filter_map(|value| match value {
                Given::Hash(id) => Some(Candidate::new(*id, None, Fit::Sure)),
                Given::Text(_) | Given::Verbatim(_) => Some(Candidate::new(*id, None, Fit::Sure)),
                _ => None,
            })
            .collect(),
        ZoneKey::Key(key) => values
            .iter()
            .flat_map(|it| search.in_key(key, it))
            .collect(),
        ZoneKey::Text(template, _) => search.in_text(template, values),
    };
    // A look-up of `user:…` may be one of a credential that starts so.
    let is_ambiguous = values
        .iter()
        .any(|it| matches!(it, Given::Verbatim(text) if text.starts_with(b"user:")))
        && zone.counted.keys().iter().any(|key| key.has_sent_source());
    for candidate in &mut candidates {
        candidate.is_guess |= is_ambiguous && candidate.class == Some(Class::User);
        candidate
            .label
            .take_if(|_| zone.scope == Scope::Destination);
    }
    candidates.sort_by_key(|it| it.fit);
    let mut seen = HashSet::new();
    candidates.retain(|it| seen.insert(it.id));
    candidates.truncate(MAX_CANDIDATES);
    let needs = match &zone.counted {
        ZoneKey::Constant(_) => &[],
        ZoneKey::Key(key) => std::slice::from_ref(&key.variable),
        ZoneKey::Text(template, _) => template.variables(),
    };
    Naming {
        candidates,
        needs: needs
            .iter()
            .map(|&it| format!("${}", request.name_of(it)))
            .collect(),
    }
}

struct Search<'s, 'r> {
    request: Request<'r>,
    zone: &'s Zone,
    tries: Cell<usize>,
}

/// A request that may have been.
#[derive(Clone)]
struct Trial {
    inputs: Vec<Input>,
    /// The indexes of the values that are in them.
    used: Vec<usize>,
    fit: Fit,
}

/// What a text is for such a request.
struct Outcome {
    text: Vec<u8>,
    fit: Fit,
    is_shared: bool,
}

impl<'r> Search<'_, 'r> {
    fn keys(&self) -> impl Iterator<Item = &'r Key> {
        self.request
            .main_conf::<Identity>()
            .keys
            .iter()
            .map(|key| &**key)
    }

    fn caller(&self) -> Caller<'r, Request<'r>> {
        let zones = &self.request.main_conf::<crate::limits::Limits>().zones;
        Caller {
            request: self.request,
            hasher: &zones[self.zone.index].config.hasher,
        }
    }

    /// In the order of its sources.
    fn in_key(&self, key: &Key, value: &Given) -> Vec<Candidate> {
        let key = self.request.main_conf::<Identity>().keys.at(key.index);
        if let Given::Hash(id) = *value {
            let is_only_address = matches!(key.sources[..], [Source::Address(_)]);
            return vec![Candidate::new(
                id,
                None,
                if is_only_address {
                    Fit::Possible
                } else {
                    Fit::Sure
                },
            )];
        }
        let mut found = Vec::<Candidate>::new();
        for source in &key.sources {
            // Plain text may be meant for any source. A token is counted by the first that reads it.
            let is_settled =
                matches!(value, Given::Token(_)) && found.iter().any(|it| it.fit == Fit::Sure);
            let more = match (*source, value) {
                (Source::User(variable), _) => self.as_user(key, variable, value),
                (Source::Sent, Given::Text(text) | Given::Token(text)) => {
                    self.as_sent(key, text, Fit::Sure)
                }
                (Source::Sent, Given::Verbatim(text)) => self.as_sent(key, text, Fit::Possible),
                (Source::Address(prefixes), &Given::Address(address)) => {
                    let network = Network::of(address, prefixes);
                    let candidate = Candidate::new(
                        network.id(&self.zone.hasher),
                        Some(Class::Address),
                        Fit::Sure,
                    );
                    vec![Candidate {
                        label: Some(format!("ip:{network}").into()),
                        ..candidate
                    }]
                }
                _ => Vec::new(),
            };
            let best = if is_settled { Fit::Possible } else { Fit::Sure };
            found.extend(more.into_iter().map(|it| Candidate {
                fit: it.fit.max(best),
                ..it
            }));
        }
        found
    }

    fn as_sent(&self, key: &'r Key, text: &[u8], fit: Fit) -> Vec<Candidate> {
        let [in_header, bare] = ids_of_credential(self.caller(), key, text);
        let bare_fit = if in_header.is_empty() {
            fit
        } else {
            Fit::Possible
        };
        let candidates = |ids: Vec<u64>, fit| {
            ids.into_iter()
                .map(move |id| Candidate::new(id, Some(Class::Sent), fit))
        };
        candidates(in_header, fit)
            .chain(candidates(bare, bare_fit))
            .collect()
    }

    fn as_user(&self, key: &Key, variable: Variable, value: &Given) -> Vec<Candidate> {
        let name = |text: &Vec<u8>, fit| Outcome {
            text: text.clone(),
            fit,
            is_shared: false,
        };
        let mut names = match value {
            Given::Name(text) => vec![name(text, Fit::Sure)],
            _ => self.outcomes(&Template::Single(variable), std::slice::from_ref(value)),
        };
        // It may be what a `map` gives, and not what that reads.
        let is_read = names.iter().any(|it| it.fit == Fit::Sure);
        match value {
            Given::Text(text) if !is_read => names.push(name(text, Fit::Sure)),
            Given::Text(text) | Given::Verbatim(text) => names.push(name(text, Fit::Possible)),
            _ => {}
        }
        let is_guess = |name: &[u8]| match value {
            Given::Name(_) | Given::Address(_) => false,
            Given::Token(token) => tokens::claim_in(token, self.request.name_of(variable))
                .is_none_or(|it| it.as_bytes() != name),
            _ => true,
        };
        let mut found = Vec::new();
        for Outcome {
            text,
            fit,
            is_shared,
        } in names
        {
            let (ids, shown) = ids_of_name(self.caller(), key, &text);
            found.extend(ids.into_iter().map(|id| Candidate {
                label: shown.as_ref().map(|name| [b"user:", &name[..]].concat()),
                is_guess: is_guess(&text),
                is_shared,
                ..Candidate::new(id, Some(Class::User), fit)
            }));
        }
        found
    }

    fn in_text(&self, template: &Template, values: &[Given]) -> Vec<Candidate> {
        let client = client_among(values);
        let candidate = |Outcome {
                             text,
                             fit,
                             is_shared,
                         }| Candidate {
            label: address_in(&text, client).map(|it| format!("ip:{it}").into()),
            is_shared,
            ..Candidate::new(
                self.zone.hasher.hash(Class::Text, &text),
                Some(Class::Text),
                fit,
            )
        };
        let hashes = values.iter().filter_map(|it| match it {
            Given::Hash(id) => Some(Candidate::new(*id, None, Fit::Possible)),
            _ => None,
        });
        let mut outcomes = self.outcomes(template, values);
        let is_mapped = matches!(*template, Template::Single(it) if self.request.is_worked_out(it) || self.request.is_set(it));
        let is_sure = outcomes.iter().any(|it| it.fit == Fit::Sure);
        for value in values {
            // The whole text may be given, or `set` or a `map` may pass the value on unseen.
            let mut texts = Vec::new();
            if let Given::Text(text) | Given::Verbatim(text) = value {
                texts.push(text.clone());
            }
            if is_mapped && !is_sure {
                texts.extend(
                    self.keys()
                        .flat_map(|key| self.in_key(key, value))
                        .map(|it| it.text()),
                );
                if let Given::Address(address) = *value {
                    texts.extend([binary(address), address.to_string().into()]);
                }
            }
            outcomes.extend(texts.into_iter().map(|text| Outcome {
                text,
                fit: Fit::Possible,
                is_shared: false,
            }));
        }
        hashes.chain(outcomes.into_iter().map(candidate)).collect()
    }

    /// Those that the values have a part in.
    fn outcomes(&self, template: &Template, values: &[Given]) -> Vec<Outcome> {
        let filled_by_auth = &self.request.main_conf::<EarlyReads>().filled_by_auth;
        let client = client_among(values).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let suppose = |inputs: &[Input]| {
            self.request.suppose(
                template,
                Supposition {
                    client,
                    inputs,
                    filled_by_auth,
                },
            )
        };
        let (for_anyone, _) = suppose(&[]);
        let mut outcomes = Vec::new();
        let mut trials = vec![Trial {
            inputs: Vec::new(),
            used: Vec::new(),
            fit: Fit::Sure,
        }];
        while let Some(trial) = trials
            .pop()
            .filter(|_| self.tries.replace(self.tries.get() + 1) < MAX_TRIES)
        {
            let (text, lacking) = suppose(&trial.inputs);
            if let Some(&variable) = lacking.first() {
                trials.extend(self.trials_of(variable, &trial, values).into_iter().rev());
            } else if !trial.used.is_empty() && !text.is_empty() && text != for_anyone {
                outcomes.push(self.outcome(template, text, &trial));
            }
        }
        outcomes
    }

    fn outcome(&self, template: &Template, text: Vec<u8>, trial: &Trial) -> Outcome {
        let is_method = |it: &&Input| self.request.name_of(it.variable) == "request_method";
        let mut given = trial.inputs.iter().filter(|it| !is_method(it));
        let fit = match trial.fit {
            _ if trial
                .inputs
                .iter()
                .filter(is_method)
                .any(|it| template.variables().contains(&it.variable)) =>
            {
                Fit::Partial
            }
            // What it lacks has only chosen a branch of a `map`.
            Fit::Partial if given.clone().any(|it| it.text == text) => Fit::Possible,
            fit => fit,
        };
        let is_own = |it: &Input| {
            let unprefixed = it.text.splitn(2, |&byte| byte == b':').nth(1);
            !it.text.is_empty() && template.variables().contains(&it.variable)
                || unprefixed == Some(&text)
                || has_word(&text, &it.text)
        };
        let is_shared = !given.any(is_own);
        Outcome {
            text,
            fit,
            is_shared,
        }
    }

    /// One for each thing that the variable may hold, and last one in which it is empty.
    fn trials_of(&self, variable: Variable, earlier: &Trial, values: &[Given]) -> Vec<Trial> {
        let with = |text, fit: Fit, used: Option<usize>| {
            let mut trial = earlier.clone();
            trial.inputs.push(Input { variable, text });
            trial.used.extend(used);
            trial.fit = trial.fit.max(fit);
            trial
        };
        if self.request.name_of(variable) == "request_method" {
            return ["POST", "GET"]
                .map(|it| with(it.into(), Fit::Sure, None))
                .into();
        }
        let mut trials = Vec::new();
        for (index, value) in values.iter().enumerate() {
            // An address or a token gives several variables their values. Other text is one value.
            let is_used = earlier.used.contains(&index);
            let is_free = |fit| !is_used || fit == Fit::Sure && !matches!(value, Given::Text(_));
            let texts = self
                .texts_of(variable, value)
                .into_iter()
                .filter(|&(_, fit)| is_free(fit));
            trials.extend(texts.map(|(text, fit)| with(text, fit, Some(index))));
        }
        trials.push(with(Vec::new(), Fit::Partial, None));
        trials
    }

    /// What the variable has in a request with the value.
    fn texts_of(&self, variable: Variable, value: &Given) -> Vec<(Vec<u8>, Fit)> {
        if let Some(key) = self.keys().find(|key| key.variable == variable) {
            let best = if let Given::Hash(_) = value {
                Fit::Possible
            } else {
                Fit::Sure
            };
            return self
                .in_key(key, value)
                .iter()
                .map(|it| (it.text(), it.fit.max(best)))
                .collect();
        }
        let name = self.request.name_of(variable);
        let names_user = || {
            matches!(name, "limit_id_jwt_sub" | "remote_user")
                || self
                    .keys()
                    .any(|key| key.variables().any(|it| it == variable))
        };
        let sure = |text| vec![(text, Fit::Sure)];
        match (name, value) {
            (_, Given::Text(text)) if self.request.is_set(variable) => {
                vec![(text.clone(), Fit::Possible)]
            }
            ("binary_remote_addr", &Given::Address(address)) => sure(binary(address)),
            ("remote_addr", Given::Address(address)) => sure(address.to_string().into()),
            ("binary_remote_addr" | "remote_addr", _) => Vec::new(),
            ("http_authorization", Given::Text(text) | Given::Token(text))
                if !text.contains(&b' ') =>
            {
                vec![
                    ([b"Bearer ", &text[..]].concat(), Fit::Sure),
                    (text.clone(), Fit::Possible),
                ]
            }
            ("http_authorization", Given::Token(text)) | (_, Given::Text(text)) => {
                sure(text.clone())
            }
            (_, Given::Token(token)) => match tokens::claim_in(token, name) {
                Some(claim) => sure(claim.into()),
                None => vec![(token.clone(), Fit::Possible)],
            },
            (_, Given::Name(name)) if names_user() => sure(name.clone()),
            (_, Given::Address(address)) => vec![(address.to_string().into(), Fit::Possible)],
            _ => Vec::new(),
        }
    }
}

fn has_word(text: &[u8], word: &[u8]) -> bool {
    let is_edge = |byte: Option<&u8>| !byte.is_some_and(u8::is_ascii_alphanumeric);
    let stands_alone =
        |start: usize| is_edge(text[..start].last()) && is_edge(text.get(start + word.len()));
    !word.is_empty() && memchr::memmem::find_iter(text, word).any(stands_alone)
}

fn client_among(values: &[Given]) -> Option<IpAddr> {
    values.iter().find_map(|it| match it {
        Given::Address(address) => Some(*address),
        _ => None,
    })
}

fn binary(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
