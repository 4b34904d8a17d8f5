//! Rewrites a template so that every operand passes through a filter that counts its size.
//!
//! That bounds time and memory. It also gives Ansible's rule for undefined values, which the engine lacks:
//! `a.b | default(1)` works when `a` is undefined, and any real use of it fails.

use std::fmt::Write;

use crate::limits;

/// Counts a value, which must be defined.
pub const DEFINED: &str = "_defined";
/// Counts a value that may be undefined.
pub const COUNTED: &str = "_counted";
/// Counts a value that must be defined, and of which parts may not be.
pub const SHALLOW: &str = "_shallow";
/// Like [`DEFINED`], before an operation that takes no longer for a larger group of hosts.
pub const MEASURED: &str = "_measured";
/// Likewise, on the right of `in`.
pub const SEARCHED: &str = "_searched";
/// A method that fails on an undefined value, of which the engine would make an empty slice.
pub const SLICED: &str = "_sliced";
/// The tests that an undefined value may be put to.
const OF_KIND: [&str; 8] = ["defined", "undefined", "none", "string", "mapping", "number", "sequence", "iterable"];
/// Refuses to repeat text or lists with `*`.
pub const FACTOR: &str = "_factor";
/// Refuses huge widths in the left side of `%`.
pub const FORMAT: &str = "_format";

const KEYWORDS: [&str; 7] = ["and", "else", "if", "in", "is", "not", "or"];
const COLLECTIONS: [&str; 3] = ["ansible.builtin.", "ansible.utils.", "ansible.netcommon."];

pub enum Guarded {
    /// The template is one `{{ }}` and nothing else, so its value keeps its type.
    Expression(String),
    Template(String),
}

pub enum Refusal {
    Unsupported(&'static str),
    Limit(String),
}

pub fn is_template(text: &str) -> bool {
    text.contains('{') && ["{{", "{%", "{#"].iter().any(|start| text.contains(start))
}

struct Token<'a> {
    space: &'a str,
    text: &'a str,
}

pub fn guard(source: &str) -> Result<Guarded, Refusal> {
    if source.len() > limits::TEMPLATE_BYTES {
        return Err(Refusal::Limit(format!("is longer than the limit of {} KiB", limits::TEMPLATE_BYTES >> 10)));
    }
    let unclosed = || Refusal::Unsupported("a tag or a quote is not closed");
    let (mut output, mut rest) = (String::new(), source);
    while let Some(start) = ["{{", "{%", "{#"].iter().filter_map(|start| rest.find(start)).min() {
        let (text, tag) = rest.split_at(start);
        output.push_str(text);
        if let Some(inner) = tag.strip_prefix("{#") {
            let (comment, after) = tag.split_at(inner.find("#}").ok_or_else(unclosed)? + 4);
            output.push_str(comment);
            rest = after;
            continue;
        }
        let is_output = tag.starts_with("{{");
        let (open, inner) = tag.split_at(if tag[2..].starts_with(['-', '+']) { 3 } else { 2 });
        let (tokens, close, after) = tokens(inner, if is_output { "}}" } else { "%}" })?.ok_or_else(unclosed)?;
        let body = if is_output { expression(&tokens, true) } else { statement(&tokens)? };
        if is_output && output.is_empty() && after.trim_end_matches('\n').is_empty() {
            return Ok(Guarded::Expression(body));
        }
        let _ = write!(output, "{open}{body} {close}");
        rest = after;
    }
    Ok(Guarded::Template(output + rest))
}

/// A tag's tokens, its closing delimiter, and the text after it.
type Tag<'a> = (Vec<Token<'a>>, &'a str, &'a str);

fn tokens<'a>(mut rest: &'a str, close: &str) -> Result<Option<Tag<'a>>, Refusal> {
    let (mut tokens, mut depth) = (Vec::new(), 0_usize);
    loop {
        let (space, mut text) = rest.split_at(rest.len() - rest.trim_start().len());
        if let Some(after) = text.strip_prefix(['-', '+']).unwrap_or(text).strip_prefix(close).filter(|_| depth == 0) {
            return Ok(Some((tokens, &text[..text.len() - after.len()], after)));
        }
        text = COLLECTIONS.iter().find_map(|collection| text.strip_prefix(collection)).unwrap_or(text);
        let Some(length) = token_length(text) else { return Ok(None) };
        (text, rest) = text.split_at(length);
        match text {
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" => depth = depth.saturating_sub(1),
            _ => {}
        }
        tokens.push(Token { space, text });
        if tokens.len() > limits::EXPRESSION_TOKENS {
            let limit = limits::EXPRESSION_TOKENS;
            return Err(Refusal::Limit(format!("has an expression of more than the limit of {limit} tokens")));
        }
    }
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn token_length(text: &str) -> Option<usize> {
    let first = text.chars().next()?;
    if first == '"' || first == '\'' {
        let mut escaped = false;
        let end = text[1..].find(|c| {
            let is_end = c == first && !escaped;
            escaped = c == '\\' && !escaped;
            is_end
        });
        end.map(|end| end + 2)
    } else if is_word(first) {
        Some(text.find(|c| !is_word(c)).unwrap_or(text.len()))
    } else if ["==", "**"].iter().any(|operator| text.starts_with(operator)) {
        Some(2)
    } else {
        Some(first.len_utf8())
    }
}

