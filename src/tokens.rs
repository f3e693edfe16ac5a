//! `limit_id_jwt`: the claims of a verified token as variables, and why a token did not verify.

mod fetch;
mod remote;

use crate::identity::Identity;
use crate::log;
use crate::nginx::{
    self, Conf, Context, Cycle, Directive, Feature, Level, OutOfMemory, ProcessEvent, Request,
    Shared,
};
use limit_id_identity::{
    Class, Hasher,
    jwt::{Issuer, Rejection, TokenError, Verifier},
};
use limit_id_limiter::{
    clock::{MINUTE, SECOND},
    lock::Word,
};
use limit_id_policy::{
    config::jwt::JwtDirective,
    config::{Host, Result, Variable},
    identify::Failure,
    report::{Report, TokenReport},
};
use remote::Remote;
use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

const PREFIX: &str = "limit_id_jwt_";
const TICK_MILLISECONDS: u64 = 50;
/// For the fetch that an unknown key id causes.
const LONGEST_WAIT: u64 = 2 * SECOND;

pub struct Tokens;

#[derive(Default)]
pub struct Main {
    lines: Vec<JwtDirective>,
    remotes: Vec<Remote>,
    issuers: Rc<[Issuer]>,
    /// In the order of their first lines.
    places: Vec<TokenSource>,
    /// By [`TokenError`].
    errors: Option<Shared<[Word]>>,
    quiet_until: [Cell<u64>; TokenError::NAMES.len()],
    /// The claims, and the variables that may be made of one.
    readers: Vec<Variable>,
}

/// What has become of a request's token, unless it verified at once.
#[derive(Clone, Copy, Default)]
pub enum Verification {
    #[default]
    Open,
    /// Its key id is unknown to this line's issuer, whose keys are being fetched.
    AwaitsKeys {
        line: usize,
        until: u64,
    },
    /// That wait is over, and it has one more try.
    Reopened,
    Failed(TokenError),
}

impl Verification {
    fn of(request: Request<'_>) -> Self {
        request.ctx::<Tokens>().map_or(Self::Open, Cell::get)
    }

    fn error(self) -> Option<TokenError> {
        match self {
            Self::Open | Self::Reopened => None,
            Self::AwaitsKeys { .. } => Some(TokenError::UnknownKey),
            Self::Failed(error) => Some(error),
        }
    }
}

/// Where a request may have a token.
struct TokenSource {
    /// `None` for the Authorization header.
    variable: Option<Variable>,
    verifier: Verifier,
    hasher: Rc<Hasher>,
}

impl Feature for Tokens {
    type Main = Main;
    type Location = ();
    type Ctx<'r> = Cell<Verification>;

    const DIRECTIVES: &'static [Directive<Self>] = &[Directive::<Self>(
        c"limit_id_jwt",
        Context::Http,
        |conf, main, (), words| {
            let line = JwtDirective::read(conf, words, main.lines.first())?;
            for warning in &line.warnings {
                conf.log(Level::Warn, format_args!("{warning} in {}", conf.place()))
            }
            remote::add(conf, &mut main.remotes, &line, main.lines.len())?;
            main.lines.push(line);
            Ok(())
        },
    )];

    fn link(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        let keying = conf.main_conf::<Identity>().keying()?;
        main.remotes
            .iter()
            .try_for_each(|remote| remote.keep(conf, &keying))
    }

    /// Some modules name their variables only while they merge, so these are defined last.
    fn postconfigure(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        conf.define_variable("limit_id_token_error", |request| {
            Ok(error_of(request).map(|error| error.name().as_bytes()))
        })?;
        let mut names: Vec<String> = conf
            .used_variables()
            .into_iter()
            .filter(|name| name.starts_with(PREFIX))
            .collect();
        if main.lines.is_empty() {
            return names.first().map_or(Ok(()), |first| {
                Err(format!("\"${first}\" needs a \"limit_id_jwt\" directive").into())
            });
        }
        main.readers = (conf.used_variables().iter().enumerate())
            .filter(|&(index, name)| name.starts_with(PREFIX) || conf.is_derived(Variable(index)))
            .map(|(index, _)| Variable(index))
            .collect();
        let subject = format!("{PREFIX}sub");
        names.retain(|name| *name != subject);
        names.insert(0, subject);
        for (index, name) in names.iter().enumerate() {
            conf.define_unlisted_variable(name, move |request| {
                read(request, index, |_, claim| {
                    claim.map(|text| copy(request, text))
                })
                .flatten()
                .transpose()
            })?;
        }
        conf.define_variables_with_prefix(PREFIX, unnamed_claim)?;
        conf.need_tick();
        main.errors = Some(conf.share_words("limit_id:token-errors:v1", conf.min_zone_size())?);
        main.link(
            conf.main_conf::<Identity>().keying()?.hasher,
            names
                .iter()
                .map(|name| name[PREFIX.len()..].to_owned())
                .collect(),
        );
        Ok(())
    }

    fn on_process(cycle: Cycle<'_>, event: ProcessEvent) {
        let main = cycle.main_conf::<Self>();
        match event {
            ProcessEvent::MasterStart => {
                for remote in &main.remotes {
                    remote.make_due(cycle);
                }
            }
            ProcessEvent::WorkerStart if !main.remotes.is_empty() => {
                tick(cycle);
                nginx::every(TICK_MILLISECONDS, tick);
            }
            ProcessEvent::WorkerStop => {
                for remote in &main.remotes {
                    remote.give_up(cycle);
                }
            }
            _ => {}
        }
    }

    fn report(cycle: Cycle<'_>, report: &mut Report) {
        let main = cycle.main_conf::<Self>();
        report.tokens = main
            .errors
            .as_ref()
            .and_then(|errors| errors.get(cycle))
            .map(|counts| TokenReport {
                errors: TokenError::NAMES
                    .into_iter()
                    .zip(counts.iter().map(|count| count.load(Relaxed)))
                    .collect(),
                key_sets: main
                    .remotes
                    .iter()
                    .filter_map(|remote| remote.report(cycle))
                    .collect(),
            });
    }
}

