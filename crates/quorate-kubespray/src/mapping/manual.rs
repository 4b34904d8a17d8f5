//! The tables of `docs/kubespray-variables.md`, written from the mapping itself.

use std::fmt::Write;

use super::rules::{NOT_NEEDED, VITAL};
use super::table::{INTERPRETED, ROWS};
use crate::defaults::ROLE_DEFAULTS;
use crate::value::scalar_text;

fn code(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let names = names.into_iter().filter(|name| !name.as_ref().is_empty());
    names.map(|name| format!("`{}`", name.as_ref())).collect::<Vec<_>>().join(", ")
}

fn remark(variable: &str, text: &str) -> String {
    let default = ROLE_DEFAULTS.get(variable).and_then(|default| scalar_text(&default.value.to_json()));
    let parts = default.map(|default| format!("Default: `{default}`")).into_iter().chain([text.to_owned()]);
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(". ")
}

pub fn variables_table() -> String {
    let mut page = "### Carried\n\n| Variable | Field | Remark |\n|---|---|---|\n".to_owned();
    for (variables, path, text) in INTERPRETED {
        let _ = writeln!(page, "| {} | `{path}` | {} |", code(*variables), remark(variables[0], text));
    }
    for rows in [ROWS, super::addons::ROWS].into_iter().flat_map(|rows| rows.chunk_by(|a, b| a.variable == b.variable))
    {
        let text = rows[0].only_if.map(|switch| format!("With `{switch}`")).unwrap_or_default();
        let (variable, paths) = (rows[0].variable, code(rows.iter().map(|row| row.path)));
        let _ = writeln!(page, "| `{variable}` | {paths} | {} |", remark(variable, &text));
    }
    page.push_str(
        "\n### Refused\n\n| Variable | When it asks for | Field that settles it in an overlay |\n|---|---|---|\n",
    );
    for vital in VITAL {
        let _ = writeln!(page, "| {} | {} | {} |", code(vital.variables), vital.what, code([vital.path]));
    }
    page.push_str("\n### Not needed\n\n| Variable | Why |\n|---|---|\n");
    for (variables, why) in NOT_NEEDED {
        let _ = writeln!(page, "| {} | {why} |", code(*variables));
    }
    page
}
