//! Ansible's filters, tests and methods. Those that can return much more than they were given pay the meter first.

use super::context::HostList;
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, UndefinedBehavior, Value};
use regex::{Captures, Regex, RegexBuilder};

use super::context::{from_json, to_json};
use super::meter::Meter;
use super::{addresses, guard};
use crate::value::truth;

type Result<T = Value> = std::result::Result<T, Error>;

/// Python's methods whose result is no larger than their input.
const METHODS: [&str; 19] = [
    "capitalize",
    "count",
    "endswith",
    "find",
    "get",
    "isdigit",
    "islower",
    "isupper",
    "items",
    "keys",
    "lower",
    "lstrip",
    "rstrip",
    "split",
    "splitlines",
    "startswith",
    "strip",
    "upper",
    "values",
];

pub fn invalid(why: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, why)
}

pub fn environment(meter: &Arc<Meter>) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_debug(false);
    environment.set_undefined_behavior(UndefinedBehavior::Chainable);
    if let Ok(syntax) = SyntaxConfig::builder().trim_blocks(true).build() {
        environment.set_syntax(syntax);
    }
    ["batch", "indent", "pprint", "slice"].into_iter().for_each(|name| environment.remove_filter(name));
    environment.remove_global("debug");
    add_guards(&mut environment, meter);
    add_text(&mut environment, meter);
    add_collections(&mut environment);
    addresses::add(&mut environment);
    environment
}

fn add_guards(environment: &mut Environment, meter: &Arc<Meter>) {
    let m = meter.clone();
    environment.add_filter(guard::COUNTED, move |value: Value| m.count(&value).map(|()| value));
    let m = meter.clone();
    environment.add_filter(guard::DEFINED, move |value: Value| m.count_defined(&value).map(|()| value));
    let m = meter.clone();
    environment.add_filter(guard::SHALLOW, move |value: Value| m.count(&value).and_then(|()| defined(value)));
    let m = meter.clone();
    environment.add_filter(guard::MEASURED, move |value: Value| {
        if HostList::of(&value).is_some() || super::context::is_lazy(&value) {
            Ok(value)
        } else {
            m.count(&value).and_then(|()| defined(value))
        }
    });
    let m = meter.clone();
    environment.add_filter(guard::SEARCHED, move |value: Value| match HostList::of(&value) {
        Some(hosts) => Ok(hosts.places.clone()),
        None if super::context::is_lazy(&value) => Ok(value),
        None => m.count_defined(&value).map(|()| value),
    });
    environment.add_filter(guard::FACTOR, |value: Value| {
        if value.is_number() { Ok(value) } else { Err(invalid("`*` multiplies only numbers here")) }
    });
    environment.add_filter(guard::FORMAT, modest_format);
    let m = meter.clone();
    environment.set_unknown_method_callback(move |state, value, name, args| match (name, value.as_str()) {
        ("replace", Some(text)) => {
            let (old, new, count) = from_args(args)?;
            replace(&m, text, old, new, count)
        }
        ("join", Some(separator)) => join(&m, from_args::<(&Value,)>(args)?.0, separator),
        (guard::SLICED, _) => defined(value.clone()),
        ("index", None) if let Some(hosts) = HostList::of(value) => {
            defined(hosts.places.get_item(from_args::<(&Value,)>(args)?.0)?).map_err(|_| invalid("not in the list"))
        }
        ("index", None) => {
            let wanted = from_args::<(&Value,)>(args)?.0;
            let index = value.try_iter()?.position(|item| item == *wanted).ok_or_else(|| invalid("not in the list"))?;
            m.spend(index).map(|()| index.into())
        }
        _ if METHODS.contains(&name) => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
        _ => Err(ErrorKind::UnknownMethod.into()),
    });
}

fn defined(value: Value) -> Result {
    if value.is_undefined() { Err(ErrorKind::UndefinedError.into()) } else { Ok(value) }
}

/// Refuses a format whose widths or repeated keys could make it huge.
fn modest_format(format: Value) -> Result {
    let is_wide = |spec: &str| spec.chars().take_while(|c| !c.is_alphabetic()).filter(char::is_ascii_digit).count() > 3;
    let text = format.as_str().unwrap_or_default();
    let huge = text.split('%').skip(1).any(|spec| spec.starts_with(['*', '(']) || is_wide(spec));
    if huge { Err(invalid("a format takes plain fields of up to three digits' width here")) } else { Ok(format) }
}