impl Main {
    /// While blocks are merged.
    pub fn is_used(&self) -> bool {
        !self.lines.is_empty()
    }

    /// Those that have keys for the issuer of this line.
    fn remotes_of(&self, line: usize) -> impl Iterator<Item = &Remote> {
        let is_same = move |&it: &usize| self.issuers[it].name == self.issuers[line].name;
        let remotes = self.remotes.iter();
        remotes.filter(move |remote| remote.lines.iter().any(is_same))
    }

    fn link(&mut self, hasher: Rc<Hasher>, wanted: Rc<[String]>) {
        let variables: Vec<_> = self.lines.iter().map(|line| line.token).collect();
        self.issuers = self.lines.drain(..).map(|line| line.issuer).collect();
        for &variable in &variables {
            if self.places.iter().all(|place| place.variable != variable) {
                let own = (0..variables.len())
                    .filter(|&index| variables[index] == variable)
                    .collect();
                let verifier = Verifier::new(Rc::clone(&self.issuers), own, Rc::clone(&wanted));
                self.places.push(TokenSource {
                    variable,
                    verifier,
                    hasher: Rc::clone(&hasher),
                });
            }
        }
    }
}

/// Keys change only here. nginx reads a variable twice, for its length and its bytes, and they must
/// agree.
fn tick(cycle: Cycle<'_>) {
    let main = cycle.main_conf::<Tokens>();
    for remote in &main.remotes {
        if let Some(keys) = remote.tend(cycle) {
            for &line in &remote.lines {
                main.issuers[line].keys.replace(Some(Rc::clone(&keys)));
            }
            for place in &main.places {
                place.verifier.forget_tokens();
            }
        }
    }
}

impl TokenSource {
    /// The token's id and text. The scheme stays on, so that a cached token needs no parsing.
    #[inline]
    fn token<'r>(&self, request: Request<'r>) -> Option<(u64, &'r [u8])> {
        let written = self.variable.map_or_else(
            || request.main().authorization(),
            |it| Some(request.main().variable(it)),
        )?;
        (!written.is_empty()).then(|| (self.hasher.hash(Class::Sent, written), written))
    }
}

#[inline]
fn copy<'r>(request: Request<'r>, text: &str) -> Result<&'r [u8], OutOfMemory> {
    Ok(request.pool().copy(text.as_bytes())?)
}

/// Gives `use_token` the first token that verifies, and its `index`th wanted claim.
#[inline]
fn read<'r, R>(
    request: Request<'r>,
    index: usize,
    use_token: impl Fn(&'r [u8], Option<&str>) -> R,
) -> Option<R> {
    if Verification::of(request).error().is_some() {
        return None;
    }
    let mut closest = None;
    for place in &request.main_conf::<Tokens>().places {
        let Some(token) = place.token(request) else {
            continue;
        };
        match place
            .verifier
            .claim(token, index, nginx::clock().wall, |claim| {
                use_token(token.1, claim)
            }) {
            Ok(result) => return Some(result),
            Err(rejection) => closest = closest.max(meant_as_token(request, place, rejection)),
        }
    }
    if let Some(rejection) = closest {
        note(request, rejection);
    }
    None
}

/// A password or a signature is no broken token.
#[cold]
fn meant_as_token(
    request: Request<'_>,
    place: &TokenSource,
    rejection: Rejection,
) -> Option<Rejection> {
    let is_bearer = |header: &[u8]| {
        header
            .get(..6)
            .is_some_and(|scheme| scheme.eq_ignore_ascii_case(b"bearer"))
    };
    let is_meant =
        place.variable.is_some() || request.main().authorization().is_some_and(is_bearer);
    (is_meant || rejection.0 != TokenError::Malformed).then_some(rejection)
}

