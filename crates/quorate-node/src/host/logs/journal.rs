//! A service's journal, with systemd's own lines about starts and exits.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use quorate_model::base::Service;
use quorate_model::base::log::Line;
use quorate_model::rpc::{LogPart, LogStart};
use quorate_shared::command;
use serde::Deserialize;

const FIELDS: &str = "--output-fields=MESSAGE,INVOCATION_ID,_SYSTEMD_INVOCATION_ID";

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "__CURSOR")]
    cursor: String,
    #[serde(rename = "__REALTIME_TIMESTAMP")]
    microseconds: String,
    #[serde(rename = "MESSAGE")]
    message: Option<Message>,
    #[serde(rename = "_SYSTEMD_INVOCATION_ID")]
    own_start: Option<String>,
    /// On systemd's lines about the unit.
    #[serde(rename = "INVOCATION_ID")]
    start: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Message {
    Text(String),
    /// How the journal gives text that holds control characters, or is not UTF-8.
    Bytes(Vec<u8>),
}

pub async fn read(service: Service, from: LogStart) -> Result<LogPart> {
    let (start, cursor, most) = match from {
        // One line at least, for its cursor.
        LogStart::Last(lines) => (format!("--lines={}", lines.max(1)), None, lines),
        LogStart::Journal(Some(cursor)) => (format!("--after-cursor={cursor}"), Some(cursor), usize::MAX),
        LogStart::Journal(None) | LogStart::Files(_) => ("--lines=10000".to_owned(), None, usize::MAX),
    };
    let mut arguments = vec!["--quiet", "--no-pager", "--all", "--output=json", FIELDS, &start];
    arguments.extend(service.units().iter().flat_map(|unit| ["--unit", unit]));
    Ok(parse(&command::run("journalctl", &arguments).await?, cursor, most))
}

fn parse(output: &str, mut cursor: Option<String>, most: usize) -> LogPart {
    let (mut lines, mut last_start) = (Vec::new(), None);
    for entry in output.lines().filter_map(|line| serde_json::from_str::<Entry>(line).ok()) {
        let written = SystemTime::UNIX_EPOCH + Duration::from_micros(entry.microseconds.parse().unwrap_or_default());
        let text = match entry.message {
            Some(Message::Text(text)) => text,
            Some(Message::Bytes(bytes)) => String::from_utf8_lossy(&bytes).into_owned(),
            None => String::new(),
        };
        let start = entry.start.or(entry.own_start);
        let mut is_new = start.is_some() && std::mem::replace(&mut last_start, start.clone()) != start;
        let age = super::seconds_since(written);
        lines.extend(text.lines().map(|text| Line { age, text: text.to_owned(), first: std::mem::take(&mut is_new) }));
        cursor = Some(entry.cursor);
    }
    LogPart { lines: lines.split_off(lines.len().saturating_sub(most)), next: LogStart::Journal(cursor) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cursor_moves_past_lines_that_are_not_wanted() {
        let output = r#"{"__CURSOR":"a","__REALTIME_TIMESTAMP":"1","MESSAGE":"one"}
{"__CURSOR":"b","__REALTIME_TIMESTAMP":"2","MESSAGE":[116,119,111]}"#;
        let texts = |part: LogPart| part.lines.into_iter().map(|line| line.text).collect::<Vec<_>>();
        assert_eq!(texts(parse(output, None, 5)), ["one", "two"]);
        assert_eq!(parse(output, None, 0).next, LogStart::Journal(Some("b".into())));
        assert_eq!(parse("", Some("b".into()), 5).next, LogStart::Journal(Some("b".into())));
    }
}
