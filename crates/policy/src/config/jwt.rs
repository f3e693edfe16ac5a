//! `limit_id_jwt`

use super::params::{Params, read_file};
use super::{Error, Host};
use limit_id_engine::identity::jwt::Verifier;

pub fn read(host: &impl Host, words: &[&str]) -> Result<Verifier, Error> {
    let mut params = Params::new(words);
    let keys = params.take("keys")?;
    let mut text = |name| params.read(name, "some text", |text| Some(text).filter(|text| !text.is_empty()));
    let (issuer, audience) = (text("issuer")?, text("audience")?);
    params.finish("keys=, issuer= or audience=")?;
    let keys = keys.ok_or("\"limit_id_jwt\" needs keys=FILE")?;
    Verifier::new(&read_file(host, keys.value)?, issuer, audience).map_err(|why| keys.invalid(why))
}
