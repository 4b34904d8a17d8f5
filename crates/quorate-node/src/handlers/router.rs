//! Maps each call to the function that answers it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::FutureExt;
use futures::future::BoxFuture;
use quorate_model::rpc::Call;
use serde_json::Value;

use crate::sys::blocking;
use crate::sys::state::HostState;

type Handler = Box<dyn Fn(Arc<HostState>, Value) -> BoxFuture<'static, Result<Value>> + Send + Sync>;

#[derive(Default)]
pub struct Router {
    handlers: HashMap<&'static str, Handler>,
    finished_anyway: HashSet<&'static str>,
}

impl Router {
    /// The handler's future is dropped if the caller gives up.
    pub fn add<C, F, Reply>(&mut self, handler: F)
    where
        C: Call,
        F: Fn(Arc<HostState>, C) -> Reply + Send + Sync + 'static,
        Reply: Future<Output = Result<C::Reply>> + Send + 'static,
    {
        let erased = move |state, request| {
            // Serde's message would quote values, which may be keys.
            let request = serde_json::from_value(request).ok().with_context(|| format!("{} is malformed", C::METHOD));
            let reply = request.map(|request| handler(state, request));
            async move { Ok(serde_json::to_value(reply?.await?)?) }.boxed()
        };
        self.handlers.insert(C::METHOD, Box::new(erased));
    }

    /// For a handler that would leave a mess if it stopped halfway. Only the end of the session stops it.
    pub fn add_to_finish<C, F, Reply>(&mut self, handler: F)
    where
        C: Call,
        F: Fn(Arc<HostState>, C) -> Reply + Send + Sync + 'static,
        Reply: Future<Output = Result<C::Reply>> + Send + 'static,
    {
        self.finished_anyway.insert(C::METHOD);
        self.add(handler);
    }

    pub fn may_cancel(&self, method: &str) -> bool {
        !self.finished_anyway.contains(method)
    }

    /// For a handler that blocks on files or computation. Once begun, it runs to its end.
    pub fn add_blocking<C: Call>(&mut self, handler: fn(&HostState, C) -> Result<C::Reply>) {
        self.add(move |state, request: C| async move { blocking(&state, move |state| handler(state, request)).await });
    }

    pub async fn dispatch(&self, state: Arc<HostState>, method: &str, request: Value) -> Result<Value> {
        self.handlers.get(method).with_context(|| format!("the helper has no call named {method}"))?(state, request)
            .await
    }
}
