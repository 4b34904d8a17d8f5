//! Calls and uploads to one host's helper, any number at once over one connection.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::rpc::{Call, Destination, USUAL_LARGEST_REPLY};
use quorate_shared::wire::{CHUNK_BYTES, Ended, Header, Id, Receiver, Sender, WINDOW};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// More would share the same link, and only make calls wait longer.
const UPLOADS_PER_HOST: usize = 2;
/// A helper whose disk hangs still sends its heartbeats. Long enough for all windows to cross a slow link.
const UPLOAD_STALL: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The call may or may not have taken effect.
    #[error("no connection to {host}: {why}")]
    Lost { host: NodeName, why: String },
    #[error("{host}: {message}")]
    Failed { host: NodeName, message: String },
}

impl CallError {
    pub fn unreadable(&self) -> Finding {
        Code::HostUnreadable.error(self.to_string(), "mend that on the host, and run this again")
    }
}

#[derive(Clone)]
pub struct Session(Arc<Inner>, NodeName);

/// Does not keep the connection open.
#[derive(Clone)]
pub(super) struct WeakSession(Weak<Inner>, pub NodeName);

impl WeakSession {
    pub fn upgrade(&self) -> Option<Session> {
        Some(Session(self.0.upgrade()?, self.1.clone()))
    }
}

struct Inner {
    sender: Sender,
    next_id: AtomicU64,
    waiting: Arc<Waiting>,
    own_uploads: Semaphore,
    all_uploads: Arc<Semaphore>,
    closing: CancellationToken,
    ended: CancellationToken,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}

enum Answer {
    Ack,
    Reply(Bytes),
    Fail(String),
}

struct Waiter {
    answers: UnboundedSender<Answer>,
    largest_reply: usize,
}

/// Who waits for which answer, or why none will come; and the limit for a reply whose caller has given up.
struct Waiting(Mutex<Result<HashMap<Id, Waiter>, String>>, AtomicUsize);

impl Waiting {
    fn lock(&self) -> MutexGuard<'_, Result<HashMap<Id, Waiter>, String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn deliver(&self, receiver: &mut Receiver<impl AsyncRead + Unpin>) -> Ended {
        let limit = |header: &Header| match header {
            Header::Reply { id } if let Ok(waiters) = &*self.lock() => {
                waiters.get(id).map_or(self.1.load(Ordering::Relaxed), |waiter| waiter.largest_reply)
            }
            _ => USUAL_LARGEST_REPLY,
        };
        loop {
            let frame = match receiver.next_within(limit).await {
                Ok(frame) => frame,
                Err(ended) => return ended,
            };
            let (id, answer) = match frame.header {
                Header::Ack { id } => (id, Answer::Ack),
                Header::Reply { id } => (id, Answer::Reply(frame.blob)),
                Header::Fail { id } => (id, Answer::Fail(String::from_utf8_lossy(&frame.blob).into_owned())),
                _ => return Ended::Garbled,
            };
            if let Some(waiter) = self.lock().as_ref().ok().and_then(|waiters| waiters.get(&id)) {
                waiter.answers.send(answer).ok();
            }
        }
    }
}

impl Session {
    /// Serves a connection whose hello has been read. `finish` runs once its input is closed, with the reason if
    /// that was not asked for: it ends the process behind the streams, and gives its last words.
    pub(super) fn start<Finish: Future<Output = Option<String>> + Send>(
        name: NodeName,
        runtime: &Handle,
        mut receiver: Receiver<impl AsyncRead + Unpin + Send + 'static>,
        input: impl AsyncWrite + Unpin + Send + 'static,
        all_uploads: Arc<Semaphore>,
        finish: impl FnOnce(Option<Ended>) -> Finish + Send + 'static,
    ) -> Self {
        let (sender, writing) = Sender::new(input);
        let waiting = Arc::new(Waiting(Mutex::new(Ok(HashMap::new())), AtomicUsize::new(USUAL_LARGEST_REPLY)));
        let (closing, ended) = (CancellationToken::new(), CancellationToken::new());
        let session = Self(
            Arc::new(Inner {
                sender,
                next_id: AtomicU64::new(0),
                waiting: waiting.clone(),
                own_uploads: Semaphore::new(UPLOADS_PER_HOST),
                all_uploads,
                closing: closing.clone(),
                ended: ended.clone(),
            }),
            name,
        );
        runtime.spawn(async move {
            let reason = tokio::select! {
                biased;
                () = closing.cancelled() => None,
                reason = waiting.deliver(&mut receiver) => Some(reason),
                _ = writing => Some(Ended::Closed),
            };
            let why = reason.as_ref().map_or_else(|| "the session was closed".to_owned(), Ended::to_string);
            let last_words = finish(reason).await;
            *waiting.lock() = Err(last_words.map_or(why.clone(), |words| format!("{why} ({words})")));
            ended.cancel();
        });
        session
    }

    /// The same connection, once the host has told what it is called.
    pub fn renamed(self, name: NodeName) -> Self {
        Self(self.0, name)
    }

    pub(super) fn downgrade(&self) -> WeakSession {
        WeakSession(Arc::downgrade(&self.0), self.1.clone())
    }

    pub fn name(&self) -> &NodeName {
        &self.1
    }

    pub fn is_lost(&self) -> bool {
        self.check().is_err()
    }

    /// Fails, with the reason, once the session is lost.
    pub fn check(&self) -> Result<(), CallError> {
        self.0.waiting.lock().as_ref().map(drop).map_err(|why| self.lost(why))
    }

