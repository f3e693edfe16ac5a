//! `limit_id_confirm`: learning from the application's answers which credentials are real.

use crate::identity::{self, Identity};
use crate::log;
use crate::nginx::{
    self, Conf, Context, Directive, Feature, Flow, Interest, Level, Phase, Request, ResponseEvent, Source,
};
use limit_id_engine::clock::{DAY, SECOND};
use limit_id_engine::identity::Hasher;
use limit_id_engine::table::Entry;
use limit_id_policy::config::params::Params;
use limit_id_policy::config::{Error, Host, Key, Place, Variable, variable_name};
use limit_id_policy::identify::{Caller, Ids, is_true, sent_ids};
use std::cell::Cell;
use std::rc::Rc;

const CONFIRMED_FOR: u64 = DAY;

pub struct Confirm;

#[derive(Default)]
pub struct Location {
    /// Each with its key as it is written.
    lines: Vec<(String, Option<Variable>, Place)>,
    rules: Vec<Rule>,
}

#[derive(Clone)]
struct Rule {
    key: Rc<Key>,
    condition: Option<Variable>,
    hasher: Rc<Hasher>,
}

impl Feature for Confirm {
    /// The names of the keys that some location confirms.
    type Main = Vec<String>;
    type Location = Location;
    /// The location with `limit_id_confirm` that the request entered last.
    type Ctx<'r> = Cell<Option<&'r Location>>;

    const DIRECTIVES: &'static [Directive<Self>] = &[Directive(c"limit_id_confirm", Context::Location, read)];

    fn link(conf: &mut Conf<'_>, names: &mut Vec<String>) -> Result<(), Error> {
        let keys = conf.main_conf::<Identity>().keys.iter();
        for key in keys.filter(|key| key.confirmed.is_some() && !names.contains(&key.name)) {
            let (name, place, fault) =
                (&key.name, &key.place, "has confirm=, but no location has \"limit_id_confirm\" for it");
            conf.log(Level::Warn, format_args!("\"${name}\" {fault}, so it ignores every credential in {place}"));
        }
        Ok(())
    }

    fn merge(conf: &mut Conf<'_>, _: &mut Vec<String>, outer: &Location, inner: &mut Location) -> Result<(), Error> {
        if conf.is_part_of_location() {
            inner.rules = outer.rules.clone();
        }
        let identity = conf.main_conf::<Identity>();
        for (name, condition, place) in &inner.lines {
            let key = identity.keys.named(name).filter(|key| key.confirmed.is_some()).ok_or_else(|| {
                Error::from(format!("\"{name}\" is not a \"limit_id_key\" with confirm=SIZE")).at(place)
            })?;
            inner.rules.push(Rule { key: Rc::clone(key), condition: *condition, hasher: identity.keying()?.hasher });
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
        let ResponseEvent::Outcome(outcome) = event else { return };
        // A replay or a cached answer tells nothing of this credential as it is now.
        let is_telling = request.source() == Source::Application && !outcome.is_cached && !request.is_options();
        let Some(entered) = request.ctx::<Self>().and_then(Cell::get).filter(|_| is_telling) else { return };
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

fn read(conf: &mut Conf<'_>, names: &mut Vec<String>, location: &mut Location, words: &[&str]) -> Result<(), Error> {
    let (&key, words) = words.split_first().ok_or("\"limit_id_confirm\" needs a key's $name")?;
    let mut params = Params::new(words);
    let condition = params.take("if")?.map(|param| param.variable(conf)).transpose()?;
    params.finish("if=$variable")?;
    names.extend(variable_name(key));
    location.lines.push((key.to_owned(), condition, conf.place()));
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

fn learn<'r>(request: Request<'r>, Rule { key, condition, hasher }: &'r Rule, is_accepted: bool) -> Option<()> {
    let table = &identity::confirmed(request.cycle(), key)?.table;
    let Ok(Ids::One(id)) = sent_ids(Caller { request, hasher }, key) else { return None };
    let (clock, process) = (nginx::clock(), nginx::process());
    let end = clock.wall + CONFIRMED_FOR;
    match table.get(id, clock) {
        Some(_) if !is_accepted => table.remove(id, process),
        None if !is_accepted => {}
        // A busy credential does not take a lock for each request.
        Some(Entry::Quota { end: known, .. }) if known + SECOND > end => {}
        _ if condition.is_some_and(|variable| !is_true(request.variable(variable))) => {}
        known => {
            let forgotten = known.is_none().then(|| table.usage().forgotten);
            table.put(id, Entry::Quota { count: 1, end }, clock, process);
            if forgotten.is_some_and(|before| table.usage().forgotten > before) {
                log::fault(
                    request,
                    None,
                    format_args!("\"${}\" forgot a confirmed credential; raise its confirm=", key.name),
                );
            }
        }
    }
    Some(())
}