#[cold]
fn note(request: Request<'_>, (error, line): Rejection) -> Option<()> {
    let main = request.main_conf::<Tokens>();
    let now = nginx::clock().steady;
    let verification = request.ctx_or_new::<Tokens>().ok()?;
    if let Verification::Reopened = verification.replace(Verification::Failed(error)) {
        // Its first try was counted.
        return Some(());
    }
    main.errors
        .as_ref()?
        .get(request.cycle())?
        .get(error as usize)?
        .fetch_add(1, Relaxed);
    if error == TokenError::UnknownKey {
        for remote in main.remotes_of(line) {
            remote.look_for_new_keys(request.cycle());
            if remote.may_bring_keys(request.cycle()) {
                let until = now + LONGEST_WAIT;
                verification.set(Verification::AwaitsKeys { line, until });
            }
        }
    }
    if now >= main.quiet_until[error as usize].get() {
        main.quiet_until[error as usize].set(now + MINUTE);
        log::fault(
            request,
            None,
            format_args!(
                "a token did not verify: {}; logged once a minute",
                error.name()
            ),
        );
    }
    Some(())
}

/// For a name that only a script or an SSI command has.
fn unnamed_claim<'r>(request: Request<'r>, name: &[u8]) -> Result<Option<&'r [u8]>, OutOfMemory> {
    let name = String::from_utf8_lossy(name.get(PREFIX.len()..).unwrap_or_default());
    let claim = |token, subject: Option<&str>| {
        if name == "sub" {
            subject.map(str::to_owned)
        } else {
            Verifier::unwanted_claim(token, &name)
        }
    };
    read(request, 0, claim)
        .flatten()
        .map(|text| copy(request, &text))
        .transpose()
}

fn error_of(request: Request<'_>) -> Option<TokenError> {
    read(request, 0, |_, _| ());
    Verification::of(request).error()
}

/// For a text that an operator has pasted. Nothing is counted or logged. `None` if it is no token.
pub fn check(cycle: Cycle<'_>, text: &[u8]) -> Option<Result<(), TokenError>> {
    let mut closest = None;
    for place in &cycle.main_conf::<Tokens>().places {
        let token = (place.hasher.hash(Class::Sent, text), text);
        match place.verifier.claim(token, 0, nginx::clock().wall, |_| ()) {
            Ok(()) => return Some(Ok(())),
            Err((error, _)) => closest = closest.max(Some(error)),
        }
    }
    closest
        .filter(|&error| error != TokenError::Malformed)
        .map(Err)
}

/// What a variable of this name has for a token that verifies. `None` if it is no claim's.
pub fn claim_in(token: &[u8], variable: &str) -> Option<String> {
    Some(Verifier::unwanted_claim(token, variable.strip_prefix(PREFIX)?).unwrap_or_default())
}

/// Whether the request's token was read, and did not verify.
pub fn has_failed(request: Request<'_>) -> bool {
    Verification::of(request).error().is_some()
}

/// Why these variables are empty, if the request's token is the cause.
pub fn why_empty<'r>(request: Request<'r>, variables: &[Variable]) -> Option<Failure<'r>> {
    let readers = &request.main_conf::<Tokens>().readers;
    match Verification::of(request).error()? {
        _ if !variables.iter().any(|it| readers.contains(it)) => None,
        TokenError::NoKeys => Some(Failure::NoKeys),
        _ => Some(Failure::InvalidToken),
    }
}

/// Whether the request's token was read, and its key is being fetched.
#[inline]
pub fn awaits_keys(request: Request<'_>) -> bool {
    matches!(Verification::of(request), Verification::AwaitsKeys { .. })
}

/// The milliseconds after which to ask again. `None` ends the wait, and has the token verified anew.
pub fn wait_for_keys(request: Request<'_>) -> Option<u64> {
    let verification = request.ctx::<Tokens>()?;
    let Verification::AwaitsKeys { line, until } = verification.get() else {
        return None;
    };
    let left = until.saturating_sub(nginx::clock().steady);
    let mut remotes = request.main_conf::<Tokens>().remotes_of(line);
    if left > 0 && remotes.any(|remote| remote.may_bring_keys(request.cycle())) {
        return Some(left.min(TICK_MILLISECONDS));
    }
    verification.set(Verification::Reopened);
    None
}

/// Whether the request has a token that is still to be verified, while this worker meets bad ones.
pub fn has_suspect_token(request: Request<'_>) -> bool {
    request.main_conf::<Tokens>().places.iter().any(|place| {
        place.verifier.has_just_met_bad_token(nginx::clock().wall)
            && place
                .token(request)
                .is_some_and(|(id, _)| !place.verifier.is_known(id))
    })
}