    /// Ends the session for every clone, and waits for the helper to exit, which frees the host's lock.
    pub async fn close(&self) {
        self.0.closing.cancel();
        self.0.ended.cancelled().await;
    }

    /// Dropping the future cancels the helper's work, unless that is better finished.
    pub async fn call<C: Call>(&self, request: C) -> Result<C::Reply, CallError> {
        // Serde's messages quote values, which may be keys.
        let unreadable = |part| self.failed(format!("the {part} of {} is malformed", C::METHOD));
        let request = serde_json::to_vec(&request).map_err(|_| unreadable("request"))?;
        let mut exchange = self.begin(C::LARGEST_REPLY)?;
        self.0.sender.send_with(Header::Call { id: exchange.id, method: C::METHOD.to_owned() }, request);
        serde_json::from_slice(&exchange.reply().await?).map_err(|_| unreadable("reply"))
    }

    /// Streams a file to the host. `on_progress` gets the bytes that the host has taken, and the total.
    pub async fn upload(
        &self,
        local: &Path,
        to: Destination,
        on_progress: impl Fn(u64, u64) + Send + Sync,
    ) -> Result<(), CallError> {
        let file =
            File::open(local).map_err(|error| self.failed(format!("cannot read {}: {error}", local.display())))?;
        self.upload_from(Arc::new(file), 0, to, on_progress).await
    }

    /// Likewise, without the first `start` bytes.
    pub(super) async fn upload_from(
        &self,
        file: Arc<File>,
        start: u64,
        to: Destination,
        on_progress: impl Fn(u64, u64) + Send + Sync,
    ) -> Result<(), CallError> {
        let _turns = (self.0.own_uploads.acquire().await, self.0.all_uploads.acquire().await);
        let unreadable = |error| self.failed(format!("cannot read the file to upload: {error}"));
        let (total, mut hash) = (file.metadata().map_err(unreadable)?.len(), Context::new(&SHA256));
        let mut exchange = self.begin(USUAL_LARGEST_REPLY)?;
        let id = exchange.id;
        self.0.sender.send(Header::Upload { id, to });
        on_progress(start, total);

        let chunks = total.saturating_sub(start).div_ceil(CHUNK_BYTES as u64);
        let bytes_in = |chunks: u64| total.min(start + chunks * CHUNK_BYTES as u64);
        let stalled = |_| self.failed(format!("it has taken no data for {} s", UPLOAD_STALL.as_secs()));
        let (mut sent, mut taken) = (0, 0);
        while taken < chunks {
            if sent < chunks && sent - taken < WINDOW as u64 {
                let chunk = read(file.clone(), bytes_in(sent)..bytes_in(sent + 1)).await.map_err(unreadable)?;
                hash.update(&chunk);
                self.0.sender.send_with(Header::Chunk { id }, chunk);
                sent += 1;
            } else if timeout(UPLOAD_STALL, exchange.next()).await.map_err(stalled)??.is_some() {
                return Err(self.failed("the helper ended an upload early".to_owned()));
            } else {
                taken += 1;
                on_progress(bytes_in(taken), total);
            }
        }
        self.0.sender.send(Header::End { id, sha256: hex::encode(hash.finish()) });
        exchange.reply().await.map(drop)
    }

    fn begin(&self, largest_reply: usize) -> Result<Exchange<'_>, CallError> {
        let id = self.0.next_id.fetch_add(1, Ordering::Relaxed);
        let (waiter, answers) = mpsc::unbounded_channel();
        self.0
            .waiting
            .lock()
            .as_mut()
            .map_err(|why| self.lost(why))?
            .insert(id, Waiter { answers: waiter, largest_reply });
        self.0.waiting.1.fetch_max(largest_reply, Ordering::Relaxed);
        Ok(Exchange { session: self, id, answers, answered: false })
    }

    fn lost(&self, why: &str) -> CallError {
        CallError::Lost { host: self.name().clone(), why: why.to_owned() }
    }

    fn failed(&self, message: String) -> CallError {
        CallError::Failed { host: self.name().clone(), message }
    }
}

async fn read(file: Arc<File>, part: Range<u64>) -> io::Result<Vec<u8>> {
    let mut chunk = vec![0; (part.end - part.start) as usize];
    spawn_blocking(move || file.read_exact_at(&mut chunk, part.start).map(|()| chunk)).await?
}

/// One call or upload, from its first frame to its answer.
struct Exchange<'a> {
    session: &'a Session,
    id: Id,
    answers: UnboundedReceiver<Answer>,
    answered: bool,
}

impl Exchange<'_> {
    /// The reply, or `None` for an acknowledged chunk.
    async fn next(&mut self) -> Result<Option<Bytes>, CallError> {
        let answer = self.answers.recv().await;
        self.answered = !matches!(answer, Some(Answer::Ack));
        match answer {
            Some(Answer::Ack) => Ok(None),
            Some(Answer::Reply(reply)) => Ok(Some(reply)),
            Some(Answer::Fail(message)) => Err(self.session.failed(message)),
            None => self.session.check().and(Err(self.session.lost("the session ended"))),
        }
    }

    async fn reply(&mut self) -> Result<Bytes, CallError> {
        loop {
            if let Some(reply) = self.next().await? {
                return Ok(reply);
            }
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if let Ok(waiters) = self.session.0.waiting.lock().as_mut() {
            waiters.remove(&self.id);
        }
        if !self.answered {
            self.session.0.sender.send(Header::Cancel { id: self.id });
        }
    }
}
