//! Pods whose networks the tests enter themselves, so that hundreds of paths take a moment.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use super::Kubectl;
use crate::lab::Host;
use crate::prepare::TEST_IMAGE;
use crate::process::{Run, eventually};

const ARRIVES_WITHIN: Duration = Duration::from_millis(350);
const SCTP: i32 = 132;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Port {
    Tcp(u16),
    Udp(u16),
    Sctp(u16),
}

pub struct Pod {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub addresses: Vec<IpAddr>,
    network: File,
}

/// It sleeps under its own name, by which its process is found. Its label `app` is its name.
pub fn object(name: &str, host: Host) -> Value {
    let (namespace, own) = name.split_once('/').unwrap_or(("default", name));
    let args = ["sh", "-c", "/bin/busybox sleep inf; :", &format!("lab-pod={name}")];
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": namespace, "name": own, "labels": {"app": own}},
        "spec": {
            "nodeName": host.name(),
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "sleep", "image": TEST_IMAGE, "imagePullPolicy": "Never", "args": args}],
        },
    })
}

/// Pods are refused until their namespace has its service account.
pub fn apply(kubectl: &Kubectl, items: &[Value]) -> Result<()> {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
    let apply = || kubectl.command("apply --server-side --validate=false -f -").feed(list.as_bytes());
    eventually("the objects to be accepted", 60, apply).map(drop)
}

pub fn policy(name: &str, spec: &Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

pub fn start<const N: usize>(kubectl: &Kubectl, pods: [(&str, Host); N]) -> Result<[Pod; N]> {
    apply(kubectl, &pods.map(|(name, host)| object(name, host)))?;
    let pods = pods.iter().map(|(name, _)| Pod::find(kubectl, name)).collect::<Result<Vec<_>>>()?;
    pods.try_into().map_err(|_| anyhow!("a pod is missing"))
}

fn any_address(like: IpAddr, port: u16) -> SocketAddr {
    SocketAddr::new(if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }, port)
}

impl Pod {
    pub fn find(kubectl: &Kubectl, name: &str) -> Result<Self> {
        let (namespace, own) = name.split_once('/').unwrap_or(("default", name));
        eventually(&format!("the pod {name}"), 90, || {
            let mark = format!("lab-pod={name}\0");
            let is_own = |path: &std::path::PathBuf| {
                fs::read(path.join("cmdline")).is_ok_and(|line| line.ends_with(mark.as_bytes()))
            };
            let process =
                fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).find(is_own).context("it has no process")?;
            let status = kubectl.get(&format!("pod {own} --namespace={namespace}"))?["status"].take();
            let addresses = status["podIPs"]
                .as_array()
                .context("it has no address")?
                .iter()
                .filter_map(|own| own["ip"].as_str()?.parse().ok());
            Ok(Self {
                name: name.to_owned(),
                addresses: addresses.collect(),
                network: File::open(process.join("ns/net"))?,
            })
        })
    }

    /// Stands for a pod on the host's own network.
    pub fn of_host(host: Host) -> Result<Self> {
        let network = File::open(format!("/run/netns/{}", host.namespace()))?;
        Ok(Self { name: host.name(), addresses: vec![host.lan().parse()?], network })
    }

    /// A socket that is made there stays there.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let enter = || setns(&self.network, CloneFlags::CLONE_NEWNET).map_err(Into::into).and_then(|()| work());
        std::thread::scope(|scope| scope.spawn(enter).join()).map_err(|_| anyhow!("a thread panicked"))?
    }

    /// Both ends of a new connection from here.
    pub fn connect(&self, to: &Self) -> Result<(TcpStream, TcpStream)> {
        let listener = to.inside(|| Ok(TcpListener::bind((to.addresses[0], 0))?))?;
        let near = self.inside(|| Ok(TcpStream::connect_timeout(&listener.local_addr()?, Duration::from_secs(3))?))?;
        let far = listener.accept()?.0;
        for end in [&near, &far] {
            end.set_read_timeout(Some(Duration::from_secs(10)))?;
            end.set_write_timeout(Some(Duration::from_secs(10)))?;
        }
        Ok((near, far))
    }

    pub fn reaches(&self, to: &Self) -> Result<bool> {
        Ok(!arrivals(&[(self, to, to.addresses[0], Port::Tcp(80))])?.is_empty())
    }
}

