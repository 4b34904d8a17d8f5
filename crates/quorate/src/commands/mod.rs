//! One file a command. Results go to standard output, and all else to standard error.

mod adopt;
mod apply;
mod audit;
mod backup;
mod bundle;
mod certs;
pub mod cli;
mod doctor;
mod explain;
mod import;
mod init;
pub mod kubeconfig_file;
mod logs;
mod maintain;
#[cfg(target_os = "linux")]
pub mod on_host;
mod one_host;
mod plan;
mod read;
mod recover;
mod remove;
mod rescue;
mod reset;
mod restore;
mod rotate;
mod shell_help;
mod status;
mod stored;
mod verify;

use self::cli::{Backup, Backups};
use std::mem::take;
use std::process::ExitCode;

use quorate_model::base::merged;
use quorate_planner::check::half_installed;
use serde_json::json;

use crate::commands::cli::{Cli, Command, Doctor, Import, Logs};
use crate::input::options::{Format, Options};
use crate::input::source;
use crate::input::source::Source;
use crate::output;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::style::Style;
use crate::output::{findings, printable};
use crate::workflow::Job;

pub async fn run(cli: Cli) -> ExitCode {
    let mut report = Report::default();
    let findings_are_result = matches!(cli.command, Command::Check { .. } | Command::Plan { .. });
    let outcome = dispatch(cli.command, &cli.options, &mut report).await;
    let timings = cli.options.timings.then(|| report.conclude_timings());
    let status = conclude(outcome, report, cli.options.output, findings_are_result);
    output::note(&timings.unwrap_or_default());
    ExitCode::from(status as u8)
}

