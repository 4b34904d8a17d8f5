//! The built-in pod network: its throughput, and its policies in a large cluster.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};

use super::daemon::memory;
use super::median;
use crate::cluster_file::{ALL_ROLES, ClusterFile, WORKER};
use crate::e2e::pods::{self, Pod, policy};
use crate::e2e::{World, artifacts_with_charts, measure, pack_flannel};
use crate::lab::{Host, Lab};
use crate::prepare::ARCH;
use crate::process::{Run, eventually};

const HOSTS: [Host; 2] = [Host(1), Host(2)];
const ROUNDS: usize = 7;

fn file(world: &World) -> ClusterFile {
    world.file().with(&HOSTS[..1], ALL_ROLES).with(&HOSTS[1..], WORKER)
}

/// Of one TCP connection, for a second and a half.
fn gigabits(from: &Pod, to: &Pod) -> Result<f64> {
    let ((mut near, mut far), began) = (from.connect(to)?, Instant::now());
    let sender = std::thread::spawn(move || {
        let block = vec![0; 128 << 10];
        while began.elapsed() < Duration::from_millis(1500) && near.write_all(&block).is_ok() {}
    });
    let (mut buffer, mut bytes) = (vec![0; 128 << 10], 0);
    while let length @ 1.. = far.read(&mut buffer)? {
        bytes += length;
    }
    sender.join().ok();
    Ok(bytes as f64 * 8e-9 / began.elapsed().as_secs_f64())
}

fn typical(from: &Pod, to: &Pod) -> Result<f64> {
    (0..ROUNDS).map(|_| gigabits(from, to)).collect::<Result<_>>().map(median)
}

/// Also as a share of what the hosts themselves carry at that moment, since the machine's speed drifts.
fn beside_hosts(from: &Pod, to: &Pod) -> Result<[f64; 2]> {
    let (near, far) = (Pod::of_host(HOSTS[0])?, Pod::of_host(HOSTS[1])?);
    let pair = |_| gigabits(from, to).and_then(|own| Ok((own, own / gigabits(&near, &far)?)));
    let (rates, shares) = (0..2 * ROUNDS).map(pair).collect::<Result<(Vec<_>, Vec<_>)>>()?;
    Ok([rates, shares].map(median))
}

/// Selects every pod of its namespace, and lets in those with one label.
fn letting_in(name: &str, app: &str) -> Value {
    let peers = json!([{"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": app}}}]);
    policy(name, &json!({"podSelector": {}, "ingress": [{"from": peers}]}))
}

pub fn throughput(lab: &Lab, quorate: &Path) -> Result<()> {
    let [tunnelled, share] = measure(lab, quorate, 2, |world| {
        let kubectl = world.build(&file(world))?;
        let [from, to] = pods::start(&kubectl, [("from", HOSTS[0]), ("to", HOSTS[1])])?;
        let policies = Vec::from_iter(
            (0..100).map(|n| letting_in(&format!("p{n:02}"), &if n == 99 { "from".into() } else { format!("a{n}") })),
        );
        let mut rates = [Vec::new(), Vec::new()];
        // In turn, since the machine's speed drifts.
        for _ in 0..3 {
            rates[0].push(typical(&from, &to)?);
            pods::apply(&kubectl, &policies)?;
            std::thread::sleep(Duration::from_secs(2));
            rates[1].push(typical(&from, &to)?);
            kubectl.command("delete --raw /apis/networking.k8s.io/v1/namespaces/default/networkpolicies").run()?;
            std::thread::sleep(Duration::from_secs(2));
        }
        let [plain, guarded] = rates.map(median);
        println!("Plain routes: {plain:.2} Gbit/s; with 100 policies {guarded:.2}, ratio {:.2}", guarded / plain);
        kubectl.command("annotate node n2 --overwrite quorate/pod-link=none").run()?;
        eventually("the tunnel", 10, || world.lab.sh(HOSTS[0], "ip route | grep quorate-vx"))?;
        beside_hosts(&from, &to)
    })?;
    println!("VXLAN: {tunnelled:.2} Gbit/s, {share:.2} of the hosts' own");
    measure(lab, quorate, 2, |world| {
        let Some(upstream) = world.upstream() else { return Ok(()) };
        let artifacts = artifacts_with_charts(world, &upstream)?;
        pack_flannel(lab, &artifacts.join(ARCH).join("images"), &upstream)?;
        let kubectl =
            world.build(&file(world).set("network.plugin", "flannel").set("artifacts.directory", json!(artifacts)))?;
        let [from, to] = pods::start(&kubectl, [("from", HOSTS[0]), ("to", HOSTS[1])])?;
        let [flannel, theirs] = beside_hosts(&from, &to)?;
        println!("flannel's VXLAN: {flannel:.2} Gbit/s, {theirs:.2} of the hosts' own; ratio {:.2}", share / theirs);
        Ok(())
    })
}

/// Through `kubectl proxy`, since starting kubectl takes longer than what is measured.
fn request(socket: &Path, method: &str, path: &str, body: &Value) -> Result<()> {
    let (body, kind) = (body.to_string(), if method == "PATCH" { "merge-patch+json" } else { "json" });
    let head = format!(
        "{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/{kind}\r\nContent-Length: {}",
        body.len()
    );
    let mut proxy = UnixStream::connect(socket)?;
    proxy.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
    let answer = std::io::read_to_string(proxy)?;
    ensure!(answer.starts_with("HTTP/1.0 20"), "{answer}");
    Ok(())
}

