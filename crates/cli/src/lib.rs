//! The `limit-id` command: a [`site`]'s limits, and a [`log`] to [`replay`] through them.

mod arguments;
mod explain;
mod gaps;
mod log;
mod replay;
mod report;
mod request;
mod route;
mod site;
mod sources;
mod suggest;
mod words;

pub use arguments::Arguments;
pub use words::harmless_lines;

use arguments::{Command, Input, Replaying};
use clap::CommandFactory;
use limit_id_limiter::stats::Status;
use log::Logs;
use replay::{Replay, Replayed};
use report::{Change, Report};
use serde_json::json;
use site::Site;
use std::collections::VecDeque;
use std::io::Write;
use std::process::ExitCode;
use words::{date, harmless};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

pub fn run(command: Command, output: &mut impl Write) -> Result<ExitCode> {
    let text = match command {
        Command::Replay(arguments) => return replay(&arguments, output),
        Command::Suggest(input) => suggest(&input)?,
        Command::Explain { conf, url } => {
            let site = Site::read(&conf)?;
            harmless_lines(&match url {
                Some(url) => explain::of_url(site, &url)?,
                None => explain::all(site),
            })
        }
        Command::Completions { shell } => {
            let mut text = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "limit-id", &mut text);
            String::from_utf8(text)?
        }
        Command::Man => man_page()?,
    };
    Ok(output
        .write_all(text.as_bytes())
        .map(|()| ExitCode::SUCCESS)?)
}

/// One page, with the options of every subcommand.
fn man_page() -> Result<String> {
    let mut page = Vec::new();
    clap_mangen::Man::new(Arguments::command().disable_help_subcommand(true)).render(&mut page)?;
    for command in Arguments::command()
        .get_subcommands()
        .filter(|it| it.get_arguments().count() > 1)
    {
        let mut options = Vec::new();
        let heading = format!(".SH \"OPTIONS OF {}\"", command.get_name().to_uppercase());
        clap_mangen::Man::new(command.clone()).render_options_section(&mut options)?;
        page.extend(
            String::from_utf8(options)?
                .replace(".SH OPTIONS", &heading)
                .bytes(),
        );
    }
    Ok(String::from_utf8(page)?)
}

fn suggest(input: &Input) -> Result<String> {
    let site = Site::read(&input.conf)?;
    let mut logs = Logs::open(&input.logs, &[site], input.format.as_deref(), input.longest)?;
    let mut replay = Replay::new(site, logs.format, input.server.as_deref(), true)?;
    logs.each(|record| {
        replay.add(record, false);
        replay.verdicts.clear();
        Ok(())
    })?;
    replay.finish();
    let notes = report::notes(&logs, &[&replay]);
    Ok(if input.json {
        format!(
            "{:#}\n",
            json!({"suggestions": suggest::to_json(&replay), "notes": report::notes_json(&notes)})
        )
    } else {
        harmless_lines(&suggest::to_text(&replay))
            + &report::notes_text(&notes)
                .lines()
                .map(|line| format!("# {line}").trim_end().to_owned() + "\n")
                .collect::<String>()
    })
}

/// A request's time and path, and its verdict from each replay that has come to one.
#[derive(Default)]
struct Row(u64, Vec<u8>, [Option<Replayed>; 2]);

fn replay(
    Replaying {
        input,
        each,
        against,
        fail_above,
        top,
    }: &Replaying,
    output: &mut impl Write,
) -> Result<ExitCode> {
    let sites = [&input.conf]
        .into_iter()
        .chain(against)
        .map(|path| Site::read(path))
        .collect::<Result<Vec<_>>>()?;
    let mut logs = Logs::open(&input.logs, &sites, input.format.as_deref(), input.longest)?;
    let mut replays = sites
        .iter()
        .map(|site| Replay::new(site, logs.format, input.server.as_deref(), false))
        .collect::<Result<Vec<_>>>()?;
    let (mut rows, mut first, mut change) = (VecDeque::<Row>::new(), 0, Change::default());
    // Verdicts come in any order, and rows leave in the log's.
    let mut collect = |replays: &mut [Replay], new: Option<(u64, Row)>| -> Result<()> {
        if !each && against.is_none() {
            replays[0].verdicts.clear();
            return Ok(());
        }
        if let Some((number, row)) = new {
            rows.resize_with(rows.len().max((number - first) as usize + 1), Row::default);
            rows[(number - first) as usize] = row;
        }
        for (side, replay) in replays.iter_mut().enumerate() {
            replay.verdicts.drain(..).for_each(|(number, verdict)| {
                rows[(number - first) as usize].2[side] = Some(verdict)
            });
        }
        while rows
            .front()
            .is_some_and(|row| row.2[..replays.len()].iter().all(Option::is_some))
            && let Some(row) = rows.pop_front()
        {
            let [is_refused, was_refused] = row
                .2
                .map(|it| matches!(it, Some(Some((Status::Rejected, _)))));
            change.newly_refused += u64::from(is_refused && !was_refused);
            change.no_longer_refused += u64::from(!is_refused && was_refused);
            first += 1;
            each.then(|| writeln!(output, "{}", row_text(&row, input.json)))
                .transpose()?;
        }
        Ok(())
    };
    logs.each(|record| {
        let path = replays
            .iter_mut()
            .fold(Vec::new(), |_, replay| replay.add(record, *each));
        collect(
            &mut replays,
            Some((record.number, Row(record.end, path, [None; 2]))),
        )
    })?;
    for replay in &mut replays {
        replay.finish();
    }
    collect(&mut replays, None)?;
    let refused = if against.is_some() {
        change.newly_refused
    } else {
        replays[0].counts.of(Status::Rejected)
    };
    let report = Report {
        logs: &logs,
        replay: &replays[0],
        old: replays.get(1).map(|old| (old, change)),
        top: *top,
    };
    match (each, input.json) {
        (true, _) => eprint!(
            "{}",
            report::notes_text(&report::notes(&logs, &replays.iter().collect::<Vec<_>>()))
        ),
        (_, true) => writeln!(output, "{:#}", report.to_json())?,
        _ => write!(output, "{}", harmless_lines(&report.to_text()))?,
    }
    let Some(most) = fail_above.filter(|most| 100.0 * refused as f64 > most * logs.requests as f64)
    else {
        return Ok(ExitCode::SUCCESS);
    };
    output.flush()?;
    eprintln!(
        "limit-id: {} of the requests are {}refused, which is above {most}%",
        words::part(refused, logs.requests),
        against.as_ref().map_or("", |_| "newly ")
    );
    Ok(ExitCode::FAILURE)
}

fn row_text(Row(time, path, verdicts): &Row, is_json: bool) -> String {
    let names = |verdict: Replayed| {
        (
            verdict.map(|(status, _)| status.name()),
            verdict.and_then(|(_, zone)| Some(zone?.name.as_str())),
        )
    };
    let ([new, old], time, path) = (
        verdicts.map(|it| it.map(names)),
        date(*time),
        harmless(path).replace(' ', "%20"),
    );
    if is_json {
        let ((status, zone), before) = (
            new.unwrap_or_default(),
            old.map(|(status, zone)| json!({"status": status, "zone": zone})),
        );
        return json!({"time": time, "path": path, "status": status, "zone": zone, "before": before}).to_string();
    }
    [new, old]
        .into_iter()
        .flatten()
        .fold(format!("{time} {path}"), |line, (status, zone)| {
            format!("{line} {} {}", status.unwrap_or("-"), zone.unwrap_or("-"))
        })
}
