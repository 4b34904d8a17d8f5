//! Links the program statically where Cargo has not been told to, as under `cargo install --git`, which reads no
//! `.cargo/config.toml`. Quorate runs a copy of itself on hosts with any C library.
//!
//! rustc names the C libraries as shared ones. Linker scripts with those names lead to the static archives instead.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

const LIBRARIES: [&str; 7] = ["c", "m", "dl", "rt", "util", "pthread", "gcc_s"];
const ARCHIVES: [&str; 8] =
    ["libc.a", "libm.a", "libdl.a", "librt.a", "libutil.a", "libpthread.a", "libgcc.a", "libgcc_eh.a"];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let target = |key: &str| env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    if target("OS") != "linux" || target("ENV") != "gnu" || target("FEATURE").contains("crt-static") {
        return Ok(());
    }
    let Some(archives) = ARCHIVES.into_iter().map(locate).collect::<Option<Vec<_>>>() else {
        println!(
            "cargo::warning=there is no static C library, so this Quorate cannot run on hosts; install glibc-static"
        );
        return Ok(());
    };
    let folder = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    for library in LIBRARIES {
        fs::write(folder.join(format!("lib{library}.so")), format!("GROUP({})\n", archives.join(" ")))?;
    }
    println!("cargo::rustc-link-arg-bins=-L{}", folder.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
    Ok(())
}

/// The archive's path, quoted for a linker script.
fn locate(archive: &str) -> Option<String> {
    let linker = env::var("RUSTC_LINKER").unwrap_or("cc".to_owned());
    let printed = Command::new(linker).arg(format!("-print-file-name={archive}")).output().ok()?.stdout;
    let path = String::from_utf8(printed).ok().filter(|path| path.starts_with('/'))?;
    Some(format!("\"{}\"", path.trim()))
}
