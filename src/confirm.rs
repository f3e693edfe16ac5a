//! `limit_id_confirm`: learning from the application's answers which credentials are real.

use crate::identity::{self, Identity};
use crate::keyval::KeyvalZone;
use crate::nginx::{
    self, Conf, Context, Directive, Feature, Flow, Interest, Level, Phase, Request, Responder,
    ResponseEvent,
};
use crate::store::Stores;
use crate::{log, task};
use limit_id_identity::Hasher;
use limit_id_limiter::clock::{DAY, HOUR, SECOND};
use limit_id_limiter::keyval::{self, Confirmation, Subject};
use limit_id_limiter::table::Entry;
use limit_id_policy::config::params::Params;
use limit_id_policy::config::{Error, Host, Key, Place, Variable, variable_name};
use limit_id_policy::identify::{Caller, Ids, is_true, sent_ids};
use std::cell::Cell;
use std::rc::Rc;

const CONFIRMED_FOR: u64 = DAY;
/// A confirmation lasts so much longer in a store, so it is written no more often than this.
const SHARED_LONGER: u64 = HOUR;

pub struct Confirm;

#[derive(Default)]
pub struct Main {
    /// Of the keys that some location confirms.
    names: Vec<String>,
    /// By the keys' indexes, for those with `store=`.
    keyvals: Vec<Option<Rc<KeyvalZone>>>,
}

#[derive(Default)]
pub struct Location {
    /// Each with its key as it is written.
    lines: Vec<(String, Option<Variable>, Place)>,
    rules: Vec<ConfirmRule>,
}

#[derive(Clone)]
struct ConfirmRule {
    key: Rc<Key>,
    condition: Option<Variable>,
    hasher: Rc<Hasher>,
}

impl Feature for Confirm {
    type Main = Main;
    type Location = Location;
    /// The location with `limit_id_confirm` that the request entered last.
    type Ctx<'r> = Cell<Option<&'r Location>>;

    const DIRECTIVES: &'static [Directive<Self>] =
        &[Directive(c"limit_id_confirm", Context::Location, read)];

    fn link(conf: &mut Conf<'_>, Main { names, keyvals }: &mut Main) -> Result<(), Error> {
        let identity = conf.main_conf::<Identity>();
        let keying = identity.keying()?;
        let keys: Vec<_> = identity.keys.iter().cloned().collect();
        for key in &keys {
            let table = conf.main_conf::<Identity>().confirmed(key).cloned();
            let share = |(name, table)| {
                crate::keyval::add_confirmed(
                    conf,
                    &keying,
                    key,
                    conf.main_conf::<Stores>().find(name)?,
                    table,
                )
            };
            keyvals.push(
                key.store
                    .as_deref()
                    .zip(table)
                    .map(share)
                    .transpose()
                    .map_err(|error| error.at(&key.place))?,
            );
        }
        for key in keys
            .iter()
            .filter(|key| key.confirmed.is_some() && !names.contains(&key.name))
        {
            let name = &key.name;
            let place = &key.place;
            let fault = "has confirm=, but no location has \"limit_id_confirm\" for it";
            conf.log(
                Level::Warn,
                format_args!("\"${name}\" {fault}, so it ignores every credential in {place}"),
            );
        }
        Ok(())
    }

    fn merge(
        conf: &mut Conf<'_>,
        _: &mut Main,
        outer: &Location,
        inner: &mut Location,
    ) -> Result<(), Error> {
        if conf.is_part_of_location() {
            inner.rules = outer.rules.clone();
        }
        let identity = conf.main_conf::<Identity>();
        for (name, condition, place) in &inner.lines {
            let key = identity
                .keys
                .named(name)
                .filter(|key| key.confirmed.is_some())
                .ok_or_else(|| {
                    Error::from(format!(
                        "\"{name}\" is not a \"limit_id_key\" with confirm=SIZE"
                    ))
                    .at(place)
                })?;
            inner.rules.push(ConfirmRule {
                key: Rc::clone(key),
                condition: *condition,
                hasher: identity.keying()?.hasher,
            });
        }
        if !inner.rules.is_empty() {
            conf.add_handler(Phase::Preaccess, enter);
            if conf.may_return() {
                conf.add_handler(Phase::Return, enter);
            }
        }
        Ok(())
    }

