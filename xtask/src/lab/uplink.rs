//! The operator's link to the hosts.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Lab, write_file};
use crate::process::Run;

const ONE_WAY: Duration = Duration::from_millis(20);

impl Lab {
    /// How many the operator has sent. What hosts send each other does not count for the bridge itself.
    pub fn operators_bytes(&self) -> Result<u64> {
        let shown = self.operator().args(["ip", "-json", "-statistics", "link", "show", "lan"]).text()?;
        serde_json::from_str::<serde_json::Value>(&shown)?[0]["stats64"]["tx"]["bytes"]
            .as_u64()
            .context("ip counts no bytes")
    }

    /// Puts the operator behind 100 Mbit/s, and SSH behind a round trip of 40 ms.
    pub fn thin_uplink(&self) -> Result<()> {
        self.operator()
            .args("tc qdisc add dev lan root tbf rate 100mbit burst 128kb latency 200ms".split(' '))
            .run()?;
        let proxy = format!("  ProxyCommand {} lab delay %h %p\n", std::env::current_exe()?.display());
        write_file(&self.ssh_config(), fs::read_to_string(self.ssh_config())? + &proxy)
    }
}

/// SSH's proxy command. Not every kernel has `netem`.
pub fn delay(host: &str, port: u16) -> Result<()> {
    let server = TcpStream::connect((host, port))?;
    server.set_nodelay(true)?;
    let (upward, output) = (server.try_clone()?, File::from(std::io::stdout().as_fd().try_clone_to_owned()?));
    std::thread::spawn(move || copy_late(std::io::stdin(), &upward).and_then(|()| upward.shutdown(Shutdown::Write)));
    Ok(copy_late(server, output)?)
}

fn copy_late(mut from: impl Read + Send + 'static, mut to: impl Write) -> std::io::Result<()> {
    let (feed, on_the_way) = mpsc::channel();
    std::thread::spawn(move || {
        let mut block = vec![0; 256 << 10];
        while let Ok(length @ 1..) = from.read(&mut block)
            && feed.send((Instant::now() + ONE_WAY, block[..length].to_vec())).is_ok()
        {}
    });
    on_the_way.into_iter().try_for_each(|(due, block)| {
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        to.write_all(&block)
    })
}
