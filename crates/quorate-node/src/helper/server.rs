//! Reads frames, and runs a task for each call and upload.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use quorate_shared::wire::{Ended, Frame, Header, Id, MAX_BLOB_BYTES, Receiver, Sender, VERSION};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use crate::handlers::router::Router;
use crate::handlers::upload;
use crate::sys::incoming::{Incoming, Part};
use crate::sys::state::HostState;

const SILENCE_SECONDS: u32 = 30;

pub struct Server {
    pub state: Arc<HostState>,
    pub router: Router,
    /// Where handlers run, apart from the connection.
    pub work: Handle,
}

impl Server {
    /// Returns once the connection has ended and the handlers, with their child processes, are stopped.
    pub async fn run(
        self,
        input: impl AsyncRead + Unpin,
        output: impl AsyncWrite + Unpin,
        stop: impl Future<Output = ()>,
    ) -> Ended {
        let (sender, writing) = Sender::new(output);
        sender.send(Header::Hello { version: VERSION.to_owned() });
        let mut jobs = Jobs { server: Arc::new(self), sender, tasks: JoinSet::new(), open: HashMap::new() };
        let ended = tokio::select! {
            Err(ended) = jobs.serve(Receiver::new(input, SILENCE_SECONDS)) => ended,
            _ = writing => Ended::Closed,
            () = stop => Ended::Closed,
        };
        // A handler that is stuck in the kernel must not keep the host locked.
        tokio::time::timeout(Duration::from_secs(1), jobs.tasks.shutdown()).await.ok();
        ended
    }
}

struct Jobs {
    server: Arc<Server>,
    sender: Sender,
    tasks: JoinSet<Id>,
    /// Those that may be cancelled.
    open: HashMap<Id, Job>,
}

struct Job {
    task: AbortHandle,
    upload: Option<mpsc::Sender<Part>>,
}

impl Jobs {
    async fn serve(&mut self, mut receiver: Receiver<impl AsyncRead + Unpin>) -> Result<(), Ended> {
        loop {
            let frame = receiver.next().await?;
            while let Some(finished) = self.tasks.try_join_next() {
                finished.ok().and_then(|id| self.open.remove(&id));
            }
            self.handle(frame)?;
        }
    }

    fn handle(&mut self, Frame { header, blob }: Frame) -> Result<(), Ended> {
        let (server, state) = (self.server.clone(), self.server.state.clone());
        match header {
            Header::Call { id, method } => {
                let may_cancel = server.router.may_cancel(&method);
                let task = self.start(id, async move {
                    server.router.dispatch(state, &method, serde_json::from_slice(&blob)?).await
                });
                self.open.extend(may_cancel.then_some((id, Job { task, upload: None })));
            }
            Header::Upload { id, to } => {
                let (feed, incoming) = Incoming::new(id, self.sender.clone());
                let task =
                    self.start(id, async move { upload::receive(state, to, incoming).await.map(|()| Value::Null) });
                self.open.insert(id, Job { task, upload: Some(feed) });
            }
            Header::Chunk { id } => self.feed(id, Part::Chunk(blob)),
            Header::End { id, sha256 } => self.feed(id, Part::End { sha256 }),
            Header::Cancel { id } => self.open.remove(&id).iter().for_each(|job| job.task.abort()),
            _ => return Err(Ended::Garbled),
        }
        Ok(())
    }

    /// Parts of an upload that has failed may still be on their way, and one that overruns its window is broken off.
    fn feed(&mut self, id: Id, part: Part) {
        if let Some(job) = self.open.get_mut(&id) {
            job.upload.take_if(|feed| feed.try_send(part).is_err());
        }
    }

    fn start(&mut self, id: Id, work: impl Future<Output = Result<Value>> + Send + 'static) -> AbortHandle {
        let sender = self.sender.clone();
        let answer = async move {
            let outcome = AssertUnwindSafe(work).catch_unwind().await;
            let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("the helper panicked, which is a bug in Quorate")));
            match outcome.map(|reply| reply.to_string()) {
                Ok(reply) if reply.len() <= MAX_BLOB_BYTES => sender.send_with(Header::Reply { id }, reply),
                Ok(_) => {
                    sender.send_with(Header::Fail { id }, format!("the reply is over {} MiB", MAX_BLOB_BYTES >> 20))
                }
                Err(error) => sender.send_with(Header::Fail { id }, format!("{error:#}")),
            }
            id
        };
        self.tasks.spawn_on(answer, &self.server.work)
    }
}