/// Pods beyond the two real ones are objects with addresses, which no scheduler takes up.
pub fn at_scale(world: &mut World) -> Result<()> {
    const POLICIES: &str = "/apis/networking.k8s.io/v1/namespaces";
    let kubectl = world.build(&file(world))?;
    let [from, to] = pods::start(&kubectl, [("from", HOSTS[0]), ("to", HOSTS[1])])?;
    let socket = world.path("proxy");
    let mut proxy = world.lab.operator();
    proxy.args(["setpriv", "--pdeathsig=KILL"]).arg(world.lab.kubernetes_program(world.version, "kubectl"));
    let mut proxy = proxy
        .arg("--kubeconfig")
        .arg(world.path("kubeconfig"))
        .args(["proxy", "--unix-socket"])
        .arg(&socket)
        .stdout(Stdio::null())
        .spawn()?;
    let send = |method: &str, path: &str, body: &Value| request(&socket, method, path, body);
    let namespace = |n: usize| if n == 0 { "default".to_owned() } else { format!("team-{n}") };
    for n in 1..10 {
        eventually("a namespace", 10, || {
            send("POST", "/api/v1/namespaces", &json!({"metadata": {"name": namespace(n)}}))
        })?;
    }
    let add = |n: usize| {
        let (space, name) = (namespace(n % 10), format!("p{n}"));
        let mut pod = pods::object(&format!("{space}/{name}"), HOSTS[0]);
        pod["metadata"]["labels"] = json!({"app": format!("a{}", n / 10 % 100), "app.kubernetes.io/part-of": space, "pod-template-hash": "5d8f7c9b64"});
        (pod["spec"]["nodeName"], pod["spec"]["schedulerName"]) = (Value::Null, json!("none"));
        eventually("a pod", 30, || send("POST", &format!("/api/v1/namespaces/{space}/pods"), &pod))?;
        let address = format!("10.244.{}.{}", 100 + n / 250, 1 + n % 250);
        send(
            "PATCH",
            &format!("/api/v1/namespaces/{space}/pods/{name}/status"),
            &json!({"status": {"podIP": address, "podIPs": [{"ip": address}]}}),
        )?;
        if n % 100 < 10 {
            send(
                "POST",
                &format!("{POLICIES}/{space}/networkpolicies"),
                &letting_in(&format!("{space}/{name}"), &format!("a{}", n / 100)),
            )?;
        }
        anyhow::Ok(())
    };
    let ticks = || -> Result<f64> {
        let script = "cut -d' ' -f14-17 /proc/$(systemctl show --value --property=MainPID quorate)/stat";
        Ok(world.lab.sh(HOSTS[1], script)?.split_whitespace().filter_map(|ticks| ticks.parse::<f64>().ok()).sum())
    };
    for range in [0..1000, 1000..10_000] {
        std::thread::scope(|scope| {
            let workers = [0, 1, 2, 3].map(|own| {
                let (range, add) = (range.clone(), &add);
                scope.spawn(move || range.filter(|n| n % 4 == own).try_for_each(add))
            });
            workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| anyhow!("a thread panicked"))?)
        })?;
        let mut seconds = Vec::new();
        for _ in 0..ROUNDS {
            eventually("the pod to be closed", 30, || {
                if from.reaches(&to)? { Err(anyhow!("it is open")) } else { Ok(()) }
            })?;
            let began = Instant::now();
            send("POST", &format!("{POLICIES}/default/networkpolicies"), &letting_in("timed", "from"))?;
            let listener = to.inside(|| Ok(std::net::TcpListener::bind((to.addresses[0], 0))?))?;
            let address = listener.local_addr()?;
            from.inside(|| {
                while std::net::TcpStream::connect_timeout(&address, Duration::from_millis(20)).is_err() {
                    ensure!(began.elapsed().as_secs() < 30, "the policy does not hold");
                }
                Ok(())
            })?;
            seconds.push(began.elapsed().as_secs_f64());
            send("DELETE", &format!("{POLICIES}/default/networkpolicies/timed"), &json!({}))?;
        }
        let before = ticks()?;
        for n in 0..100 {
            send(
                "PATCH",
                "/api/v1/namespaces/team-1/pods/p1",
                &json!({"metadata": {"labels": {"app": format!("a{}", (n + 1) % 2)}}}),
            )?;
            std::thread::sleep(Duration::from_millis(80));
        }
        let (each, longest) = ((ticks()? - before) / 10.0, seconds.iter().copied().fold(0.0, f64::max));
        println!(
            "{} pods and {} policies: a policy holds after {:.2} s, at most {longest:.2}; a pod's change takes {each:.1} ms of processor time; at most {:.1} MB",
            range.end,
            range.end / 10,
            median(seconds),
            memory(world, HOSTS[1], "VmHWM")?
        );
    }
    proxy.kill()?;
    proxy.wait().map(drop).map_err(Into::into)
}
