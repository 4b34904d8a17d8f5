//! `import kubespray`, and the account of an inventory's variables that other commands give too.

use quorate_model::base::{Code, Finding, Severity};
use std::path::Path;

use quorate_model::spec;
use quorate_planner::resolve::validate;

use crate::input::options::{Format, Options};
use crate::input::source;
use crate::input::source::Source;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::{note, printable};

pub fn run(path: &Path, options: &Options, report: &mut Report) -> Outcome {
    let mut source = source::load(&Options { inventory: Some(path.to_owned()), ..options.clone() })?;
    // It is unset only for a network that Quorate does not have, which the default must not replace.
    source.loaded.spec.network.plugin.get_or_insert(spec::Plugin::None);
    report.waivers.add_from(&source.loaded.spec);
    account_for(&source, report);
    report.add(validate::findings(&source.loaded));
    // The file is what its owner needs to mend these, and `apply` refuses them.
    let is_for_apply = |finding: &Finding| {
        [Code::VersionUnsupported, Code::EtcdVersionUnsafe].contains(&finding.code)
            || source.about_hosts.contains(finding)
    };
    report
        .findings
        .iter_mut()
        .filter(|finding| is_for_apply(finding))
        .for_each(|finding| finding.severity = Severity::Warning);
    report.gate()?;
    // An inventory's limits are wider than the file's.
    let text = spec::to_yaml(&source.loaded.spec, false);
    spec::parse("the imported file", text.as_bytes()).map_err(Stop::input)?;
    match options.output {
        Format::Text => report.text = text,
        Format::Json => report.document = Some(spec::to_json(&source.loaded.spec)),
    }
    Ok(Status::Done)
}

pub fn account_for(source: &Source, report: &mut Report) {
    report.add(source.findings.iter().cloned());
    if let Some(variables) = &source.variables {
        note(&printable(&variables.iter().map(|variable| format!("{variable}\n")).collect::<String>()));
        report.json.variables = Some(variables.clone());
    }
}