async fn dispatch(command: Command, options: &Options, report: &mut Report) -> Outcome {
    if matches!(
        command,
        Command::Plan { .. }
            | Command::Apply { .. }
            | Command::Remove { .. }
            | Command::Reset(_)
            | Command::Recover { .. }
            | Command::Certs { action: Some(_) }
            | Command::Restore(_)
            | Command::Reboot(_)
            | Command::Drain { .. }
            | Command::Uncordon(_)
            | Command::Defrag
    ) {
        report.json.steps = Some(Vec::new());
    }
    let is_diagnosis =
        matches!(command, Command::Status { .. } | Command::Doctor(_) | Command::Audit { .. } | Command::Logs(_));
    for waiver in options.waivers() {
        match waiver {
            Ok(waiver) => report.waivers.add(&[waiver]),
            Err(fault) if is_diagnosis => report.add([source::ignored(&fault)]),
            Err(fault) => return Err(Stop::Input(fault)),
        }
    }
    if matches!(command, Command::Status { watch: true } | Command::Logs(Logs { follow: true, .. }))
        && options.output == Format::Json
    {
        return Err(Stop::input("--output json prints one document, so it does not go with --watch or --follow"));
    }
    let source = match &command {
        Command::Import(Import::Kubespray { path }) => return import::run(path, options, report),
        Command::Adopt { host } => return adopt::run(host, options, report).await,
        Command::Explain { code } => return explain::run(code.as_deref(), report),
        Command::Recover { host: Some(host), confirm } => return rescue::run(host, confirm, options, report).await,
        Command::Schema { report: of_report } => return read::schema(*of_report, report),
        Command::Completions { shell } => return shell_help::completions(*shell, report),
        Command::ManPages { folder } => return shell_help::man_pages(folder),
        Command::Init(init) => return init::run(init, options, report).await,
        Command::Doctor(doctor @ Doctor { host: Some(host), .. }) if !one_host::is_in_a_file(host, options) => {
            return doctor::of_host(host, options, doctor, report).await;
        }
        Command::Audit { host: Some(host) } if !one_host::is_in_a_file(host, options) => {
            return audit::of_host(host, options, report).await;
        }
        Command::Logs(logs) if !one_host::is_in_a_file(&logs.host, options) => {
            return logs::of_host(logs, options, report).await;
        }
        _ if is_diagnosis => {
            let (source, fault) = source::load_to_look(options)?;
            report.add(fault);
            source
        }
        _ => source::load(options)?,
    };
    report.waivers.add_from(&source.loaded.spec);
    if matches!(command, Command::Check { .. } | Command::Plan { .. } | Command::Apply { .. }) {
        import::account_for(&source, report);
    }
    let Source { mut loaded, findings: lacking, .. } = source;
    if let Command::Bundle(bundle) = &command {
        // Where the helpers of other architectures are looked for.
        let directory = &mut loaded.spec.artifacts.directory;
        directory.take_if(|named| !std::path::Path::new(named).is_dir());
        directory.get_or_insert(bundle.folder.to_string_lossy().into_owned());
    }
    let job = Job { options, fleet: source::fleet(options, &loaded.spec)?, loaded, lacking };
    let outcome = match command {
        Command::Check { offline: true, limit } => plan::check_offline(&job, &limit, report),
        Command::Check { offline: false, limit } => plan::check(&job, &limit, report).await,
        Command::Plan { exit_code, out, limit } => plan::plan(&job, exit_code, out.as_deref(), &limit, report).await,
        Command::Apply { plan, pause, limit, confirm } => {
            apply::run(&job, plan.as_deref(), pause, &limit, &confirm, report).await
        }
        Command::Status { watch: false } => status::run(&job, report).await,
        Command::Status { watch: true } => status::watch(&job, report).await,
        Command::Doctor(doctor) => doctor::of_file(&job, &doctor, report).await,
        Command::Kubeconfig(request) => read::kubeconfig(&job, request, report).await,
        Command::Certs { action } => certs::run(&job, action, report).await,
        Command::Backup(Backup { action: Some(Backups::Verify { path, identity }), .. }) => {
            verify::run(&job, &path, identity.as_deref(), report).await
        }
        Command::Backup(Backup { path: Some(path), recipient, .. }) => {
            backup::run(&job, &path, &recipient, report).await
        }
        Command::Audit { .. } => audit::of_file(&job, report).await,
        Command::Restore(request) => restore::run(&job, request, report).await,
        Command::Reboot(request) => maintain::reboot(&job, &request, report).await,
        Command::Drain { nodes, confirm } => maintain::drain(&job, &nodes.names, &confirm, report).await,
        Command::Uncordon(nodes) => maintain::uncordon(&job, &nodes.names, report).await,
        Command::Backup(Backup { action: Some(Backups::List), .. }) => stored::list(&job, report).await,
        Command::Backup(Backup { action: Some(Backups::Fetch { name, out }), .. }) => {
            stored::fetch(&job, &name, out, report).await.map(|_| Status::Done)
        }
        Command::Defrag => maintain::defrag(&job, report).await,
        Command::Logs(logs) => logs::of_file(&job, &logs, report).await,
        Command::Remove { host, confirm } => remove::run(&job, &host, &confirm, report).await,
        Command::Recover { confirm, .. } => recover::run(&job, &confirm, report).await,
        Command::Reset(confirm) => reset::run(&job, &confirm, report).await,
        Command::Bundle(request) => bundle::run(&job, &request, report).await,
        _ => Err(Stop::input("this command takes no cluster")),
    };
    job.fleet.close().await;
    if let Some(inventory) = options.inventory.as_ref().and_then(|path| std::path::absolute(path).ok()) {
        half_installed::name_inventory(&mut report.findings, &inventory.to_string_lossy());
    }
    outcome
}

fn conclude(outcome: Outcome, mut report: Report, format: Format, findings_are_result: bool) -> Status {
    let (status, error) = match outcome {
        Ok(status) => (status, None),
        Err(Stop::Input(message)) => (Status::BadInput, Some(message)),
        Err(Stop::Failed(message)) => (Status::Failed, Some(message)),
        Err(Stop::Refused) => (Status::Refused, None),
    };
    let style = if findings_are_result && format == Format::Text { Style::stdout() } else { Style::stderr() };
    let (mut found, mut closing) = (findings::by_severity(&report.unshown(), style), report.closing_line(status));
    let result = match format {
        Format::Text if findings_are_result => {
            take(&mut found) + &report.screen + &take(&mut closing) + &printable(&report.text)
        }
        Format::Text => report.screen + &printable(&report.text),
        Format::Json => {
            (report.json.findings, report.json.error) = (merged(&report.findings), error.clone());
            printable(&format!("{:#}\n", report.document.unwrap_or_else(|| json!(report.json))))
        }
    };
    output::note(&(found + &closing));
    let written = output::result(&result);
    if let Some(error) = error {
        output::note(&format!("error: {}\n", printable(error.trim_end())));
    }
    match written {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe && status == Status::Done => {
            output::note(&format!("error: cannot write the result: {error}\n"));
            Status::Failed
        }
        _ => status,
    }
}
