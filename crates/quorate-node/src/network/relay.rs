//! Serves a file to other hosts for the length of a run, and fetches one from them.
//!
//! The fetcher sends a ticket and an offset, each on a line, and gets the rest of the file.

use std::io::SeekFrom;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use nix::sys::sendfile::sendfile;
use quorate_model::rpc::Offer;
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::probe::wire::nonce;

const NAME: &str = "relay.quorate";
const BLOCK_BYTES: usize = 512 << 10;
/// For a connection. A firewall that drops it costs the run this much.
const CONNECTING: Duration = Duration::from_secs(2);
/// For a request or a block, so that a relay cannot hold a run up by trickling.
const PATIENCE: Duration = Duration::from_secs(5);
const CONNECTIONS: usize = 32;

pub async fn offer(path: PathBuf, address: IpAddr) -> Result<Offer> {
    let own = rcgen::generate_simple_self_signed([NAME.to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(own.signing_key.serialize_der()).into();
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.der().clone()], key)?;
    let (place, ticket) = serve(path, address, Some(Arc::new(config).into())).await?;
    Ok(Offer { port: place.port(), certificate: own.cert.der().to_vec(), ticket })
}

/// Gives where it listens, and the ticket.
pub async fn serve(path: PathBuf, address: IpAddr, tls: Option<TlsAcceptor>) -> Result<(SocketAddr, String)> {
    let (listener, ticket) = (TcpListener::bind((address, 0)).await?, nonce()?);
    let (offered, room) = ((listener.local_addr()?, ticket.clone()), Arc::new(Semaphore::new(CONNECTIONS)));
    tokio::spawn(async move {
        while let (Ok(turn), Ok((stream, _))) = (room.clone().acquire_owned().await, listener.accept().await) {
            let (path, ticket, tls) = (path.clone(), ticket.clone(), tls.clone());
            tokio::spawn(async move {
                let _turn = turn;
                let Some(tls) = tls else { return answer_plainly(stream, &path, &ticket).await };
                let mut stream = timeout(PATIENCE, tls.accept(stream)).await??;
                let file = requested(&mut stream, &path, &ticket).await?;
                tokio::io::copy_buf(&mut BufReader::with_capacity(BLOCK_BYTES, file), &mut stream).await?;
                Ok(stream.shutdown().await?)
            });
        }
    });
    Ok(offered)
}

/// The kernel sends the file's own pages, with no copy.
async fn answer_plainly(mut stream: TcpStream, path: &Path, ticket: &str) -> Result<()> {
    let file = requested(&mut stream, path, ticket).await?.into_std().await;
    while stream.async_io(Interest::WRITABLE, || Ok(sendfile(&stream, &file, None, BLOCK_BYTES)?)).await? > 0 {}
    Ok(stream.shutdown().await?)
}

/// The file, at the offset that the fetcher asks for.
async fn requested(stream: impl AsyncRead + Unpin, path: &Path, ticket: &str) -> Result<File> {
    let mut request = BufReader::new(stream.take(128)).lines();
    let mut line = async || timeout(PATIENCE, request.next_line()).await??.context("the request is cut short");
    ensure!(verify_slices_are_equal(line().await?.as_bytes(), ticket.as_bytes()).is_ok(), "the ticket is wrong");
    let (offset, mut file) = (line().await?.parse()?, File::open(path).await?);
    file.seek(SeekFrom::Start(offset)).await?;
    Ok(file)
}

/// Appends to `file` until it has `bytes`. What has come stays, whatever happens.
pub async fn fetch(from: IpAddr, offer: Offer, mut file: File, bytes: u64) -> Result<()> {
    let mut roots = RootCertStore::empty();
    roots.add(offer.certificate.into())?;
    let config =
        ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions()?;
    let tls = TlsConnector::from(Arc::new(config.with_root_certificates(roots).with_no_client_auth()));
    // By itself, TLS asks the kernel for 4 KiB at a time.
    let stream =
        BufReader::with_capacity(BLOCK_BYTES, timeout(CONNECTING, TcpStream::connect((from, offer.port))).await??);
    let mut stream = timeout(PATIENCE, tls.connect(ServerName::try_from(NAME)?, stream)).await??;
    let (mut held, mut block) = (file.metadata().await?.len(), vec![0; BLOCK_BYTES]);
    stream.write_all(format!("{}\n{held}\n", offer.ticket).as_bytes()).await?;
    stream.flush().await?;
    while held < bytes {
        let block = &mut block[..(bytes - held).min(BLOCK_BYTES as u64) as usize];
        held += timeout(PATIENCE, stream.read_exact(block)).await?? as u64;
        file.write_all(block).await?;
        file.flush().await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[tokio::test]
    async fn a_plain_connection_gets_the_rest_of_the_file_for_its_ticket() {
        let (file, contents) =
            (tempfile::NamedTempFile::new().unwrap(), Vec::from_iter((0..=250).cycle().take(9 << 20)));
        std::fs::write(&file, &contents).unwrap();
        let (place, ticket) = serve(file.path().into(), Ipv4Addr::LOCALHOST.into(), None).await.unwrap();
        for (ticket, offset, wanted) in [(&*ticket, 0, &contents[..]), (&ticket, 7, &contents[7..]), ("00", 0, &[])] {
            let (mut stream, mut got) = (TcpStream::connect(place).await.unwrap(), Vec::new());
            stream.write_all(format!("{ticket}\n{offset}\n").as_bytes()).await.unwrap();
            stream.read_to_end(&mut got).await.unwrap();
            assert!(got == wanted, "{} bytes from {offset}", got.len());
        }
    }
}
