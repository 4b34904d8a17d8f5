//! The sessions of one run, and the locks that it holds through them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::future::join_all;
use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::rpc::{Call, LockOutcome, TakeLock};
use quorate_model::spec::Ssh;
use time::OffsetDateTime;

use crate::ssh::{CallError, Connector, Session};

#[derive(Clone)]
pub struct Fleet(Arc<Inner>);

struct Inner {
    connector: Arc<Connector>,
    hosts: BTreeMap<NodeName, Host>,
    /// The control planes and etcd's members: first by the operator's word, then by each other's.
    trusted: Mutex<BTreeSet<NodeName>>,
    /// This run, as others are told when they find a host locked.
    holder: String,
}

struct Host {
    ssh: Ssh,
    /// Held while connecting, so that two steps which lose the host together share one new session.
    connecting: tokio::sync::Mutex<()>,
    link: Mutex<Link>,
}

struct Link {
    session: Result<Session, String>,
    wants_lock: bool,
}

impl Host {
    fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Fleet {
    /// `open` has the sessions that are open already.
    pub fn new(
        connector: Arc<Connector>,
        hosts: BTreeMap<NodeName, Ssh>,
        trusted: BTreeSet<NodeName>,
        open: &BTreeMap<NodeName, Session>,
    ) -> Self {
        let host = |(name, ssh)| {
            let session = open.get(&name).cloned().ok_or_else(|| "not connected".to_owned());
            let link = Mutex::new(Link { session, wants_lock: false });
            (name, Host { ssh, connecting: tokio::sync::Mutex::default(), link })
        };
        let (hosts, trusted) = (hosts.into_iter().map(host).collect(), Mutex::new(trusted));
        Self(Arc::new(Inner { connector, hosts, trusted, holder: describe_this_run() }))
    }

    pub fn trusted(&self) -> BTreeSet<NodeName> {
        self.0.trusted.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn trust_only(&self, hosts: BTreeSet<NodeName>) {
        *self.0.trusted.lock().unwrap_or_else(PoisonError::into_inner) = hosts;
    }

    /// The live sessions of the hosts whose word counts for the cluster.
    pub fn live_trusted(&self) -> Vec<Session> {
        self.trusted().iter().filter_map(|name| self.get(name).ok()).collect()
    }

    /// Connects the hosts that have no live session, and gives the failures.
    pub async fn connect_all(&self) -> BTreeMap<NodeName, Finding> {
        let attempts =
            self.0.hosts.keys().map(|name| async { Some((name.clone(), self.reconnect(name).await.err()?)) });
        join_all(attempts).await.into_iter().flatten().collect()
    }

    pub fn get(&self, name: &NodeName) -> Result<Session, CallError> {
        let session = self.0.hosts.get(name).map_or(Err("not listed".to_owned()), |host| host.link().session.clone());
        let session = session.map_err(|why| CallError::Lost { host: name.clone(), why })?;
        session.check().map(|()| session)
    }

    pub async fn call<C: Call>(&self, name: &NodeName, request: C) -> Result<C::Reply, CallError> {
        self.get(name)?.call(request).await
    }

    /// `None` unless the host gives a good answer in time.
    pub async fn ask<C: Call>(&self, name: &NodeName, within: Duration, request: C) -> Option<C::Reply> {
        tokio::time::timeout(within, self.call(name, request)).await.ok()?.ok()
    }

    pub fn logins(&self) -> BTreeMap<NodeName, Ssh> {
        self.0.hosts.iter().map(|(name, host)| (name.clone(), host.ssh.clone())).collect()
    }

    pub fn live(&self) -> Vec<Session> {
        self.0.hosts.keys().filter_map(|name| self.get(name).ok()).collect()
    }

    /// Locks those of the hosts that have a session now, and the others when they get one.
    pub async fn lock(&self, names: impl IntoIterator<Item = NodeName>) -> Result<(), Finding> {
        let names: BTreeSet<NodeName> = names.into_iter().collect();
        names.iter().filter_map(|name| self.0.hosts.get(name)).for_each(|host| host.link().wants_lock = true);
        let sessions: Vec<Session> = names.iter().filter_map(|name| self.get(name).ok()).collect();
        // Runs that race meet at the first name. If each took all at once, both could end up with some.
        let Some((first, rest)) = sessions.split_first() else { return Ok(()) };
        self.take_lock(first).await?;
        join_all(rest.iter().map(|session| self.take_lock(session))).await.into_iter().collect()
    }

    /// The host's live session, or else a new one, which holds the lock if this run has asked for it.
    pub async fn reconnect(&self, name: &NodeName) -> Result<Session, Finding> {
        let unlisted = || Code::HostUnreachable.error(format!("{name} is not listed"), "add it to hosts").on(name);
        let host = self.0.hosts.get(name).ok_or_else(unlisted)?;
        let _connecting = host.connecting.lock().await;
        if let Ok(session) = self.get(name) {
            return Ok(session);
        }
        let mut connected = self.0.connector.connect(name, &host.ssh).await;
        let wants_lock = host.link().wants_lock;
        if wants_lock && let Ok(session) = connected.clone() {
            connected = self.take_lock(&session).await.map(|()| session);
        }
        host.link().session = connected.clone().map_err(|finding| finding.message);
        connected
    }

    /// Ends every session, which frees the locks.
    pub async fn close(&self) {
        self.0.hosts.values().for_each(|host| host.link().wants_lock = false);
        join_all(self.live().iter().map(Session::close)).await;
    }

    async fn take_lock(&self, session: &Session) -> Result<(), Finding> {
        let name = session.name();
        let finding = match session.call(TakeLock { holder: self.0.holder.clone(), name: name.clone() }).await {
            Ok(LockOutcome::Taken) => return Ok(()),
            Ok(LockOutcome::Busy { holder }) => Code::Locked.error(
                format!("{name} is locked by another run of Quorate: {holder}"),
                "wait for that run or stop it; the lock ends with it, or 30 s after its connection is lost",
            ),
            Ok(LockOutcome::SameMachine { name: other }) => Code::HostDuplicate
                .error(
                    format!("{name} and {other} are the same machine"),
                    "list each machine once, and check the ssh.host and address of both",
                )
                .on(&other),
            Err(error) => Code::HostUnreachable
                .error(format!("{name} could not be locked"), "run the command again")
                .detail(error.to_string()),
        };
        Err(finding.on(name))
    }
}

fn describe_this_run() -> String {
    let known_user = || nix::unistd::User::from_uid(nix::unistd::getuid()).ok().flatten().map(|user| user.name);
    let user = std::env::var("USER").ok().or_else(known_user).unwrap_or_else(|| nix::unistd::getuid().to_string());
    let machine = nix::unistd::gethostname().unwrap_or_default();
    let now = OffsetDateTime::now_utc();
    let (date, (hour, minute, second), pid) = (now.date(), now.to_hms(), std::process::id());
    format!("{user}@{}, pid {pid}, started {date} {hour:02}:{minute:02}:{second:02} UTC", machine.display())
}
