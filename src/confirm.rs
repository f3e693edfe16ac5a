//! Learning from the application's answers which credentials are real: for `confirm=` where
//! `limit_id_confirm` stands, and for `rejections=` wherever a limit counts the key.

use crate::identity::rejections::{self, Counted};
use crate::identity::{self, Identity};
use crate::nginx::{
    self, Conf, Contact, Context, Directive, Feature, Flow, Interest, Level, Outcome, Phase,
    Request, Responder, ResponseEvent,
};
use crate::store::Stores;
use crate::{keyval, log};
use limit_id_identity::Hasher;
use limit_id_limiter::{
    clock::{DAY, MINUTE, SECOND},
    table::Entry,
};
use limit_id_policy::{
    admission::{Arrival, presented},
    config::params::Params,
    config::{Error, Host, Key, Place, Result, Variable, variable_name},
    identify::{Caller, Ids, is_true, sent_ids},
};
use std::cell::Cell;
use std::rc::Rc;

const CONFIRMED_FOR: u64 = DAY;
/// A full list forgets the credential that was seen least, up to so many times.
const MOST_SIGHTINGS: u64 = 100;

pub struct Confirm;

#[derive(Default)]
pub struct Main {
    /// Of the keys that some location confirms.
    names: Vec<String>,
}

#[derive(Default)]
pub struct Location {
    /// Each with its key as it is written.
    lines: Vec<(String, Option<Variable>, Place)>,
    rules: Vec<ConfirmRule>,
    /// An error page elsewhere must not accept what `auth_request` has denied here.
    watches_denial: bool,
}

impl Location {
    /// Whether `limit_id_confirm` is written in it.
    pub fn confirms(&self) -> bool {
        !self.lines.is_empty()
    }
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

    fn link(conf: &mut Conf<'_>, Main { names }: &mut Main) -> Result<()> {
        let identity = conf.main_conf::<Identity>();
        let keying = identity.keying()?;
        let keys: Vec<_> = identity.keys.iter().cloned().collect();
        for key in &keys {
            let table = conf.main_conf::<Identity>().confirmed(key).cloned();
            if let Some((name, table)) = key.store.as_deref().zip(table) {
                let store = conf.main_conf::<Stores>().find(name);
                store
                    .and_then(|store| keyval::add_confirmed(conf, &keying, key, store, table))
                    .map_err(|error| error.at(&key.place))?;
            }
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
    ) -> Result<()> {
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
        let learns = |key: &Rc<Key>| key.confirmed.is_some() || key.rejections.is_some();
        inner.watches_denial = identity.keys.iter().any(learns) && conf.has_auth_request();
        if inner.watches_denial {
            conf.add_handler(Phase::Preaccess, enter);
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
        let outcome = match event {
            ResponseEvent::Head => {
                // A stream may stay open for hours before its status comes.
                if request.awaits_grpc_status() {
                    presented(request).for_each(|sent| sent.end_trial(request));
                }
                return;
            }
            ResponseEvent::Outcome(it) if request.source() != Responder::Refusal => {
                Some(with_later_rejection(request, it))
            }
            // The limits of an error page may refuse what the application has already answered.
            ResponseEvent::Outcome(_) if request.is_error_page() => {
                request.outcome_before_error_page()
            }
            _ => None,
        };
        let is_accepted = outcome.and_then(|outcome| is_accepted(request, outcome));
        for sent in presented(request) {
            if sent.conclude(request, outcome.map(|it| it.status)) {
                rejections::count(request.cycle(), sent.key, Counted::Rejection);
            }
            // A fallback page says 200 to anyone. An application that was handed the request does not.
            let is_page = || match request.arrival() {
                // `recursive_error_pages` hides that it is a page.
                Arrival::Direct => request.has_failed_upstream(),
                Arrival::HandedOn => !matches!(request.last_contact(), Contact::Answered(200..300)),
                Arrival::ErrorPage | Arrival::AfterResponse => true,
            };
            if let (Some(is_accepted), Ids::One(id)) = (is_accepted, sent.ids)
                && !(is_accepted && is_page())
            {
                learn(request, sent.key, id, is_accepted, None);
            }
        }
        let entered = request.ctx::<Self>().and_then(Cell::get);
        let Some((entered, is_accepted)) = entered.zip(is_accepted) else {
            return;
        };
        // Only where the answer was made.
        let location = match is_accepted {
            true if request.is_error_page() || request.has_failed_upstream() => return,
            true => request.loc_conf::<Self>(),
            false => entered,
        };
        for rule in &location.rules {
            let hasher = &*rule.hasher;
            if let Ok(Ids::One(id)) = sent_ids(Caller { request, hasher }, &rule.key) {
                learn(request, &rule.key, id, is_accepted, rule.condition);
            }
        }
    }
}

/// An upstream that has handed the request on with an error leaves the credential to the next.
#[inline]
fn with_later_rejection(request: Request<'_>, outcome: Outcome) -> Outcome {
    if outcome.status >= 300
        && outcome.status != 401
        && request.source() == Responder::Application
        && request.arrival() != Arrival::ErrorPage
        && let status @ (401 | 403) = request.last_status()
    {
        return Outcome { status, ..outcome };
    }
    outcome
}

/// `None` if the answer tells nothing of the credential as it is now.
#[inline]
fn is_accepted(request: Request<'_>, outcome: Outcome) -> Option<bool> {
    if request.source() != Responder::Application || outcome.is_cached || request.is_options() {
        return None;
    }
    match outcome.status {
        200..300 => Some(true),
        401 => Some(false),
        _ => None,
    }
}

fn read(
    conf: &mut Conf<'_>,
    main: &mut Main,
    location: &mut Location,
    words: &[&str],
) -> Result<()> {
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
    if location.watches_denial {
        request.observe::<Confirm>(Interest::Outcome)?;
    }
    Ok(())
}

fn learn(
    request: Request<'_>,
    key: &Key,
    id: u64,
    is_accepted: bool,
    condition: Option<Variable>,
) -> Option<()> {
    let table = &identity::confirmed(request.cycle(), key)?.table;
    let clock = nginx::clock();
    let process = nginx::process();
    let end = clock.wall + CONFIRMED_FOR;
    // A store that has missed one write should soon get the next.
    let renewed_after = if key.store.is_some() { SECOND } else { MINUTE };
    let is_recent = |known| known + renewed_after > end;
    let stored = || keyval::confirmed(request.cycle(), key);
    match table.get(id, clock) {
        known if !is_accepted => {
            // First, so that no copy from the store brings it back.
            if let Some(stored) = stored() {
                stored.revoke(id, end, known.is_some());
            }
            if known.is_some() {
                table.remove(id, process);
            }
        }
        // A busy credential does not take a lock for each request.
        Some(Entry::Quota {
            count: 2..,
            end: known,
        }) if is_recent(known) => {}
        _ if condition.is_some_and(|variable| !is_true(request.variable(variable))) => {}
        Some(Entry::Quota { count, end: known }) => {
            // On a route that answers anyone, invented tokens must not push real ones out.
            let count = MOST_SIGHTINGS.min(count + 1);
            let end = if is_recent(known) { known } else { end };
            table.put(id, Entry::Quota { count, end }, clock, process);
            if let Some(stored) = stored().filter(|_| !is_recent(known)) {
                stored.confirm(id, end);
            }
        }
        _ => {
            // Under `rejections=`, a forgotten one is only tried again.
            let forgotten = key.confirmed.is_some().then(|| table.usage().forgotten);
            table.set_mark(id, (1, end), clock.wall, process);
            if let Some(stored) = stored() {
                stored.confirm(id, end);
            }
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
