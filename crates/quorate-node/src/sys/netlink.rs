//! A connection to the kernel's tables of links, addresses and routes.

use anyhow::{Context, Result};
use rtnetlink::Handle;
use tokio::task::JoinHandle;

pub struct Netlink {
    pub handle: Handle,
    connection: JoinHandle<()>,
}

impl Netlink {
    pub fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
        Ok(Self { handle, connection: tokio::spawn(connection) })
    }
}

impl Drop for Netlink {
    fn drop(&mut self) {
        self.connection.abort();
    }
}
