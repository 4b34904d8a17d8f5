//! The command that systemd makes of a unit, its drop-ins and its environment files.

use std::collections::BTreeMap;

use super::Disk;

/// The first that has a file wins.
pub const UNIT_DIRS: [&str; 5] = [
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];
const PROGRAM_DIRS: [&str; 7] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", "/opt/bin"];

#[derive(Debug, Default)]
pub(super) struct Unit {
    pub path: String,
    pub drop_ins: Vec<String>,
    /// Each with whether the unit starts without it.
    pub env_files: Vec<(String, bool)>,
    pub env: BTreeMap<String, String>,
    /// The file that gave each variable its value.
    pub env_sources: BTreeMap<String, String>,
    /// With variables replaced.
    pub command: Vec<String>,
    /// The file that has the `ExecStart=` in force.
    pub command_source: String,
    pub user: Option<String>,
    pub by_quorate: bool,
}

impl Unit {
    /// `None` if there is no such unit, or it is masked.
    pub fn read(disk: &dyn Disk, name: &str) -> Option<Self> {
        let path = UNIT_DIRS.iter().map(|folder| format!("{folder}/{name}")).find(|path| disk.exists(path))?;
        let text = disk.read(&path).filter(|text| !text.is_empty())?;
        let mut drop_ins = BTreeMap::new();
        for folder in UNIT_DIRS.map(|folder| format!("{folder}/{name}.d")) {
            for file in disk.list(&folder).into_iter().filter(|file| file.ends_with(".conf")) {
                drop_ins.entry(file.clone()).or_insert(format!("{folder}/{file}"));
            }
        }
        let by_quorate = text.starts_with("# Written by Quorate");
        let mut unit = Self { path, drop_ins: drop_ins.into_values().collect(), by_quorate, ..Self::default() };
        let hostname = disk.read("/proc/sys/kernel/hostname").unwrap_or_default();
        let mut start = String::new();
        for file in [vec![unit.path.clone()], unit.drop_ins.clone()].concat() {
            for (key, value) in service_settings(&disk.read(&file).unwrap_or_default()) {
                let value = specifiers(&value, name, hostname.trim());
                match key.as_str() {
                    "ExecStart" => (start, unit.command_source) = (value, file.clone()),
                    "User" => unit.user = Some(value).filter(|user| !["", "root", "0"].contains(&user.as_str())),
                    "Environment" if value.is_empty() => unit.env.clear(),
                    "Environment" => unit.set(&file, words(&value).iter().filter_map(|word| assignment(word))),
                    "EnvironmentFile" if value.is_empty() => unit.env_files.clear(),
                    "EnvironmentFile" => {
                        unit.env_files.push((value.trim_start_matches('-').to_owned(), value.starts_with('-')));
                    }
                    _ => {}
                }
            }
        }
        for (file, _) in unit.env_files.clone() {
            unit.set(&file, environment(&disk.read(&file).unwrap_or_default()));
        }
        let start = start.trim_start_matches(['-', '+', '!', ':']);
        unit.command = words(start).iter().flat_map(|word| expand(word, &unit.env)).collect();
        Some(unit)
    }

    fn set(&mut self, source: &str, variables: impl IntoIterator<Item = (String, String)>) {
        for (name, value) in variables {
            self.env_sources.insert(name.clone(), source.to_owned());
            self.env.insert(name, value);
        }
    }

    pub fn program(&self, disk: &dyn Disk) -> String {
        let word = self.command.first().cloned().unwrap_or_default();
        if word.starts_with('/') { word } else { find_program(disk, &word).unwrap_or(word) }
    }

    /// The file in which a flag is written.
    pub fn source_of(&self, flag: &str) -> &str {
        let written = format!("--{flag}");
        let holder = self.env.iter().find(|(_, value)| value.contains(&written));
        holder.and_then(|(name, _)| self.env_sources.get(name)).unwrap_or(&self.command_source)
    }
}

pub(super) fn find_program(disk: &dyn Disk, name: &str) -> Option<String> {
    PROGRAM_DIRS.iter().map(|folder| format!("{folder}/{name}")).find(|path| disk.exists(path))
}

