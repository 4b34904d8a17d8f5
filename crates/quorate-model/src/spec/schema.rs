//! The JSON schema of `cluster.yaml`, for editors.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

use super::model::{API_VERSION, Spec};

/// A value that is kept as it was typed.
#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes fields to the schema")]
pub(super) enum Scalar {
    Text(String),
    Number(f64),
    Boolean(bool),
    Empty,
}

pub fn schema() -> Value {
    // An omitted field keeps what runs, so Rust's defaults would mislead.
    let without_defaults = RecursiveTransform(|schema: &mut Schema| drop(schema.remove("default")));
    let generator = SchemaSettings::draft07().with_transform(without_defaults).into_generator();
    let mut schema = generator.into_root_schema_for::<Spec>().to_value();
    schema["title"] = json!("Quorate cluster file");
    schema["required"] = json!(["apiVersion", "name", "hosts"]);
    schema["patternProperties"] = json!({"^x-": {"description": "Ignored: a place to define YAML anchors."}});
    schema["properties"]["apiVersion"]["const"] = json!(API_VERSION);
    schema["properties"]["hosts"]["minItems"] = json!(1);
    schema
}
