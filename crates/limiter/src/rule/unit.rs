//! What a zone counts: requests, or what a call to a model uses.

use super::Malformed;
use crate::units::whole_number;

const DECIMALS: usize = 6;
const MILLION: u64 = 1_000_000;

/// Dollars are counted in millionths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unit {
    #[default]
    Requests,
    Tokens,
    InputTokens,
    OutputTokens,
    /// Without those that are read from a cache.
    UncachedTokens,
    Usd,
}

impl Unit {
    /// What `unit=` takes.
    pub fn named(name: &str) -> Option<Self> {
        [
            Self::Tokens,
            Self::InputTokens,
            Self::OutputTokens,
            Self::UncachedTokens,
            Self::Usd,
        ]
        .into_iter()
        .find(|unit| unit.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Requests => "requests",
            Self::Tokens => "tokens",
            Self::InputTokens => "input_tokens",
            Self::OutputTokens => "output_tokens",
            Self::UncachedTokens => "uncached_tokens",
            Self::Usd => "usd",
        }
    }

    /// Whether the cost comes from a model's response.
    #[inline]
    pub fn is_metered(self) -> bool {
        self != Self::Requests
    }

    /// How many counts make one of it.
    pub fn scale(self) -> u64 {
        if self == Self::Usd { MILLION } else { 1 }
    }

    /// Has `parse` read a text that starts with an amount, such as `0.50/day`, with that amount as
    /// a count.
    pub fn read<T>(
        self,
        text: &str,
        parse: impl FnOnce(&str) -> Result<T, Malformed>,
    ) -> Result<T, Malformed> {
        if self != Self::Usd {
            return parse(text);
        }
        let (amount, rest) = text.split_at(
            text.find(|it: char| !it.is_ascii_digit() && it != '.')
                .unwrap_or(text.len()),
        );
        let (dollars, fraction) = amount.split_once('.').unwrap_or((amount, "0"));
        let is_exact = !dollars.is_empty() && (1..=DECIMALS).contains(&fraction.len());
        let millionths =
            whole_number(&format!("{dollars}{fraction:0<DECIMALS$}")).filter(|_| is_exact);
        millionths
            .and_then(|millionths| parse(&format!("{millionths}{rest}")).ok())
            .ok_or(Malformed::Dollars)
    }

    /// A count as [`Self::read`] takes it.
    pub fn written(self, count: u64) -> String {
        (count as f64 / self.scale() as f64).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rule::{Rate, parse_cost};

    #[test]
    fn dollars_are_read_to_the_millionth() {
        for (text, millionths) in [
            ("20", 20_000_000),
            ("0.50", 500_000),
            ("0.000001", 1),
            ("1.1", 1_100_000),
            ("0", 0),
        ] {
            assert_eq!(Unit::Usd.read(text, parse_cost), Ok(millionths));
        }
        for bad in [
            "",
            ".5",
            "5.",
            "0.0000001",
            "1.2.3",
            "1,50",
            "-1",
            "1e3",
            "1000001",
            "99999999999999999999",
        ] {
            assert_eq!(
                Unit::Usd.read(bad, parse_cost),
                Err(Malformed::Dollars),
                "{bad}"
            );
        }
        assert_eq!(
            Unit::Usd.read("0.25r/m", Rate::parse),
            Ok(Rate {
                requests: 250_000,
                period: 60_000
            })
        );
        assert_eq!(Unit::Tokens.read("0.5", parse_cost), Err(Malformed::Cost));
    }
}
