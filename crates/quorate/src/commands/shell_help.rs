//! `completions` and `man-pages`: the command line, described for shells and for `man`.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::commands::cli::Cli;
use crate::output::document::Answer;
use crate::output::outcome::{Outcome, Report, Status, Stop};

pub fn completions(shell: Shell, report: &mut Report) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut for_people(), "quorate", &mut script);
    report.text = String::from_utf8_lossy(&script).into_owned();
    report.json.result = Answer::Completions { script: report.text.clone() };
    Ok(Status::Done)
}

pub fn man_pages(folder: &Path) -> Outcome {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(for_people(), folder));
    written.map_err(|error| Stop::Input(format!("cannot write to {}: {error}", folder.display())))?;
    Ok(Status::Done)
}

/// Without the commands that only hosts run, which completions would offer although they are hidden.
fn for_people() -> clap::Command {
    let whole = Cli::command();
    let shown = whole.get_subcommands().filter(|command| !command.is_hide_set());
    clap::Command::new("quorate")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .after_help(whole.get_after_help().cloned().unwrap_or_default())
        .args(whole.get_arguments().cloned())
        .subcommands(shown.cloned())
        .subcommand_required(true)
}
