//! `limit_id_llm`: how zones with `unit=` treat a call. Each parameter is inherited by itself.

use super::params::{Params, duplicate, max_body, read_file};
use super::{Host, Result};
use limit_id_limiter::{rule::parse_at_once, units};
use limit_id_llm::{Format, Label, Price, Prices, is_cap_field};
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;

/// By their files, each of which is read once however many lines name it.
pub type PriceLists = HashMap<PathBuf, Rc<Prices>>;

#[derive(Clone, Default)]
pub struct Llm {
    is_written: bool,
    pub prices: Option<Rc<Prices>>,
    provider: Option<String>,
    region: Option<Label>,
    max_output: Option<u64>,
    max_body: Option<usize>,
    asks_usage: Option<bool>,
    keeps_reservation: Option<bool>,
    refuses_other: Option<bool>,
    cap_field: Option<String>,
    fits: Option<bool>,
    wait: Option<u64>,
}

impl Llm {
    pub fn read(&mut self, host: &impl Host, lists: &mut PriceLists, words: &[&str]) -> Result<()> {
        if self.is_written {
            return Err(duplicate("limit_id_llm"));
        }
        let mut params = Params::new(words);
        let mut is_first_of = |name, choices: [&str; 2]| {
            params.read(name, &choices.join(" or "), |word| {
                choices.contains(&word).then(|| word == choices[0])
            })
        };
        self.asks_usage = is_first_of("ask_usage", ["on", "off"])?;
        self.keeps_reservation = is_first_of("no_usage", ["reserved", "estimate"])?;
        self.refuses_other = is_first_of("other", ["refuse", "pass"])?;
        self.fits = is_first_of("fit", ["on", "off"])?;
        self.wait = params.read("wait", "a time, such as 30s, or 0", units::duration)?;
        self.cap_field = params.read(
            "cap_field",
            "the name of a member of the request, such as max_tokens",
            |name| is_cap_field(name).then(|| name.to_owned()),
        )?;
        let count = |text| parse_at_once(text).ok().filter(|&count| count > 0);
        self.max_output = params.read(
            "max_output",
            "a number of tokens from 1 to 1000000000",
            count,
        )?;
        self.max_body = params
            .take("max_body")?
            .map(|param| max_body(Some(param), 0))
            .transpose()?;
        self.provider = params.take("provider")?.map(|param| param.value.to_owned());
        self.region = params
            .take("region")?
            .map(|param| Label::named(param.value.as_bytes()));
        let prices = params.take("prices")?;
        params.finish(
            "prices=, provider=, region=, max_output=, max_body=, ask_usage=, no_usage=, other=, \
             fit=, cap_field= or wait=",
        )?;
        if let Some(file) = prices {
            let path = host.config_path(file.value);
            if !lists.contains_key(&path) {
                let list = Prices::parse(&read_file(host, file.value)?);
                lists.insert(
                    path.clone(),
                    Rc::new(list.map_err(|why| file.invalid(why))?),
                );
            }
            self.prices = lists.get(&path).cloned();
        }
        self.is_written = true;
        Ok(())
    }

    pub fn inherit(&mut self, outer: &Self) {
        self.prices = self.prices.take().or_else(|| outer.prices.clone());
        self.provider = self.provider.take().or_else(|| outer.provider.clone());
        self.region = self.region.or(outer.region);
        self.max_output = self.max_output.or(outer.max_output);
        self.max_body = self.max_body.or(outer.max_body);
        self.asks_usage = self.asks_usage.or(outer.asks_usage);
        self.keeps_reservation = self.keeps_reservation.or(outer.keeps_reservation);
        self.refuses_other = self.refuses_other.or(outer.refuses_other);
        self.cap_field = self.cap_field.take().or_else(|| outer.cap_field.clone());
        self.fits = self.fits.or(outer.fits);
        self.wait = self.wait.or(outer.wait);
    }

    pub fn price(&self, model: &str, format: Format) -> Option<Price<'_>> {
        let price = self
            .prices
            .as_ref()?
            .find(model, format, self.provider.as_deref())?;
        Some(price.in_region(self.region.unwrap_or_default()))
    }

    pub fn is_billed_without_tokens(&self, model: &str, format: Format) -> bool {
        let provider = self.provider.as_deref();
        self.prices
            .as_ref()
            .is_some_and(|it| it.is_billed_without_tokens(model, format, provider))
    }

    pub fn max_output(&self) -> u64 {
        self.max_output.unwrap_or(4096)
    }

    /// What stands in for a missing cap where a call is held to the most that it may write.
    pub fn max_output_of(&self, price: Option<Price<'_>>) -> u64 {
        self.max_output
            .or(price.and_then(|price| price.max_output_tokens))
            .unwrap_or(self.max_output())
    }

    pub fn max_body(&self) -> usize {
        self.max_body.unwrap_or(16 << 20)
    }

    pub fn asks_usage(&self) -> bool {
        self.asks_usage != Some(false)
    }

    /// Whether a call without a usage pays at least its hold.
    pub fn keeps_reservation(&self) -> bool {
        self.keeps_reservation == Some(true)
    }

    /// The member in which a `…/completions` call without a cap gets one.
    pub fn cap_field(&self) -> &str {
        self.cap_field.as_deref().unwrap_or("max_completion_tokens")
    }

    /// Whether a call's cap is lowered to what its budget has left.
    pub fn fits(&self) -> bool {
        self.fits != Some(false)
    }

    /// The longest that a call waits for other calls' holds, in milliseconds.
    pub fn wait(&self) -> u64 {
        self.wait.unwrap_or(30_000)
    }

    pub fn refuses_other(&self) -> bool {
        self.refuses_other != Some(false)
    }
}
