//! `map` and `geo`, and the look-up by name that `server_name` shares with them.

use super::names::{Names, Pattern, Script};
use super::syntax::Directive;
use crate::Result;
use ipnet::IpNet;
use rustc_hash::FxHashMap;
use std::net::IpAddr;

/// Of two entries for one name, the first stands.
#[derive(Default)]
pub struct ByName {
    exact: FxHashMap<Vec<u8>, usize>,
    /// With `*.` in front or `.*` behind.
    wild: FxHashMap<Vec<u8>, usize>,
    patterns: Vec<(Pattern, usize)>,
}

impl ByName {
    pub fn add(&mut self, names: &Names, name: &str, is_host: bool, value: usize) -> Result<()> {
        let add = |to: &mut FxHashMap<_, _>, name: &str| {
            _ = to
                .entry(name.to_ascii_lowercase().into_bytes())
                .or_insert(value)
        };
        match (name.strip_prefix('~'), name.strip_prefix('.')) {
            (Some(pattern), _) => self.patterns.push((
                names.pattern(pattern.trim_start_matches('*'), pattern.starts_with('*'))?,
                value,
            )),
            (_, Some(bare)) if is_host => {
                add(&mut self.exact, bare);
                add(&mut self.wild, &format!("*{name}"));
            }
            _ if is_host && name.contains('*') => add(&mut self.wild, name),
            _ => add(&mut self.exact, name.strip_prefix('\\').unwrap_or(name)),
        }
        Ok(())
    }

    pub fn find(&self, name: &[u8], matches: impl Fn(&Pattern) -> bool) -> Option<usize> {
        let lower = name.to_ascii_lowercase();
        let dots = || memchr::memchr_iter(b'.', if self.wild.is_empty() { &[] } else { &lower });
        let wild = dots()
            .map(|dot| [b"*", &lower[dot..]].concat())
            .chain(dots().rev().map(|dot| [&lower[..=dot], b"*"].concat()));
        let by_pattern = || {
            self.patterns
                .iter()
                .find(|(pattern, _)| !name.is_empty() && matches(pattern))
                .map(|(_, it)| it)
        };
        self.exact
            .get(&lower)
            .or_else(|| wild.into_iter().find_map(|it| self.wild.get(&it)))
            .or_else(by_pattern)
            .copied()
    }
}

#[derive(Default)]
pub struct Map {
    pub input: Script,
    pub is_volatile: bool,
    pub is_geo: bool,
    pub by_name: ByName,
    networks: FxHashMap<IpNet, usize>,
    /// Those that the networks have, longest first.
    lengths: Vec<u8>,
    ranges: Vec<(IpAddr, IpAddr, usize)>,
    pub default: Option<usize>,
    pub values: Vec<Script>,
}

impl Map {
    /// With the entries that it cannot follow.
    pub fn read<'d>(names: &Names, directive: &'d Directive) -> Result<(Self, Vec<&'d Directive>)> {
        let input = if let [_, input, _] = directive.words()[..] {
            input
        } else {
            "$remote_addr"
        };
        let mut map = Self {
            input: names.compile(input),
            is_geo: directive.name() == "geo",
            ..Self::default()
        };
        let (mut has_hosts, mut unknown) = (false, Vec::new());
        for entry in &directive.inner {
            let value = map.values.len();
            match entry.words()[..] {
                ["hostnames"] => has_hosts = true,
                ["volatile"] => map.is_volatile = true,
                ["ranges"] => {}
                ["default", _] => map.default = Some(value),
                ["include", _] => unknown.push(entry),
                [name, _] if !map.is_geo => map.by_name.add(names, name, has_hosts, value)?,
                [network, _] if map.add_network(network, value).is_some() => {}
                _ => unknown.push(entry),
            }
            map.values
                .push(names.compile(entry.words.get(1).map_or("", String::as_str)));
        }
        map.lengths = map.networks.keys().map(IpNet::prefix_len).collect();
        map.lengths.sort_unstable_by(|a, b| b.cmp(a));
        map.lengths.dedup();
        Ok((map, unknown))
    }

    fn add_network(&mut self, text: &str, value: usize) -> Option<()> {
        match text.split_once('-') {
            Some((first, last)) => {
                self.ranges
                    .push((first.parse().ok()?, last.parse().ok()?, value))
            }
            None => {
                _ = self.networks.insert(
                    text.parse()
                        .or(text.parse::<IpAddr>().map(IpNet::from))
                        .ok()?
                        .trunc(),
                    value,
                )
            }
        }
        Some(())
    }

    pub fn of_address(&self, address: IpAddr) -> Option<usize> {
        let in_range = || {
            self.ranges
                .iter()
                .rfind(|(first, last, _)| (*first..=*last).contains(&address))
                .map(|(.., it)| it)
        };
        self.lengths
            .iter()
            .find_map(|&length| {
                self.networks
                    .get(&IpNet::new(address, length).ok()?.trunc())
            })
            .or_else(in_range)
            .copied()
    }
}
