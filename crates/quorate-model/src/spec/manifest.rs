//! Files of Kubernetes objects. The text is passed on as it is, for Kubernetes' own parser to give it meaning.

use serde_json::Value;

use super::text;
use crate::base::Secret;
use crate::base::text::Decoded;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Manifest {
    /// Apart from the rest, since they must be served before any object of their kinds is accepted.
    pub definitions: Vec<Secret>,
    pub objects: Vec<Secret>,
    /// The values in its Secrets, which no message may quote.
    pub secrets: Vec<Secret>,
}

impl Manifest {
    /// Adds a file's objects. The error names the file and line, and quotes nothing.
    pub fn add(&mut self, file_name: &str, bytes: &[u8]) -> Result<(), String> {
        let Decoded { text, bad_line } = text::decode(bytes).map_err(|_| format!("{file_name} is not UTF-8 text"))?;
        if let Some(line) = bad_line {
            return Err(format!("{file_name}:{line}: this line is not UTF-8"));
        }
        for (start, document) in documents(&text) {
            let at = |line: usize, fault: &str| format!("{file_name}:{}: {fault}", start + line);
            let (document, object) = read(document).map_err(|line| at(line, "this is not valid YAML"))?;
            if object.is_null() {
                continue;
            }
            let items = object["items"].as_array().map_or(std::slice::from_ref(&object), Vec::as_slice);
            for item in items {
                let fields = [("apiVersion", &item["apiVersion"]), ("kind", &item["kind"])];
                let mut fields = fields.into_iter().chain([("metadata.name", &item["metadata"]["name"])]);
                if let Some((field, _)) = fields.find(|(_, value)| !value.is_string()) {
                    return Err(at(1, &format!("the object that starts here has no `{field}`")));
                }
                let data = ["data", "stringData"].into_iter().filter_map(|field| item[field].as_object()).flatten();
                let data = data.filter(|_| item["kind"] == "Secret").filter_map(|(_, value)| value.as_str());
                self.secrets.extend(data.map(Secret::new));
            }
            let is_definition = items.iter().all(|item| item["kind"] == "CustomResourceDefinition");
            if is_definition { &mut self.definitions } else { &mut self.objects }.push(Secret::new(document));
        }
        Ok(())
    }
}

/// Each document's text, with the number of lines before it.
pub fn documents(text: &str) -> Vec<(usize, String)> {
    let mut documents = vec![(0, String::new())];
    for (index, line) in text.lines().enumerate() {
        let marker = line.strip_prefix("---").filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t']));
        match (marker, documents.last_mut()) {
            (None, Some((_, document))) => document.extend([line, "\n"]),
            (Some(rest), _) if !rest.trim().is_empty() => documents.push((index, format!("{}\n", rest.trim()))),
            _ => documents.push((index + 1, String::new())),
        }
    }
    documents
}

/// Indenting with tabs is taken where their width makes no difference. The error is a line.
fn read(document: String) -> Result<(String, Value), usize> {
    let parse = |text: &str| serde_saphyr::from_str::<Value>(text);
    if document.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#')) {
        return Ok((document, Value::Null));
    }
    // A tab after spaces may be part of a text block, which must keep it.
    let is_tabbed = document.lines().any(|line| line.starts_with('\t'));
    let line = match parse(&document) {
        Ok(object) if !is_tabbed => return Ok((document, object)),
        Ok(_) => 1,
        Err(error) => error.location().map_or(1, |location| location.line() as usize),
    };
    let texts = [2, 4, 8].map(|width| text::expand_tabs(&document, width));
    let mut readings = texts.into_iter().filter_map(|text| Some((parse(&text).ok()?, text)));
    let (object, text) = readings.next().ok_or(line)?;
    if readings.all(|(other, _)| other == object) { Ok((text, object)) } else { Err(line) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn manifest(text: &str) -> Result<Manifest, String> {
        let mut manifest = Manifest::default();
        manifest.add("m.yaml", text.as_bytes()).map(|()| manifest)
    }

    const MAP: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\ndata:\n  b: |\n    {{ x }}\n    \tc\n";

    #[test]
    fn definitions_are_set_apart_and_text_stays_as_it_is() {
        let definition = "{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: d}}\n";
        let read = manifest(&format!("\u{feff}# c\n---\n{MAP}--- # next\n{definition}---\n").replace('\n', "\r\n"));
        let Manifest { definitions, objects, .. } = read.unwrap();
        assert_eq!((objects, definitions.len()), (vec![Secret::new(MAP)], 1));
    }

    #[test]
    fn tabs_indent() {
        let read = manifest("apiVersion: v1\nkind: Secret\nmetadata:\n\tname: a\nstringData:\n\tb: hunter2\n").unwrap();
        assert!(read.objects[0].expose().contains("\n  name: a\n"));
        assert_eq!(read.secrets, [Secret::new("hunter2")]);
    }

    #[test]
    fn a_fault_has_its_line_and_no_quote() {
        let nameless = manifest(&format!("{MAP}---\napiVersion: v1\nkind: Secret\n")).unwrap_err();
        assert_eq!(nameless, "m.yaml:10: the object that starts here has no `metadata.name`");
        let broken = manifest(&format!("{MAP}---\na: b\nc: hunter2: d\n")).unwrap_err();
        assert_eq!(broken, "m.yaml:11: this is not valid YAML");
    }
}
