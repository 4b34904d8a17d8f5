//! The daemon's memory, and its balancer's throughput beside HAProxy's.

use anyhow::{Context, Result, ensure};

use super::median;
use crate::cluster_file::{PLANE, WORKER};
use crate::e2e::World;
use crate::lab::Host;
use crate::process::{Run, eventually};

pub const HOSTS: u8 = 2;
const SERVER: Host = Host(1);
const CLIENT: Host = Host(2);
const BALANCERS: [(&str, u16); 2] = [("Quorate", 6445), ("HAProxy", 8445)];
const ROUNDS: usize = 5;
/// What is asked for, and wrk's further options.
const LOADS: [(&str, &str, &str); 3] = [
    ("1 KiB answers", "small", "--connections 32"),
    ("1 KiB answers, a connection each", "small", "--connections 32 --header 'Connection: close'"),
    ("8 MiB answers", "large", "--connections 4"),
];

pub fn run(world: &mut World) -> Result<()> {
    world.apply(&world.file().with(&[SERVER], PLANE).with(&[CLIENT], WORKER))?;
    println!("Resident on a control plane: {:.1} MB", memory(world, SERVER, "VmRSS")?);
    println!("Resident on a worker: {:.1} MB", memory(world, CLIENT, "VmRSS")?);
    replace_api_server(world)?;
    start_haproxy(world)?;
    for (load, file, options) in LOADS {
        let mut rates = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (rates, (_, port)) in rates.iter_mut().zip(BALANCERS) {
                rates.push(requests_a_second(world, &format!("{options} http://127.0.0.1:{port}/{file}"))?);
            }
        }
        let [ours, theirs] = rates.map(median);
        let [(we, _), (they, _)] = BALANCERS;
        println!("{load}: {we} {ours:.0} a second, {they} {theirs:.0}, ratio {:.2}", ours / theirs);
    }
    println!("The most that was resident on that worker: {:.1} MB", memory(world, CLIENT, "VmHWM")?);
    Ok(())
}

pub fn memory(world: &World, host: Host, field: &str) -> Result<f64> {
    let script = format!("grep {field} /proc/$(systemctl show --value --property=MainPID quorate)/status");
    Ok(number_after(&world.lab.sh(host, &script)?, field)? * 1024.0 / 1e6)
}

/// The API server is far slower than either balancer, so nginx takes its port. With no TLS, the balancer is the limit.
fn replace_api_server(world: &World) -> Result<()> {
    world.install(SERVER, &["nginx"])?;
    for host in [CLIENT, SERVER] {
        world.lab.sh(host, "systemctl stop kubelet; pkill -KILL '^(kube-|coredns)' || true")?;
    }
    let config = "events {}\nhttp { access_log off; sendfile on; keepalive_requests 1000000;\n\
                  server { listen 6443; root /srv; } }\n";
    world.lab.exec(SERVER).args(["tee", "/etc/nginx/nginx.conf"]).feed(config.as_bytes())?;
    let start = "systemctl stop etcd; head -c 1K /dev/urandom >/srv/small; head -c 8M /dev/urandom >/srv/large
                 systemctl restart nginx";
    eventually("nginx to have the port", 20, || world.lab.sh(SERVER, start).map(drop))
}

fn start_haproxy(world: &World) -> Result<()> {
    world.install(CLIENT, &["haproxy", "wrk"])?;
    let (port, server) = (BALANCERS[1].1, SERVER.lan());
    let config = format!(
        "defaults\n mode tcp\n timeout connect 5s\n timeout client 1h\n timeout server 1h\n\
         listen api\n bind 127.0.0.1:{port}\n server api {server}:6443\n"
    );
    world.lab.exec(CLIENT).args(["tee", "/etc/haproxy/haproxy.cfg"]).feed(config.as_bytes())?;
    world.lab.sh(CLIENT, "systemctl restart haproxy").map(drop)
}

fn requests_a_second(world: &World, arguments: &str) -> Result<f64> {
    let report = world.lab.sh(CLIENT, &format!("wrk --threads 1 --duration 3s {arguments}"))?;
    ensure!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "requests failed:\n{report}");
    number_after(&report, "Requests/sec")
}

fn number_after(text: &str, label: &str) -> Result<f64> {
    let number = text.split_once(&format!("{label}:")).and_then(|(_, rest)| rest.split_whitespace().next());
    number.and_then(|number| number.parse().ok()).with_context(|| format!("no {label} in:\n{text}"))
}
