//! Reading and patching documents whose fields are someone else's. What is absent reads as null, or as empty.

use serde_json::{Map, Value, json};

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// As a JSON merge patch: maps are merged, `null` removes, and anything else replaces.
pub fn merge_patch(target: &mut Value, patch: &Map<String, Value>) {
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in patch {
        match (value, target.as_object_mut()) {
            (Value::Null, Some(map)) => drop(map.remove(key)),
            (Value::Object(inner), _) => merge_patch(&mut target[key], inner),
            _ => target[key] = value.clone(),
        }
    }
}

/// As Helm lays one file of values over another. A `null` stays, for Helm to remove the chart's own value.
pub fn lay_over(base: &mut Value, top: &Value) {
    match (base, top) {
        (Value::Object(base), Value::Object(top)) => {
            top.iter().for_each(|(key, value)| lay_over(base.entry(key).or_insert(Value::Null), value));
        }
        (base, _) => *base = top.clone(),
    }
}
