//! The directives that take one value, which inner blocks inherit.

use super::Result;
use super::params::{Params, duplicate, only};
use limit_id_limiter::units::whole_number;

/// nginx's levels of the error log, by its own numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Emergency = 1,
    Alert = 2,
    Error = 4,
    Warn = 5,
    Notice = 6,
    Info = 7,
}

/// `limit_id_headers`
#[derive(Clone, Copy)]
pub struct Headers {
    pub on_refusal: bool,
    pub on_pass: bool,
    pub legacy: bool,
}

#[derive(Default)]
pub struct Settings {
    status: Option<u16>,
    dry_run: Option<bool>,
    stock_rules: Option<bool>,
    log_level: Option<Level>,
    headers: Option<Headers>,
}

/// Reads the one argument of a directive that may stand once in a block.
fn set<T>(
    setting: &mut Option<T>,
    (directive, expected): (&str, &str),
    words: &[&str],
    read: impl FnOnce(&str) -> Option<T>,
) -> Result<()> {
    let word = only(directive, expected, words)?;
    let value = read(word).ok_or_else(|| {
        format!("invalid value \"{word}\" in \"{directive}\": expected {expected}")
    })?;
    setting
        .replace(value)
        .map_or(Ok(()), |_| Err(duplicate(directive)))
}

fn set_flag(setting: &mut Option<bool>, directive: &str, words: &[&str]) -> Result<()> {
    set(setting, (directive, "on or off"), words, |word| {
        one_of(word, [("on", true), ("off", false)])
    })
}

/// nginx reads such words in any case.
fn one_of<T, const N: usize>(word: &str, choices: [(&str, T); N]) -> Option<T> {
    choices
        .into_iter()
        .find(|(name, _)| word.eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

impl Settings {
    pub fn read_status(&mut self, words: &[&str]) -> Result<()> {
        set(
            &mut self.status,
            ("limit_id_status", "a status from 400 to 599"),
            words,
            |word| {
                whole_number(word)
                    .filter(|status| (400..600).contains(status))
                    .map(|status| status as u16)
            },
        )
    }

    pub fn read_dry_run(&mut self, words: &[&str]) -> Result<()> {
        set_flag(&mut self.dry_run, "limit_id_dry_run", words)
    }

    pub fn read_stock_rules(&mut self, words: &[&str]) -> Result<()> {
        set_flag(&mut self.stock_rules, "limit_id_stock_rules", words)
    }

    pub fn read_log_level(&mut self, words: &[&str]) -> Result<()> {
        set(
            &mut self.log_level,
            ("limit_id_log_level", "info, notice, warn or error"),
            words,
            |word| {
                one_of(
                    word,
                    [
                        ("info", Level::Info),
                        ("notice", Level::Notice),
                        ("warn", Level::Warn),
                        ("error", Level::Error),
                    ],
                )
            },
        )
    }

    pub fn read_headers(&mut self, words: &[&str]) -> Result<()> {
        let (when, rest) = words.split_at(words.len().min(1));
        let mut params = Params::new(rest);
        let legacy = params.flag("legacy")?.is_some();
        params.finish("legacy")?;
        set(
            &mut self.headers,
            ("limit_id_headers", "refused, always or off"),
            when,
            |word| {
                let (on_refusal, on_pass) = one_of(
                    word,
                    [
                        ("refused", (true, false)),
                        ("always", (true, true)),
                        ("off", (false, false)),
                    ],
                )?;
                Some(Headers {
                    on_refusal,
                    on_pass,
                    legacy,
                })
            },
        )
    }

    pub fn status(&self) -> u16 {
        self.status.unwrap_or(429)
    }

    pub fn log_level(&self) -> Level {
        self.log_level.unwrap_or(Level::Error)
    }

    pub fn headers(&self) -> Headers {
        self.headers.unwrap_or(Headers {
            on_refusal: true,
            on_pass: false,
            legacy: false,
        })
    }

    pub fn is_dry_run(&self) -> bool {
        self.dry_run == Some(true)
    }

    pub fn has_stock_rules(&self) -> bool {
        self.stock_rules == Some(true)
    }

    pub(super) fn inherit(&mut self, outer: &Self) {
        self.stock_rules = self.stock_rules.or(outer.stock_rules);
        self.status = self.status.or(outer.status);
        self.dry_run = self.dry_run.or(outer.dry_run);
        self.log_level = self.log_level.or(outer.log_level);
        self.headers = self.headers.or(outer.headers);
    }
}
