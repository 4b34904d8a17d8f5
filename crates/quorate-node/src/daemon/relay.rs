//! Copies one connection's bytes, and spares its client the moment at which a leaving API server refuses requests.
//!
//! A server that shuts down answers 429 or 503 on its open connections just before it ends them. So once it has
//! announced that, what clients send is held back. Its GOAWAY then tells them that those requests were not processed,
//! and they send them again on a new connection, to another server. Answers keep flowing meanwhile.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until};

/// Outlasts the shutdown delay and the draining of watches that Quorate sets, and is well below a lease's deadline.
const LONGEST_HOLD: Duration = Duration::from_secs(6);

/// Bytes that follow others within this belong to the same handshake or request, which is better finished than held.
const PAUSE: Duration = Duration::from_millis(250);
/// A connection that never pauses is held after this, still within the shutdown delay.
const LONGEST_GRACE: Duration = Duration::from_secs(1);

/// Shared by the connections that were opened to a server since it last left.
#[derive(Clone, Default)]
pub struct Hold(Arc<OnceLock<Instant>>);

impl Hold {
    pub fn begin(self) {
        self.0.get_or_init(Instant::now);
    }

    /// Until when to keep back what a client sends `now`, whose bytes before those passed at `last`.
    fn until(&self, last: Instant, now: Instant) -> Option<Instant> {
        let begun = *self.0.get()?;
        let end = begun + LONGEST_HOLD;
        (now < end && (now > last + PAUSE || now > begun + LONGEST_GRACE)).then_some(end)
    }
}

pub async fn relay(client: &mut TcpStream, server: &mut TcpStream, hold: &Hold) -> io::Result<()> {
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let requests = async {
        let (mut buffer, mut last) = (vec![0; 8 << 10], Instant::now());
        loop {
            let count = from_client.read(&mut buffer).await?;
            if count == 0 {
                return to_server.shutdown().await;
            }
            if let Some(end) = hold.until(last, Instant::now()) {
                sleep_until(end).await;
            }
            last = Instant::now();
            to_server.write_all(&buffer[..count]).await?;
        }
    };
    let answers = async {
        copy(&mut from_server, &mut to_client).await?;
        to_client.shutdown().await
    };
    tokio::try_join!(requests, answers).map(drop)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    async fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let dialled = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (dialled, listener.accept().await.unwrap().0)
    }

    #[test]
    fn a_request_that_is_under_way_is_finished() {
        let hold = Hold::default();
        assert_eq!(hold.until(Instant::now(), Instant::now() + PAUSE * 2), None);
        hold.clone().begin();
        let at = |milliseconds| *hold.0.get().unwrap() + Duration::from_millis(milliseconds);
        let cases = [(0, 20, None), (0, 300, Some(at(6000))), (1000, 1020, Some(at(6000))), (0, 6001, None)];
        for (last, now, until) in cases {
            assert_eq!(hold.until(at(last), at(now)), until, "{last} {now}");
        }
    }

    #[tokio::test]
    async fn a_leaving_server_gets_no_new_request_and_still_answers() {
        let ((mut client, mut near), (mut far, mut server), hold) = (pair().await, pair().await, Hold::default());
        let shared = hold.clone();
        tokio::spawn(async move { relay(&mut near, &mut far, &shared).await });
        client.write_u8(1).await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), 1);
        hold.begin();
        tokio::time::sleep(PAUSE * 2).await;
        client.write_u8(2).await.unwrap();
        for answer in 0..20 {
            server.write_u8(answer).await.unwrap();
            assert_eq!(client.read_u8().await.unwrap(), answer);
        }
        assert_eq!(server.try_read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        drop(server);
        assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
    }
}
