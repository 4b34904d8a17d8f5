//! `explain`: what a finding's code means.

use quorate_model::base::catalogue;
use quorate_model::base::catalogue::Entry;
use serde_json::json;

use crate::output::outcome::{Outcome, Report, Status, Stop};

const WIDTH: usize = 80;

pub fn run(code: Option<&str>, report: &mut Report) -> Outcome {
    let Some(code) = code else { return list(report) };
    let entry = catalogue::look_up(code).map_err(Stop::Input)?;
    let Entry { code, topic, meaning, fix, why_not_waivable, .. } = entry;
    let waiving = match why_not_waivable {
        Some(why) => Some(format!("It cannot be waived: {why}.")),
        None if entry.is_fault => None,
        None => {
            Some(format!("To accept it, pass `--waive {code}`, or list it under `waive` in the file or on a host."))
        }
    };
    report.say(format!("{code} ({topic})"));
    for paragraph in meaning.split("\n\n").chain([format!("Fix: {fix}").as_str()]).chain(waiving.as_deref()) {
        report.say(format!("\n{}", filled(paragraph, "")));
    }
    report.document = Some(json!(entry));
    Ok(Status::Done)
}

fn list(report: &mut Report) -> Outcome {
    for topic in catalogue::entries().chunk_by(|one, next| one.topic == next.topic) {
        let codes: Vec<&str> = topic.iter().map(|entry| entry.code).collect();
        report.say(format!("{}\n{}\n", topic[0].topic, filled(&codes.join(", "), "  ")));
    }
    report.say("More: quorate explain CODE");
    report.document = Some(json!({"codes": catalogue::entries()}));
    Ok(Status::Done)
}

fn filled(paragraph: &str, indent: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in paragraph.split(' ') {
        match lines.last_mut().filter(|line| line.chars().count() + word.chars().count() < WIDTH) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(format!("{indent}{word}")),
        }
    }
    lines.join("\n")
}
