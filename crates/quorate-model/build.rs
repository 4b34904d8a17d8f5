//! Makes `Code` from the headings in `findings/`, so that no code can be raised that the catalogue lacks.

#![allow(clippy::disallowed_macros, clippy::disallowed_methods)]

use std::error::Error;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=findings");
    let mut lines = Vec::new();
    for file in fs::read_dir("findings")? {
        for code in fs::read_to_string(file?.path())?.lines().filter_map(|line| line.strip_prefix("## ")) {
            let variant: String = code.split('-').map(|word| word[..1].to_uppercase() + &word[1..]).collect();
            lines.push(format!("{variant} = {code:?},\n"));
        }
    }
    lines.sort();
    Ok(fs::write(env::var("OUT_DIR")? + "/codes.rs", format!("codes! {{\n{}}}\n", lines.concat()))?)
}