fn statement(tokens: &[Token]) -> Result<String, Refusal> {
    let after = |word: &str| tokens.iter().position(|token| token.text == word).map(|index| index + 1);
    let head = match tokens.first().map(|token| token.text) {
        Some("if" | "elif" | "else" | "endif" | "endfor") => Some(1),
        Some("for") if after("recursive").is_none() => after("in"),
        Some("set") => after("="),
        _ => None,
    };
    let head = head.ok_or(Refusal::Unsupported("only `if`, `for` and `set NAME =` statements are evaluated"))?;
    let start: String = tokens[..head].iter().flat_map(|token| [token.space, token.text]).collect();
    Ok(start + &expression(&tokens[head..], false))
}

/// What is known of the operand in progress, within one pair of brackets.
#[derive(Default)]
struct Bracket {
    after_star: bool,
    after_in: bool,
    /// It is an argument, and must be defined.
    is_strict: bool,
}

/// Whether the `[` that these begin with holds a colon of its own.
fn is_slice(tokens: &[Token]) -> bool {
    let mut depth = 0;
    for token in tokens {
        match token.text {
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" if depth == 1 => break,
            ")" | "]" | "}" => depth -= 1,
            ":" if depth == 1 => return true,
            _ => {}
        }
    }
    false
}

/// In `{{ }}` Ansible keeps a string's backslashes as they are.
fn expression(tokens: &[Token], keep_backslashes: bool) -> String {
    let text = |index: Option<usize>| index.and_then(|index| tokens.get(index)).map_or("", |token| token.text);
    let is_string = |text: &str| text.starts_with(['"', '\'']);
    let mut output = String::new();
    let mut brackets = vec![Bracket::default()];
    for (index, token) in tokens.iter().enumerate() {
        output.push_str(token.space);
        let (before, next) = (text(index.checked_sub(1)), text(Some(index + 1)));
        if token.text == "[" && is_slice(&tokens[index..]) {
            let _ = write!(output, ".{SLICED}()");
        }
        if keep_backslashes && is_string(token.text) {
            let (quote, inner) = (&token.text[..1], &token.text[1..token.text.len() - 1]);
            let escaped = inner.replace('\\', r"\\").replace(quote, &format!("\\{quote}"));
            let _ = write!(output, "{quote}{escaped}{quote}");
        } else {
            output.push_str(token.text);
        }
        match token.text {
            "(" | "[" | "{" => {
                let is_call = token.text == "(" && before.starts_with(is_word) && !KEYWORDS.contains(&before);
                brackets.push(Bracket {
                    is_strict: is_call && !["default", "d", "ternary", "lookup"].contains(&before),
                    ..Bracket::default()
                });
            }
            ")" | "]" | "}" if brackets.len() > 1 => drop(brackets.pop()),
            _ => {}
        }
        let Some(bracket) = brackets.last_mut() else { continue };
        bracket.after_in |= token.text == "in" && before != "is";
        let names_test = before == "is" || before == "not" && text(index.checked_sub(2)) == "is";
        let is_name = token.text.starts_with(is_word) && (before == "." || !KEYWORDS.contains(&token.text));
        let ends_operand = is_name && !names_test || is_string(token.text) || [")", "]", "}"].contains(&token.text);
        if !ends_operand || [".", "(", "[", "="].contains(&next) || is_string(next) {
            continue;
        }
        let after = |steps: usize| text(Some(index + steps));
        let (filter, test) =
            (if next == "|" { after(2) } else { "" }, if after(2) == "not" { after(3) } else { after(2) });
        let sorts_out = ["select", "reject", "map"].contains(&filter)
            && ["defined", "undefined", "default", "d"].contains(&after(4).trim_matches(['"', '\'']));
        let is_searched = next != "|" && std::mem::take(&mut bracket.after_in);
        let guard = match (filter, next) {
            ("default" | "d", _) => COUNTED,
            (_, "is") if OF_KIND.contains(&test) => COUNTED,
            _ if is_searched => SEARCHED,
            (_, "," | ")") if !bracket.is_strict => COUNTED,
            ("length" | "count" | "first" | "last", _) => MEASURED,
            _ if sorts_out || ["list", "selectattr", "rejectattr"].contains(&filter) => SHALLOW,
            _ => DEFINED,
        };
        let _ = write!(output, "|{guard}");
        if next != "|" {
            if std::mem::replace(&mut bracket.after_star, next == "*") || next == "*" {
                let _ = write!(output, "|{FACTOR}");
            } else if next == "%" {
                let _ = write!(output, "|{FORMAT}");
            }
        }
    }
    output
}