fn socket(address: IpAddr, port: Port) -> Result<Socket> {
    let domain = Domain::for_address(SocketAddr::new(address, 0));
    let socket = match port {
        Port::Tcp(_) => Socket::new(domain, Type::STREAM, None),
        Port::Udp(_) => Socket::new(domain, Type::DGRAM, None),
        // The machine's kernel need not have SCTP.
        Port::Sctp(_) => Socket::new(domain, Type::RAW, Some(SCTP.into())),
    }?;
    socket.set_nonblocking(true)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() && !matches!(port, Port::Sctp(_)) {
        socket.set_only_v6(true)?;
    }
    Ok(socket)
}

/// The first packet of an association. It ends with `mark`.
fn sctp_init(from: u16, to: u16, mark: [u8; 4]) -> Vec<u8> {
    let chunk = [1, 0, 0, 20, 1, 2, 3, 4, 0, 1, 0, 0, 0, 1, 0, 1];
    let mut packet = [&from.to_be_bytes()[..], &to.to_be_bytes(), &[0; 8], &chunk, &mark].concat();
    let step = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    let crc32c = !packet.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), step));
    packet[8..12].copy_from_slice(&crc32c.to_le_bytes());
    packet
}

/// From a pod to a pod, by an address that may be a Service's.
pub type Path<'a> = (&'a Pod, &'a Pod, IpAddr, Port);

/// The places in `paths` of those on which a new connection gets through. All are tried at once.
pub fn arrivals(paths: &[Path]) -> Result<BTreeSet<usize>> {
    // A port that was used a moment ago would pass as a known connection.
    static NEXT_PORT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(0);
    let (mut listening, mut listeners, mut dials) = (BTreeSet::new(), Vec::new(), Vec::new());
    for &(_, to, address, port) in
        paths.iter().filter(|(_, to, address, port)| listening.insert((&to.name, address.is_ipv4(), *port)))
    {
        let listener = to.inside(|| socket(address, port))?;
        if let Port::Tcp(number) | Port::Udp(number) = port {
            listener.bind(&any_address(address, number).into())?;
        }
        if let Port::Tcp(_) = port {
            listener.listen(128)?;
        }
        listeners.push(listener);
    }
    for (place, &(from, _, address, port)) in paths.iter().enumerate() {
        let (dial, mark) = (from.inside(|| socket(address, port))?, (place as u32).to_be_bytes());
        let own = 1024 + NEXT_PORT.fetch_add(1, std::sync::atomic::Ordering::Relaxed) % 30_000;
        let at = |port| SocketAddr::new(address, port).into();
        if !matches!(port, Port::Sctp(_)) {
            dial.bind(&any_address(address, own).into())?;
        }
        // A failure shows as nothing arriving.
        match port {
            Port::Tcp(number) => drop(dial.connect(&at(number))),
            Port::Udp(number) => drop(dial.send_to(&mark, &at(number))),
            Port::Sctp(number) => drop(dial.send_to(&sctp_init(own, number, mark), &at(0))),
        }
        dials.push(dial);
    }
    let (began, mut arrived, mut buffer) = (Instant::now(), BTreeSet::new(), [0; 128]);
    while arrived.len() < paths.len() && began.elapsed() < ARRIVES_WITHIN {
        std::thread::sleep(Duration::from_millis(5));
        arrived.extend(dials.iter().enumerate().filter(|(_, dial)| dial.peer_addr().is_ok()).map(|(place, _)| place));
        for mut listener in &listeners {
            while let Some(mark) = listener.read(&mut buffer).ok().and_then(|length| buffer[..length].last_chunk()) {
                arrived.insert(u32::from_be_bytes(*mark) as usize);
            }
        }
    }
    Ok(arrived)
}
