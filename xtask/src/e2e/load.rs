//! Clients that use the API throughout a change, and repeat no request that fails.

use std::fmt;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::kubectl::Kubectl;
use super::world::World;
use crate::lab::{Host, write_file};

const BALANCER: &str = "https://127.0.0.1:6445";
const WRITER: Host = Host(1);
const READER: Host = Host(2);

pub struct Load<'a> {
    world: &'a World,
    virtual_ip: &'a str,
    /// The requests a second through each balancer.
    rate: u32,
}

/// What one client saw.
pub struct Tally {
    way: String,
    requests: usize,
    failures: Vec<(Duration, String)>,
    /// The longest time between two good answers.
    pub gap: Duration,
}

pub struct Tallies {
    /// Secrets are written through n1's, and listed through n2's.
    pub balancers: [Tally; 2],
    pub virtual_ip: Tally,
}

impl<'a> Load<'a> {
    /// Gives the clients the administrator's credentials.
    pub fn prepare(world: &'a World, kubectl: &Kubectl, virtual_ip: &'a str, rate: u32) -> Result<Self> {
        let parts = [
            ("client.ca", "/clusters/0/cluster/certificate-authority-data"),
            ("client.crt", "/users/0/user/client-certificate-data"),
            ("client.key", "/users/0/user/client-key-data"),
        ];
        for (name, pointer) in parts {
            let pem = kubectl.pem(pointer)?;
            for folder in [world.path(""), world.lab.var_lib(READER)] {
                write_file(&folder.join(name), &pem)?;
            }
        }
        Ok(Self { world, virtual_ip, rate })
    }

    pub fn during<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Tallies)> {
        let (lab, stop, rate) = (&self.world.lab, AtomicBool::new(false), format!("{}/s", self.rate));
        let pause = Duration::from_secs(1) / self.rate;
        let local = format!("{BALANCER}/api/v1/namespaces/default/secrets?limit=20&");
        let outside = format!("https://{}:6443/api/v1/namespaces/default?", self.virtual_ip);
        let folder = self.world.path("").display().to_string();
        let (worked, [written, listed, asked]) = std::thread::scope(|scope| {
            let clients = [
                scope.spawn(|| write(lab.exec(WRITER), pause, &stop)),
                scope.spawn(|| ask(|| lab.exec(READER), "/var/lib", &local, &["--rate", &rate, "-m", "20"], &stop)),
                scope.spawn(|| ask(|| lab.operator(), &folder, &outside, &["--rate", "10/s", "-m", "3"], &stop)),
            ];
            let worked = work();
            stop.store(true, Ordering::Relaxed);
            (worked, clients.map(|client| client.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))))
        });
        let balancers =
            [Tally::of("writes through a balancer", written?)?, Tally::of("reads through a balancer", listed?)?];
        let tallies = Tallies {
            balancers,
            virtual_ip: Tally::of(&format!("reads from outside at {}", self.virtual_ip), asked?)?,
        };
        for tally in tallies.balancers.iter().chain([&tallies.virtual_ip]) {
            self.world.figure(tally.to_string());
            tally.failures.iter().take(6).for_each(|(at, line)| self.world.say(format!("  after {at:.1?}: {line}")));
        }
        Ok((worked?, tallies))
    }
}

impl Tally {
    fn of(way: &str, answers: Vec<(Duration, String)>) -> Result<Self> {
        let requests = answers.len();
        let (good, failures): (Vec<_>, Vec<_>) = answers.into_iter().partition(|(_, line)| line.starts_with("20"));
        let gap = good.windows(2).map(|pair| pair[1].0 - pair[0].0).max();
        let gap = gap.with_context(|| format!("no {way} succeeded: {:?}", failures.first()))?;
        Ok(Self { way: way.to_owned(), requests, failures, gap })
    }
}

impl Tallies {
    pub fn no_balancer_failed(&self) -> Result<()> {
        for tally in &self.balancers {
            ensure!(tally.failures.is_empty(), "{tally}");
        }
        Ok(())
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { way, requests, failures, gap } = self;
        write!(f, "{way}: {} of {requests} failed, longest gap {:.2} s", failures.len(), gap.as_secs_f64())
    }
}

/// Creates Secrets through one kubectl, which has the same HTTP client as the kubelets.
fn write(mut place: Command, pause: Duration, stop: &AtomicBool) -> Result<Vec<(Duration, String)>> {
    place.args(["kubectl", "create", "--kubeconfig=/etc/kubernetes/admin.conf", "--server", BALANCER]);
    place.args(["--validate=false", "--request-timeout=20s", "--filename=-"]);
    let mut kubectl = place.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (mut input, output) = kubectl.stdin.take().zip(kubectl.stdout.take()).context("no pipes")?;
    let (start, metadata) = (Instant::now(), json!({"generateName": "load-"}));
    let created = std::thread::spawn(move || {
        let lines = BufReader::new(output).lines().map_while(Result::ok);
        lines.map(|line| (start.elapsed(), format!("201 {line}"))).collect::<Vec<_>>()
    });
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"word": "plain-word"}});
    // It reads 4 KiB before it takes the input for a stream of JSON.
    writeln!(input, "{secret}{:4096}", "")?;
    let mut sent = 1;
    while !stop.load(Ordering::Relaxed) {
        writeln!(input, "{secret}")?;
        sent += 1;
        std::thread::sleep(pause);
    }
    drop(input);
    let said = String::from_utf8_lossy(&kubectl.wait_with_output()?.stderr).into_owned();
    let mut answers = created.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    answers.resize(sent, (start.elapsed(), format!("not created: {said}")));
    Ok(answers)
}

/// Keeps one connection for fifty requests, as long as it lasts. Gives the time and outcome of each one's end.
fn ask(
    place: impl Fn() -> Command,
    folder: &str,
    url: &str,
    options: &[&str],
    stop: &AtomicBool,
) -> Result<Vec<(Duration, String)>> {
    let (start, mut answers) = (Instant::now(), Vec::new());
    while !stop.load(Ordering::Relaxed) {
        let mut curl = place();
        // With HTTP/2, curl 7.88 fails a request that meets a server's orderly GOAWAY, which the server never took up.
        curl.args(["curl", "--http1.1", "--silent", "--write-out", "%{stderr}%{http_code} %{errormsg}\n"])
            .args(options);
        for (option, name) in [("--cacert", "ca"), ("--cert", "crt"), ("--key", "key")] {
            curl.args([option, &format!("{folder}/client.{name}")]);
        }
        let mut curl = curl.arg(format!("{url}n=[1-50]")).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        for line in BufReader::new(curl.stderr.take().context("no standard error")?).lines() {
            let line = line?;
            answers.push((start.elapsed(), line));
        }
        curl.wait()?;
    }
    Ok(answers)
}
