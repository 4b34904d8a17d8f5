//! Hashes files without holding them in memory.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA256};

/// In lower-case hexadecimal.
pub fn sha256_of(path: &Path) -> io::Result<String> {
    sha256_of_stream(File::open(path)?)
}

pub fn sha256_of_stream(mut stream: impl Read) -> io::Result<String> {
    let (mut hash, mut buffer) = (Context::new(&SHA256), vec![0; 256 << 10]);
    loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(hex::encode(hash.finish())),
            read => hash.update(&buffer[..read]),
        }
    }
}
