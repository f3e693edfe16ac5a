//! Which of nginx's structures and fields the wrappers touch, and where Rust takes them to be.
//!
//! It goes by names, so it errs towards checking too much, and needs no list that could go stale.

use quote::ToTokens;
use std::collections::{BTreeMap, BTreeSet};
use syn::{ImplItem, Item};

pub enum Fact {
    Size {
        of: String,
    },
    Field {
        of: String,
        name: String,
    },
    /// Reached by bindgen's own accessor, which looks at this bit of the field called `unit`.
    BitField {
        of: String,
        name: String,
        unit: String,
        bit: usize,
    },
}

pub fn facts(bindings: &syn::File, source: &str) -> Vec<Fact> {
    let used: BTreeSet<&str> = words(source).collect();
    let (mut structs, mut aliases, mut accessors) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    for item in &bindings.items {
        match item {
            Item::Struct(item) => _ = structs.insert(item.ident.to_string(), &item.fields),
            Item::Type(item) => _ = aliases.insert(item.ident.to_string(), text(&item.ty)),
            Item::Impl(item) => {
                accessors.extend(item.items.iter().map(|inner| (text(&item.self_ty), inner)))
            }
            _ => {}
        }
    }

    // The structures that the source names, and those that it reaches through their fields.
    let mut pending: Vec<String> = used.iter().map(|&word| word.to_owned()).collect();
    let (mut reached, mut facts) = (BTreeSet::new(), Vec::new());
    while let Some(name) = pending.pop() {
        let of = aliases.get(&name).unwrap_or(&name);
        let Some(fields) = structs
            .get(of)
            .filter(|_| is_from_nginx(of) && reached.insert(of.clone()))
        else {
            continue;
        };
        let before = facts.len();
        for field in *fields {
            let name = text(&field.ident);
            if used.contains(name.as_str()) {
                pending.extend(words(&text(&field.ty)).map(str::to_owned));
                facts.push(Fact::Field {
                    of: of.clone(),
                    name,
                });
            }
        }
        // One without fields may only be declared.
        if facts.len() > before {
            facts.push(Fact::Size { of: of.clone() });
        }
    }

    let is_called = |name: &str| {
        source.contains(&format!(".{name}()")) || used.contains(format!("set_{name}").as_str())
    };
    let accessors = accessors.into_iter().filter(|(of, _)| reached.contains(of));
    facts.extend(accessors.filter_map(|(of, item)| bit_field(of, item, is_called)));
    facts
}

/// A getter's body reads `self._bitfield_1.get(16usize, 8u8)`.
fn bit_field(of: String, item: &ImplItem, is_called: impl Fn(&str) -> bool) -> Option<Fact> {
    let ImplItem::Fn(getter) = item else {
        return None;
    };
    let (name, body) = (getter.sig.ident.to_string(), text(&getter.block));
    let mut rest = words(&body).skip_while(|word| !word.starts_with("_bitfield_"));
    let (unit, _, bit) = (
        rest.next()?.to_owned(),
        rest.next().filter(|&call| call == "get")?,
        rest.next()?,
    );
    let bit = bit.strip_suffix("usize")?.parse().ok()?;
    is_called(&name).then_some(Fact::BitField {
        of,
        name,
        unit,
        bit,
    })
}

fn is_from_nginx(name: &str) -> bool {
    name.starts_with("ngx_") && !name.contains("bindgen")
}

fn text(tokens: &impl ToTokens) -> String {
    tokens.to_token_stream().to_string()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| !word.is_empty())
}