    fn on_response(request: Request<'_>, event: ResponseEvent<'_>) {
        let ResponseEvent::Outcome(outcome) = event else {
            return;
        };
        // A replay or a cached answer tells nothing of this credential as it is now.
        let is_telling = request.source() == Responder::Application
            && !outcome.is_cached
            && !request.is_options();
        let Some(entered) = request
            .ctx::<Self>()
            .and_then(Cell::get)
            .filter(|_| is_telling)
        else {
            return;
        };
        let (location, is_accepted) = match outcome.status {
            // Only where the answer was made: a fallback page says 200 to anyone.
            200..300 if !request.is_error_page() => (request.loc_conf::<Self>(), true),
            401 => (entered, false),
            _ => return,
        };
        for rule in &location.rules {
            learn(request, rule, is_accepted);
        }
    }
}

fn read(
    conf: &mut Conf<'_>,
    main: &mut Main,
    location: &mut Location,
    words: &[&str],
) -> Result<(), Error> {
    let (&key, words) = words
        .split_first()
        .ok_or("\"limit_id_confirm\" needs a key's $name")?;
    let mut params = Params::new(words);
    let condition = params
        .take("if")?
        .map(|param| param.variable(conf))
        .transpose()?;
    params.finish("if=$variable")?;
    main.names.extend(variable_name(key));
    location
        .lines
        .push((key.to_owned(), condition, conf.place()));
    Ok(())
}

fn enter(request: Request<'_>) -> Flow {
    let location = request.loc_conf::<Confirm>();
    if !location.rules.is_empty() && !request.is_error_page() {
        request.ctx_or_new::<Confirm>()?.set(Some(location));
        request.observe::<Confirm>(Interest::Outcome)?;
    }
    Ok(())
}

fn learn<'r>(
    request: Request<'r>,
    ConfirmRule {
        key,
        condition,
        hasher,
    }: &'r ConfirmRule,
    is_accepted: bool,
) -> Option<()> {
    let table = &identity::confirmed(request.cycle(), key)?.table;
    let Ok(Ids::One(id)) = sent_ids(Caller { request, hasher }, key) else {
        return None;
    };
    let clock = nginx::clock();
    let process = nginx::process();
    let end = clock.wall + CONFIRMED_FOR;
    match table.get(id, clock) {
        Some(_) if !is_accepted => {
            table.remove(id, process);
            share(
                request,
                key,
                keyval::KeyvalEntry::removal(id, Confirmation::TOPIC),
            );
        }
        None if !is_accepted => {}
        // A busy credential does not take a lock for each request.
        Some(Entry::Quota { end: known, .. }) if known + SECOND > end => {}
        _ if condition.is_some_and(|variable| !is_true(request.variable(variable))) => {}
        known => {
            let forgotten = known.is_none().then(|| table.usage().forgotten);
            table.put(id, Entry::Quota { count: 1, end }, clock, process);
            share(
                request,
                key,
                keyval::KeyvalEntry::new(id, end + SHARED_LONGER, &Confirmation),
            );
            if forgotten.is_some_and(|before| table.usage().forgotten > before) {
                log::fault(
                    request,
                    None,
                    format_args!(
                        "\"${}\" forgot a confirmed credential; raise its confirm=",
                        key.name
                    ),
                );
            }
        }
    }
    Some(())
}

/// If this fails, the credential's next success tries again.
fn share(request: Request<'_>, key: &Key, entry: keyval::KeyvalEntry) {
    if let Some(keyval_zone) = request.main_conf::<Confirm>().keyvals[key.index].clone() {
        task::spawn(async move {
            _ = keyval_zone
                .update(entry.id, entry.topic, |_| entry.clone())
                .await
        });
    }
}