fn replace(meter: &Meter, text: &str, old: &str, new: &str, count: Option<usize>) -> Result {
    meter.spend_bytes(text.len() + text.matches(old).count().saturating_mul(new.len()))?;
    Ok(text.replacen(old, new, count.unwrap_or(usize::MAX)).into())
}

fn join(meter: &Meter, items: &Value, separator: &str) -> Result {
    let parts = items.try_iter()?.map(|item| {
        let text = defined(item)?.to_string();
        meter.spend_bytes(text.len() + separator.len()).map(|()| text)
    });
    Ok(parts.collect::<Result<Vec<_>>>()?.join(separator).into())
}

fn regex(meter: &Meter, pattern: &str) -> Result<Regex> {
    meter.spend(500)?;
    RegexBuilder::new(pattern)
        .size_limit(1 << 20)
        .build()
        .map_err(|_| invalid("invalid or unsupported regular expression"))
}

/// Python's replacement text, with `\1` and `\g<name>`.
fn expand(captures: &Captures, replacement: &str) -> String {
    let mut parts = replacement.split('\\');
    let mut output = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let digits = part.len() - part.trim_start_matches(|c: char| c.is_ascii_digit()).len();
        let (group, rest) =
            part.strip_prefix("g<").and_then(|part| part.split_once('>')).unwrap_or(part.split_at(digits));
        let found = group.parse().map_or_else(|_| captures.name(group), |index| captures.get(index));
        output.push_str(if group.is_empty() { "\\" } else { found.map_or("", |found| found.as_str()) });
        output.push_str(rest);
    }
    output
}

fn add_text(environment: &mut Environment, meter: &Arc<Meter>) {
    let m = meter.clone();
    environment.add_filter("replace", move |text: String, old: &str, new: &str, count: Option<usize>| {
        replace(&m, &text, old, new, count)
    });
    let m = meter.clone();
    environment
        .add_filter("join", move |items: &Value, separator: Option<&str>| join(&m, items, separator.unwrap_or("")));
    let builtin = Value::from_function(minijinja::filters::format);
    environment.add_filter("format", move |state: &mut State, format: Value, args: Rest<Value>| {
        builtin.call(state, &[&[modest_format(format)?], &args[..]].concat())
    });
    let m = meter.clone();
    environment.add_filter("regex_replace", move |text: String, pattern: &str, replacement: Option<&str>| -> Result {
        let (regex, replacement) = (regex(&m, pattern)?, replacement.unwrap_or_default());
        let copies = replacement.matches('\\').count();
        regex.find_iter(&text).try_for_each(|found| m.spend_bytes(replacement.len() + copies * found.len()))?;
        Ok(regex.replace_all(&text, |captures: &Captures| expand(captures, replacement)).into_owned().into())
    });
    let m = meter.clone();
    environment.add_filter("regex_search", move |text: String, pattern: &str, groups: Rest<String>| -> Result {
        let Some(captures) = regex(&m, pattern)?.captures(&text) else { return Ok(().into()) };
        m.spend_bytes(groups.iter().map(String::len).sum::<usize>().saturating_mul(captures[0].len()))?;
        let picked: Vec<Value> = groups.iter().map(|group| expand(&captures, group).into()).collect();
        Ok(if picked.is_empty() { captures[0].into() } else { picked.into() })
    });
    for (name, anchor) in [("match", "^"), ("search", ""), ("regex", "")] {
        let m = meter.clone();
        environment.add_test(name, move |text: String, pattern: &str| -> Result<bool> {
            Ok(regex(&m, &format!("{anchor}(?:{pattern})"))?.is_match(&text))
        });
    }
    environment.add_test("version", version);
    environment.add_test("version_compare", version);
    environment.add_filter("bool", |value: &Value| to_json(value, 0).map(|value| truth(&value) == Some(true)));
    environment.add_filter("mandatory", |value: Value, _message: Option<Value>| defined(value));
    environment.add_filter("ternary", |test: &Value, yes: Value, no: Value| if test.is_true() { yes } else { no });
    environment.add_filter("basename", |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned());
    environment.add_filter("dirname", |path: &str| path.rsplit_once('/').map_or("", |(folder, _)| folder).to_owned());
    // OpenSSH, which gets the only paths that are carried, expands `~` itself.
    environment.add_filter("expanduser", |path: String| path);
    environment.add_filter("b64encode", |text: &str| BASE64_STANDARD.encode(text));
    environment.add_filter("b64decode", |text: &str| {
        BASE64_STANDARD
            .decode(text)
            .ok()
            .and_then(|bytes| String::from_utf8(bytes).ok())
            .ok_or_else(|| invalid("not base64"))
    });
    environment.add_filter("to_json", |value: &Value| to_json(value, 0).map(|value| value.to_string()));
    environment.add_filter("from_json", |text: &str| {
        serde_json::from_str(text).map(|value| from_json(&value)).map_err(|_| invalid("not JSON"))
    });
}

