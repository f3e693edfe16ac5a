//! `$limit_id_jwt_CLAIM`: the claims of a verified bearer token.

use super::{Identity, Main};
use crate::nginx::{self, Conf, Request};
use limit_id_engine::identity::{Class, Hasher, credential::Credential, jwt::Verifier};
use limit_id_policy::config::Error;
use std::rc::Rc;

const PREFIX: &str = "limit_id_jwt_";

/// Defines those that the configuration uses.
pub fn define_variables(
    conf: &Conf<'_>,
    verifier: Option<Verifier>,
    hasher: &Rc<Hasher>,
) -> Result<Option<Rc<Verifier>>, Error> {
    let names: Vec<String> = conf.used_variables().into_iter().filter(|name| name.starts_with(PREFIX)).collect();
    let Some(first) = names.first() else { return Ok(None) };
    let mut verifier = verifier.ok_or_else(|| format!("\"${first}\" needs a \"limit_id_jwt\" directive"))?;
    let claims: Vec<usize> = names.iter().map(|name| verifier.want(&name[PREFIX.len()..])).collect();
    let verifier = Rc::new(verifier);
    names.iter().zip(claims).try_for_each(|(name, claim)| {
        let (verifier, hasher) = (Rc::clone(&verifier), Rc::clone(hasher));
        conf.define_variable(name, move |request| {
            let Some(header) = request.main().authorization() else { return Ok(None) };
            let token = Credential::from_authorization(header).text();
            let copy = |value: &[u8]| request.pool().copy(value).map(|copy| &*copy);
            verifier.claim(hasher.hash(Class::Sent, token), token, claim, nginx::clock().wall, copy).transpose()
        })
    })?;
    Ok(Some(verifier))
}

/// Whether the request has a token that is still to be verified, while this worker meets bad ones.
pub fn has_suspect_token(request: Request<'_>) -> bool {
    let Main { verifier: Some(verifier), keying: Some(keying), .. } = request.main_conf::<Identity>() else {
        return false;
    };
    let is_unknown =
        |header| !verifier.is_known(keying.hasher.hash(Class::Sent, Credential::from_authorization(header).text()));
    verifier.has_just_met_bad_token(nginx::clock().wall) && request.authorization().is_some_and(is_unknown)
}
