//! `limit_id_jwt`

use super::Location;
use super::params::{Params, duplicate, read_file};
use crate::nginx::{Conf, ConfError};
use limit_id_engine::identity::jwt::Verifier;

pub fn read(conf: &Conf<'_>, _: &mut Location, words: &[&'static str]) -> Result<(), ConfError> {
    let mut params = Params::new(words);
    let keys = params.take("keys")?;
    let mut text = |name| params.read(name, "some text", |text| Some(text).filter(|text| !text.is_empty()));
    let (issuer, audience) = (text("issuer")?, text("audience")?);
    params.finish("keys=, issuer= or audience=")?;
    let keys = keys.ok_or_else(|| "\"limit_id_jwt\" needs keys=FILE".to_owned())?;
    let verifier = Verifier::new(&read_file(conf, keys.value)?, issuer, audience).map_err(|why| keys.invalid(why))?;
    conf.main().jwt.replace(Some(verifier)).map_or(Ok(()), |_| Err(duplicate("limit_id_jwt")))
}
