//! `rejections=`: how often the application may turn down the credentials from one address.

use super::params::Param;
use super::{Host, Keep, Key, Limit, Linked, Result, TableSpec, Variable, variable_name};
use limit_id_identity::{Prefixes, spelling::Spelling};
use limit_id_limiter::{
    clock::MINUTE,
    rule::{Bucket, Kind, Rate, Rule},
    table::OnFull,
};
use std::rc::Rc;

const DEFAULT_RATE: Rate = Rate {
    requests: 60,
    period: MINUTE,
};
/// Some 16,000 addresses.
const LEAST_RATES_SIZE: usize = 256 << 10;
/// Some 4,000 credentials that await their first answer.
const TRIALS_SIZE: usize = 256 << 10;

pub struct Rejections {
    pub rate: Rate,
    /// A whole period's worth may come at once.
    pub rule: Rule<'static>,
    /// Of the key's `ip`.
    pub prefixes: Prefixes,
    /// The key's sources that have a value only for a token that has verified.
    pub verified: Vec<Variable>,
    /// Of the accepted credentials.
    pub state: Keep,
}

impl Rejections {
    /// For a key whose `sources` and `confirm=` are read. `None` if nothing is to be bounded.
    pub(super) fn read(
        host: &impl Host,
        key: &Key,
        sources: &[&str],
        param: Option<Param<'_>>,
        state: Option<Param<'_>>,
    ) -> Result<Option<Self>> {
        let (prefixes, rate) = match (address_of(key), param) {
            (_, Some(param)) if param.value == "off" => return Ok(None),
            (Err(why), Some(param)) => return Err(param.invalid(why)),
            (Err(_), None) => return Ok(None),
            (Ok(prefixes), None) => (prefixes, DEFAULT_RATE),
            (Ok(prefixes), Some(param)) => {
                let malformed = |_| param.invalid("expected a rate, such as 60r/m, or off");
                (prefixes, Rate::parse(param.value).map_err(malformed)?)
            }
        };
        let bucket = Bucket::new(rate, rate.requests - 1, None)
            .map_err(|_| "rejections= has too many requests for so long a period")?;
        let claims = sources
            .iter()
            .filter_map(|word| variable_name(word))
            .filter(|name| name.starts_with("limit_id_jwt_"));
        Ok(Some(Self {
            rate,
            rule: Rule::Rate(bucket),
            prefixes,
            verified: claims
                .map(|name| host.variable(&name))
                .collect::<Result<_, _>>()?,
            state: Keep::read(state),
        }))
    }

    /// Of the accepted credentials, the addresses' rates and the trials. `None` for a key that no
    /// zone may count and that has no file to keep.
    pub fn tables(&self, host: &impl Host, key: &Key, linked: &Linked) -> Option<[TableSpec; 3]> {
        let zones = linked.zones.iter().filter(|zone| zone.counted.names(key));
        let bounds = |limit: &&Rc<Limit>| {
            limit
                .keys_with_rejections
                .iter()
                .any(|it| it.index == key.index)
        };
        let limits = linked.limits.iter().flat_map(|(_, it)| it).filter(bounds);
        let has_file = matches!(self.state, Keep::File(_));
        let size = zones
            .map(|zone| zone.memory.size)
            .max()
            .or_else(|| limits.map(|limit| limit.zone.memory.size).max())
            .or(has_file.then(|| host.min_zone_size()))?;
        let rates_state = match self.state {
            Keep::ByDefault | Keep::File(_) if self.rate.period > MINUTE => Keep::ByDefault,
            _ => Keep::Off,
        };
        let table = |size, kind, state| TableSpec::plain(size, kind, OnFull::Evict, state);
        Some([
            table(size, Kind::Quota, self.state.clone()),
            table(LEAST_RATES_SIZE.max(size / 8), Kind::Rate, rates_state),
            table(TRIALS_SIZE, Kind::Concurrency, Keep::Off),
        ])
    }
}

/// The address that answers for a key's credentials, or why there is none.
fn address_of(key: &Key) -> Result<Prefixes, &'static str> {
    if key.confirmed.is_some() {
        return Err("under confirm=, invented credentials already share their address's budget");
    }
    if !key.sent.is_in_head() || key.spelling.is_some_and(Spelling::is_personal) {
        return Err("it needs a credential from the client, such as authorization or header=");
    }
    key.address()
        .ok_or("they are counted by address, so the sources must end with ip")
}