fn version(left: String, right: String, operator: Option<&str>) -> Result<bool> {
    let numbers = |text: &str| {
        let numbers: Option<Vec<u64>> = text.trim_start_matches('v').split('.').map(|part| part.parse().ok()).collect();
        numbers.ok_or_else(|| invalid("only versions made of numbers are compared"))
    };
    let holds = match operator.unwrap_or("==") {
        "==" | "=" | "eq" => Ordering::is_eq,
        "!=" | "<>" | "ne" => Ordering::is_ne,
        "<" | "lt" => Ordering::is_lt,
        "<=" | "le" => Ordering::is_le,
        ">" | "gt" => Ordering::is_gt,
        ">=" | "ge" => Ordering::is_ge,
        _ => return Err(invalid("unknown comparison")),
    };
    Ok(holds(numbers(&left)?.cmp(&numbers(&right)?)))
}

fn pairs(map: &Value) -> Result<BTreeMap<Value, Value>> {
    if map.kind() != ValueKind::Map {
        return Err(invalid("expected a mapping"));
    }
    map.try_iter()?.map(|key| map.get_item(&key).map(|value| (key, value))).collect()
}

fn combine(base: &Value, over: &Value, recursive: bool) -> Result {
    let mut merged = pairs(base)?;
    for (key, value) in pairs(over)? {
        let inner = merged.get(&key).filter(|old| recursive && [old.kind(), value.kind()] == [ValueKind::Map; 2]);
        let value = inner.map_or_else(|| Ok(value.clone()), |old| combine(old, &value, true))?;
        merged.insert(key, value);
    }
    Ok(Value::from_pairs(merged))
}

fn flatten(items: &Value) -> Result<Vec<Value>> {
    let mut flat = Vec::new();
    for item in items.try_iter()? {
        match item.kind() {
            ValueKind::Seq | ValueKind::Iterable => flat.extend(flatten(&item)?),
            ValueKind::None => {}
            _ => flat.push(item),
        }
    }
    Ok(flat)
}

fn unique(items: impl Iterator<Item = Value>) -> Vec<Value> {
    let mut seen = BTreeSet::new();
    items.filter(|item| seen.insert(item.clone())).collect()
}

fn add_collections(environment: &mut Environment) {
    environment.add_filter("combine", |base: Value, others: Rest<ValueOrKwargs>| {
        let others = others.into_values();
        let (others, options): (&[Value], Kwargs) = from_args(&others)?;
        let recursive = options.get::<Option<bool>>("recursive")?.unwrap_or(false);
        options.assert_all_used()?;
        others.iter().try_fold(base, |merged, over| combine(&merged, over, recursive))
    });
    environment.add_filter("dict2items", |map: &Value| -> Result<Vec<Value>> {
        Ok(pairs(map)?.into_iter().map(|(key, value)| Value::from_pairs([("key", key), ("value", value)])).collect())
    });
    environment.add_filter("items2dict", |items: &Value| {
        let pairs = items.try_iter()?.map(|item| Ok((defined(item.get_attr("key")?)?, item.get_attr("value")?)));
        pairs.collect::<Result<Vec<_>>>().map(Value::from_pairs)
    });
    environment.add_filter("extract", |key: Value, container: Value, more: Option<Value>| {
        let more = flatten(&Value::from(Vec::from_iter(more)))?;
        [key].iter().chain(&more).try_fold(container, |value, key| value.get_item(key))
    });
    environment.add_filter("flatten", flatten);
    environment.add_filter("union", |left: &Value, right: &Value| -> Result<Vec<Value>> {
        Ok(unique(left.try_iter()?.chain(right.try_iter()?)))
    });
    for (name, wanted) in [("intersect", true), ("difference", false)] {
        environment.add_filter(name, move |left: &Value, right: &Value| -> Result<Vec<Value>> {
            let right: BTreeSet<Value> = right.try_iter()?.collect();
            Ok(unique(left.try_iter()?.filter(|item| right.contains(item) == wanted)))
        });
    }
}