fn service_settings(text: &str) -> Vec<(String, String)> {
    let (mut settings, mut in_service, mut line) = (Vec::new(), false, String::new());
    for part in text.lines().map(str::trim).filter(|part| !part.starts_with(['#', ';'])).chain([""]) {
        if let Some(start) = part.strip_suffix('\\') {
            line = format!("{line}{start} ");
            continue;
        }
        let whole = std::mem::take(&mut line) + part;
        if whole.starts_with('[') {
            in_service = whole == "[Service]";
        } else if let Some((key, value)) = whole.split_once('=').filter(|_| in_service) {
            settings.push((key.trim().to_owned(), value.trim().to_owned()));
        }
    }
    settings
}

fn specifiers(value: &str, unit: &str, hostname: &str) -> String {
    let stem = unit.trim_end_matches(".service");
    let replace = |part: &str| part.replace("%p", stem).replace("%N", stem).replace("%n", unit).replace("%H", hostname);
    value.split("%%").map(replace).collect::<Vec<_>>().join("%")
}

pub fn assignment(word: &str) -> Option<(String, String)> {
    word.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()))
}

/// Splits at white space outside quotes.
fn words(text: &str) -> Vec<String> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => word.get_or_insert_default().extend(letters.next()),
            _ if quote == Some(letter) => quote = None,
            '"' | '\'' if quote.is_none() => {
                word.get_or_insert_default();
                quote = Some(letter);
            }
            _ if quote.is_none() && letter.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    words.extend(word);
    words
}

/// `$NAME` as a whole word gives any number of words, and `${NAME}` a part of one.
fn expand(word: &str, env: &BTreeMap<String, String>) -> Vec<String> {
    let value = |name: &str| env.get(name).map_or("", String::as_str);
    if let Some(name) = word.strip_prefix('$').filter(|name| !name.starts_with(['{', '$'])) {
        return words(value(name));
    }
    let replace = |part: &str| {
        let mut pieces = part.split("${");
        let start = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(start, |text, piece| match piece.split_once('}') {
            Some((name, rest)) => text + value(name) + rest,
            None => text + "${" + piece,
        })
    };
    vec![word.split("$$").map(replace).collect::<Vec<_>>().join("$")]
}

/// The assignments of an `EnvironmentFile=`. A quoted value may span lines.
pub(super) fn environment(text: &str) -> Vec<(String, String)> {
    let text = text.replace("\r\n", "\n");
    let (mut variables, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        let line = rest.lines().next().unwrap_or_default();
        let Some((name, _)) = line.split_once('=').filter(|_| !line.starts_with(['#', ';'])) else {
            rest = rest[line.len()..].trim_start();
            continue;
        };
        let mut letters = rest[name.len() + 1..].trim_start_matches([' ', '\t']).chars();
        let (mut value, mut quote, mut bare) = (String::new(), None, false);
        while let Some(letter) = letters.next() {
            match letter {
                '\\' if quote != Some('\'') => match letters.next() {
                    Some('\n') | None => {}
                    Some(next) if quote.is_none() || "\"\\`$".contains(next) => value.push(next),
                    Some(next) => value.extend(['\\', next]),
                },
                _ if quote == Some(letter) => quote = None,
                '"' | '\'' if quote.is_none() && !bare => quote = Some(letter),
                '\n' if quote.is_none() => break,
                ' ' | '\t' if quote.is_none() && !bare => {}
                _ => {
                    bare |= quote.is_none();
                    value.push(letter);
                }
            }
        }
        variables.push((name.trim().to_owned(), if bare { value.trim_end().to_owned() } else { value }));
        rest = letters.as_str().trim_start();
    }
    variables
}

/// One entry of an `EnvironmentFile=`.
pub fn environment_entry(name: &str, value: &str) -> String {
    let escape = |c: char| if "\"\\`$".contains(c) { format!("\\{c}") } else { c.to_string() };
    format!("{name}=\"{}\"\n", value.chars().map(escape).collect::<String>())
}
