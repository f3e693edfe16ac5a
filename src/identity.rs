//! Who a request is from: `limit_id_key`, `limit_id_secret`, and their variables.

pub mod rejections;
mod secret;
mod view;

use crate::memory::{self, Memory, SharedTable};
use crate::nginx::{self, Conf, Context, Cycle, Directive, Feature, ProcessEvent, Request};
use crate::state;
use limit_id_identity::Secret;
use limit_id_policy::{
    admission::KnownAfter,
    config::params::duplicate,
    config::{self, Key, Keying, Keys, Result},
    identify::{Lack, Notes, key_variable},
    report::{Area, ConfirmedReport, Report},
};
use std::collections::BTreeMap;
use std::rc::Rc;

pub struct Identity;

#[derive(Default)]
pub struct Main {
    pub keys: Keys,
    /// The accepted credentials, with their table's size. Both are by the keys' indexes.
    confirmed: Vec<Option<(SharedTable, usize)>>,
    rejections: BTreeMap<usize, rejections::Tables>,
    fixed_secret: Option<Secret>,
    keying: Option<Keying>,
}

impl Feature for Identity {
    type Main = Main;
    type Location = ();
    type Ctx<'r> = Notes<'r>;

    const DIRECTIVES: &'static [Directive<Self>] = &[
        Directive::<Self>(c"limit_id_key", Context::Http, |conf, main, (), words| {
            let key = main.keys.read(conf, words)?;
            if let Some(rejections) = &key.rejections {
                state::declare(conf, &rejections.state)?;
            }
            let mut tables = key.confirmed.iter();
            tables.try_for_each(|table| state::declare(conf, &table.state))
        }),
        Directive::<Self>(
            c"limit_id_secret",
            Context::Http,
            |conf, main, (), words| {
                let earlier = main
                    .fixed_secret
                    .replace(config::secret::read(conf, words)?);
                earlier.map_or(Ok(()), |_| Err(duplicate("limit_id_secret")))
            },
        ),
    ];

    fn link(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        // Not earlier, because `limit_id_secret` and state files may be named on any line.
        let secret = main
            .fixed_secret
            .map_or_else(|| secret::of_this_node(conf), Ok)?;
        let keying = main
            .keying
            .insert(Keying::new(secret, main.fixed_secret.is_none()));
        main.keys.check()?;
        for key in main.keys.iter() {
            let table = key.confirmed.as_ref().map(|wanted| {
                let area = (&*format!("${}", key.name), Area::CONFIRMED);
                memory::share(conf, keying, &key.list_name(), wanted, Some(area))
                    .map(|table| (table, wanted.size))
            });
            main.confirmed
                .push(table.transpose().map_err(|error| error.at(&key.place))?);
        }
        Ok(())
    }

    /// Some modules name their variables only while they merge, so these are defined last.
    fn postconfigure(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        for key in main.keys.iter() {
            let index = key.index;
            conf.define_variable(&key.name, move |request| {
                let Main {
                    keys,
                    keying: Some(keying),
                    ..
                } = request.main_conf::<Self>()
                else {
                    return Ok(None);
                };
                key_variable(request.main(), keys.at(index), &keying.hasher)
            })
            .map_err(|error| error.at(&key.place))?;
        }
        Ok(())
    }

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        rejections::on_process(cycle, event);
    }

    fn report(cycle: Cycle<'_>, report: &mut Report) {
        let main = cycle.main_conf::<Self>();
        let of_key = |key: &Rc<Key>| {
            Some(ConfirmedReport {
                key: format!("${}", key.name),
                usage: confirmed(cycle, key)?.table.usage(),
                rejections: rejections::report(cycle, key),
            })
        };
        report.confirmed = main.keys.iter().filter_map(of_key).collect();
    }
}

impl Main {
    #[inline]
    pub fn confirmed(&self, key: &Key) -> Option<&(SharedTable, usize)> {
        self.confirmed.get(key.index)?.as_ref()
    }

    /// For later features, once the `http` block is read.
    pub fn keying(&self) -> Result<Keying> {
        self.keying
            .clone()
            .ok_or_else(|| "limit_id: the secret is needed before it is known".into())
    }
}

/// The credentials of a key with `confirm=` or `rejections=` that the application has accepted.
#[inline]
pub fn confirmed<'c>(cycle: Cycle<'c>, key: &Key) -> Option<&'c Memory<'c>> {
    cycle.main_conf::<Identity>().confirmed(key)?.0.get(cycle)
}

/// One of the module's variables may lack its value. Tells the limit or the `set` that is reading it.
pub fn note_empty(request: Request<'_>, known_after: KnownAfter) {
    let admission = request.admission();
    if let Some(admission) = admission {
        admission.note_empty_variable(known_after);
    }
    if matches!(known_after, KnownAfter::Response)
        || admission.is_none_or(|it| it.summary().is_none())
    {
        nginx::note_lack(Lack::Later);
    }
}
