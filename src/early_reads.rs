//! Keeps a limit from taking a variable for empty that only lacks its value: one that a `map` has
//! read too early, that `set` has copied, or that `auth_request_set` is still to fill.

use crate::identity::Identity;
use crate::limits::Limits;
use crate::nginx::{Conf, Feature, OutOfMemory, Request, Script, Watcher};
use limit_id_policy::admission::KnownAfter;
use limit_id_policy::config::{Host, Result, Variable};
use limit_id_policy::identify::{self, Lack};

pub struct EarlyReads;

#[derive(Default)]
pub struct Main {
    /// Whether some limit reads a `map` or the like.
    reads_maps: bool,
    /// By `auth_request_set`, in any block.
    pub filled_by_auth: Vec<Variable>,
    scripts: Vec<Script>,
}

impl Feature for EarlyReads {
    type Main = Main;
    type Location = ();
    type Ctx<'r> = ();

    fn merge(conf: &mut Conf<'_>, main: &mut Main, (): &(), (): &mut ()) -> Result<()> {
        let block = &conf.loc_conf::<Limits>().block;
        for variable in &block.auth_variables {
            if !main.filled_by_auth.contains(variable) {
                main.filled_by_auth.push(*variable);
            }
        }
        let mut variables = block.limits().flat_map(|limit| limit.variables());
        main.reads_maps = main.reads_maps || variables.any(|it| conf.is_derived(it));
        main.scripts.extend(conf.script_of_block());
        Ok(())
    }

    fn postconfigure(conf: &mut Conf<'_>, main: &mut Main) -> Result<()> {
        let scripts = std::mem::take(&mut main.scripts);
        if main.reads_maps {
            conf.refresh_early_maps()?;
            conf.watch_copies::<Self>(&scripts, &main.filled_by_auth)?;
        }
        Ok(())
    }
}

impl Watcher for EarlyReads {
    fn on_stand_in(
        request: Request<'_>,
        variable: Variable,
        text: *const [u8],
        lack: Lack,
    ) -> Result<(), OutOfMemory> {
        let request = request.main();
        identify::EarlyReads::of(request)?.note(request, variable, text, lack)
    }

    fn on_read(request: Request<'_>, variable: Variable, text: *const [u8]) -> Option<Lack> {
        let request = request.main();
        let reads = identify::EarlyReads::of(request).ok()?;
        let lack = reads.lack_of(variable, text)?;
        let filled_here = &request.loc_conf::<Limits>().block.auth_variables;
        match lack {
            Lack::Unfilled(variable) => reads.note_unfilled(variable),
            Lack::CopyOfUnfilled(original) if !filled_here.contains(&original) => {}
            Lack::CopyOfUnfilled(_) | Lack::Later => {
                if let Some(admission) = request.admission() {
                    admission.note_empty_variable(KnownAfter::Response);
                }
            }
            Lack::Required(index) => {
                let key = request.main_conf::<Identity>().keys.at(index);
                identify::note_missing(request, key).ok()?;
            }
        }
        Some(lack)
    }
}
