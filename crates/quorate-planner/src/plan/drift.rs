//! Whether an add-on's live object is still what its chart says.

use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::json::merge_patch;
use quorate_model::base::json::text;
use quorate_model::cluster::addons::Release;
use serde_json::{Value, json};

/// The object as it is compared and put back; `None` for one that is meant to come and go.
pub fn wanted(mut object: Value, release: &Release) -> Option<Value> {
    if ["Job", "Pod"].contains(&text(&object["kind"])) || !object["metadata"].is_object() {
        return None;
    }
    let fields = object.as_object_mut()?;
    fields.remove("status");
    if let Some(Value::Object(plain)) = fields.remove("stringData") {
        let data = plain.iter().map(|(key, value)| (key.clone(), json!(BASE64_STANDARD.encode(text(value)))));
        merge_patch(&mut object["data"], &data.collect());
    }
    merge_patch(&mut object["metadata"], release.marks().as_object()?);
    Some(without_blanks(object))
}

/// A chart leaves blank what a controller fills in, such as a webhook's CA.
fn without_blanks(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(key, value)| {
                let is_filled_later = ["caBundle", "rules"].contains(&key.as_str()) && is_blank(value);
                !value.is_null() && !is_filled_later
            })
            .map(|(key, value)| (key, without_blanks(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_blanks).collect(),
        other => other,
    }
}

fn is_blank(value: &Value) -> bool {
    [json!(""), json!([]), json!({})].contains(value)
}

/// Whether `live` lacks a value of `wanted`, where the API would change it. `tried` is what it makes of `wanted` in a
/// dry run, since it spells quantities its own way and drops what it does not know.
pub fn differs(wanted: &Value, live: &Value, tried: &Value) -> bool {
    match (wanted, live) {
        _ if is_blank(wanted) => false,
        (Value::Object(fields), _) => fields.iter().any(|(key, value)| differs(value, &live[key], &tried[key])),
        (Value::Array(items), Value::Array(present)) if items.len() == present.len() => {
            items.iter().zip(present).enumerate().any(|(index, (item, live))| differs(item, live, &tried[index]))
        }
        _ => wanted != live && tried != live,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_api_would_change_has_drifted() {
        let wanted = json!({"cpu": 0.5, "unknown": 1, "ports": [{"port": 80}], "labels": {}});
        let tried = json!({"cpu": "500m", "ports": [{"port": 80, "protocol": "TCP"}]});
        let live =
            json!({"cpu": "500m", "ports": [{"port": 80, "protocol": "TCP", "nodePort": 30080}], "labels": {"a": "b"}});
        assert!(!differs(&wanted, &live, &tried));
        for (pointer, value) in [("/cpu", json!("1")), ("/ports/0/port", json!(81)), ("/ports", json!([]))] {
            let mut edited = live.clone();
            *edited.pointer_mut(pointer).unwrap() = value;
            assert!(differs(&wanted, &edited, &tried), "{pointer}");
        }
    }
}
