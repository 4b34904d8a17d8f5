//! etcd: its quorum and members, its alarms and database, and its disks.

use std::net::IpAddr;

use quorate_model::base::{Code, ETCD_PEER_PORT, Finding, NodeName, counted, is_loopback, list, log, megabytes};
use quorate_model::cluster::{Member, majority};
use quorate_model::observed::EtcdView;
use quorate_model::observed::installation::host_of;

use super::{Chart, Examination, ExaminedHost, Part, components, signature};
use crate::plan::membership::roster;

/// etcd logs each sync that takes over a second. This many, in so many seconds, are no accident.
const SLOW_LINES: (usize, u64) = (3, 600);
/// Fewer syncs say little, since a start has slow ones.
const ENOUGH_SYNCS: u64 = 500;

pub fn diagnose(examination: &Examination, view: &EtcdView, chart: &mut Chart) {
    let mut etcd = Etcd { examination, view, chart };
    let hosts = || examination.hosts.iter().filter(|(_, host)| host.setup.member.is_some());
    // An API server that is ready has just read through the quorum.
    let is_lost = !view.has_quorum() && examination.nodes.is_none() && hosts().next().is_some();
    etcd.never_started(is_lost);
    etcd.alarms();
    etcd.split();
    hosts().for_each(|(name, host)| etcd.complaints(name, host));
    // Without a quorum, a member does not become ready, and the kubelet ends it.
    let (waiting, failing): (Vec<_>, Vec<_>) = hosts().partition(|(_, host)| is_lost && only_lacks_quorum(host));
    failing.into_iter().for_each(|(name, host)| etcd.process(name, host));
    etcd.members(is_lost);
    if is_lost {
        etcd.no_quorum();
    }
    waiting.into_iter().for_each(|(name, host)| etcd.process(name, host));
    for (name, host) in hosts() {
        etcd.settings(name, host);
        etcd.database(name, host);
        etcd.disk(name, host);
    }
}

fn only_lacks_quorum(host: &ExaminedHost) -> bool {
    host.etcd_component().is_some_and(|component| {
        let words = signature::last_words(&component.log, component.running);
        let was_ended = component.pod.is_some() && words.iter().any(|line| line.text.contains("received signal"));
        let was_electing = words.iter().any(|line| line.text.contains("is starting a new election"));
        (component.running && !components::is_failing(component)) || (was_ended && was_electing)
    })
}

struct Etcd<'a> {
    examination: &'a Examination,
    view: &'a EtcdView,
    chart: &'a mut Chart,
}

impl<'a> Etcd<'a> {
    fn host(&self, member: &Member) -> Option<&'a NodeName> {
        self.examination.host_of_member(self.view, member)
    }

    fn survivor(&self) -> Option<&'a NodeName> {
        let with_data = || self.view.hosts.iter().find(|(_, local)| local.data.is_some());
        self.view.witness().or_else(with_data).map(|(name, _)| name)
    }

    fn recover(&self) -> String {
        self.survivor().map_or("run `quorate recover`".to_owned(), |name| format!("run `quorate recover {name}`"))
    }

    fn remove(&self, member: &Member) -> String {
        let via = self.survivor().map_or(String::new(), |name| format!(" on {name}"));
        format!("run `quorate remove {0}`, or `etcdctl member remove {0}`{via}", member.id)
    }

    fn never_started(&mut self, is_lost: bool) {
        let voters = roster::voters(self.view).count();
        let is_ghost = |voter: &&Member| voter.name.is_empty() && self.view.live(voter.id).is_none();
        let ghosts: Vec<&Member> = roster::voters(self.view).filter(is_ghost).collect();
        let running = roster::voters(self.view).filter(|voter| self.view.live(voter.id).is_some()).count();
        // With the others down too, taking it away would not be enough.
        let is_the_cause = is_lost && running.max(1) >= majority(voters - ghosts.len());
        for ghost in ghosts {
            let meant_for = self.host(ghost).filter(|name| Some(*name) != self.survivor());
            let at = list(&ghost.peer_urls);
            let finding = if is_lost {
                let message = format!("etcd has lost its quorum to a voter that was added at {at} and never started");
                let needs = format!("etcd needs {} of its {voters} voters; this one is {}", majority(voters), ghost.id);
                Code::VoterNeverStarted.error(message, self.recover()).detail(needs)
            } else {
                let message = format!("etcd counts a voter that was added at {at} and never started");
                Code::VoterNeverStarted
                    .error(message, self.remove(ghost))
                    .detail(format!("etcd has {}", self.view.quorum()))
            };
            let finding = finding
                .on_all(meant_for)
                .seen_from(self.survivor().filter(|_| is_lost))
                .details(meant_for.map(|name| format!("that address leads to {name}")));
            self.chart.add(finding).breaking(is_the_cause.then_some(Part::Quorum));
        }
    }

    fn split(&mut self) {
        let (Some(rival), Some((witness, _))) = (roster::rival(self.view), self.view.witness()) else { return };
        let message = format!("etcd on {rival} and etcd on {witness} each have a quorum, and not the same one");
        let fix = "stop etcd on the side to give up, and move its data folder away";
        let finding = Code::TwoEtcdClusters.error(message, fix).on_all([rival, witness]);
        let ends = self.view.hosts.keys().map(|name| Part::Port(name.clone(), ETCD_PEER_PORT));
        self.chart.add(finding).breaking(ends);
    }

    /// A removed member that cannot reach the others is never told, and runs on without serving.
    fn removed(&mut self, name: &NodeName, host: &ExaminedHost) {
        let held = host.etcd.as_ref().filter(|local| !local.has_quorum).and_then(roster::identity);
        let Some((cluster, id)) = held.filter(|_| self.view.has_quorum()) else { return };
        if Some(cluster) == roster::cluster_id(self.view) && roster::member(self.view, id).is_none() {
            let message = format!("etcd on {name} runs as the member {id}, which was removed from the cluster");
            let fix = format!("join {name} again as a new member, with no data: `quorate apply` does that");
            self.chart.add(Code::MemberRemoved.error(message, fix).on(name)).breaking([Part::of(name, "etcd")]);
        }
    }

    /// A member that refuses a peer is not the one at fault.
    fn complaints(&mut self, name: &NodeName, host: &ExaminedHost) {
        let Some(component) = host.etcd_component().filter(|component| component.running) else { return };
        let Some(known) = signature::lasting("etcd", &component.log) else { return };
        let mut finding = known.finding(name, &format!("etcd on {name}"));
        let words = known.quote.split(|letter: char| !letter.is_ascii_hexdigit() && !".:".contains(letter));
        let mut addresses = words.filter(|word| word.parse::<IpAddr>().is_ok_and(|address| !address.is_loopback()));
        let peer = addresses.find_map(|address| self.examination.host_at(address).filter(|peer| *peer != name));
        if let Some(peer) = peer.filter(|_| finding.code == Code::PeerCertificateRefused) {
            finding.hosts.clear();
            finding = finding.on(peer).seen_from([name]);
        }
        let ends: Vec<Part> = finding.hosts.iter().map(|end| Part::Port(end.clone(), ETCD_PEER_PORT)).collect();
        self.chart.add_after(finding, ends.first().cloned()).breaking(ends);
    }

    fn process(&mut self, name: &NodeName, host: &ExaminedHost) {
        let (Some(member), Some(_)) = (&host.setup.member, &host.components) else { return };
        let (component, local) = (host.etcd_component(), host.etcd.as_ref());
        if member.is_set_aside {
            let finding =
                Code::ComponentDown.error(format!("the manifest of etcd on {name} is set aside"), self.recover());
            return self.chart.add(finding.on(name)).breaking([Part::of(name, "etcd")]);
        }
        if local.is_some_and(|local| local.status.is_some()) || !component.is_none_or(components::is_failing) {
            return self.removed(name, host);
        }
        let beneath = if member.is_pod { components::under_pods(name) } else { Vec::new() };
        components::failure(name, "etcd", component, beneath.into_iter().chain([Part::Quorum]).collect(), self.chart);
    }

    fn suspects(host: Option<&NodeName>) -> Vec<Part> {
        let of = |name: &NodeName| {
            let sight = Part::Sight(name.clone(), "etcd".to_owned());
            [Part::Host(name.clone()), Part::of(name, "etcd"), sight, Part::Port(name.clone(), ETCD_PEER_PORT)]
        };
        host.into_iter().flat_map(of).collect()
    }

    fn members(&mut self, is_lost: bool) {
        for member in self.view.members() {
            let (host, label) = (self.host(member), roster::label(self.view, member));
            let metrics = self.examination.hosts.values().filter_map(|host| host.metrics.as_ref());
            let is_seen = host.is_some_and(|name| {
                self.view.hosts.contains_key(name) || self.examination.silent.get(name).is_some_and(|host| host.is_down)
            });
            // Of a member on a host that cannot be examined, only its peers can tell.
            let is_vouched_for = !is_seen && metrics.into_iter().any(|metrics| metrics.connected.contains(&member.id));
            let finding = if member.learner {
                self.learner(member, host)
            } else if is_lost || member.name.is_empty() || self.view.is_healthy(member) || is_vouched_for {
                self.peer_urls(member, host);
                continue;
            } else {
                let fix = format!("bring it back; if it is gone for good, {}", self.remove(member));
                Code::VoterDown
                    .error(format!("the etcd voter {label} takes no part in the quorum"), fix)
                    .on_all(host)
                    .detail(format!("it is at {}; etcd has {}", list(&member.peer_urls), self.view.quorum()))
            };
            // A leftover learner stays in the way, whatever becomes of its host.
            let suspects = if member.learner { Vec::new() } else { Self::suspects(host) };
            self.chart.add_after(finding, suspects);
        }
    }

    fn learner(&self, member: &Member, host: Option<&NodeName>) -> Finding {
        let component = host.and_then(|name| self.examination.hosts.get(name)?.etcd_component());
        let at = list(&member.peer_urls);
        let finding = match (self.view.live(member.id), component.filter(|component| component.running)) {
            (Some(_), _) => {
                let fix =
                    "if no join is under way, run `quorate apply`, which promotes a learner once it has caught up";
                Code::LearnerNotPromoted.warning(format!("the etcd member at {at} runs, and is still a learner"), fix)
            }
            (None, Some(component)) => {
                let fix = "wait for it; `quorate apply` shows how far it is, and waits for as long as data moves";
                let message =
                    format!("the etcd learner at {at} runs and does not answer, as while it receives the database");
                let size = self
                    .view
                    .witness()
                    .and_then(|(_, local)| local.status.as_ref())
                    .map(|status| megabytes(status.db_size));
                let restarts = (component.pod.is_some() && component.restarts > 0).then(|| {
                    format!(
                        "the kubelet has restarted it {}; its startup probe ends a transfer after 6 minutes",
                        counted(component.restarts as usize, "time")
                    )
                });
                Code::LearnerNotPromoted
                    .warning(message, fix)
                    .details(size.map(|size| format!("the database has {size}")))
                    .details(restarts)
            }
            (None, None) => {
                let message = format!("a failed join has left an etcd learner at {at}, so no other member can join");
                Code::LearnerLeftover
                    .warning(message, self.remove(member))
                    .detail("kubeadm says \"too many learner members\" or \"can only promote a learner member\"")
            }
        };
        finding.on_all(host)
    }

    fn peer_urls(&mut self, member: &Member, host: Option<&NodeName>) {
        let (label, known) = (roster::label(self.view, member), list(&member.peer_urls));
        let own = host.and_then(|name| self.examination.hosts.get(name)?.setup.member.as_ref());
        let own = own.map(|setup| setup.peer_urls.as_slice()).unwrap_or_default();
        let update = format!("`etcdctl member update {} --peer-urls=URL`", member.id);
        if member.peer_urls.iter().all(|url| is_loopback(host_of(url.as_str()))) && !member.name.is_empty() {
            let message =
                format!("the etcd member {label} has the peer URL {known}, so no second member could reach it");
            let fix = format!("listen for peers on the host's own address, and give etcd that URL with {update}");
            self.chart.add(Code::PeerUrlLoopback.warning(message, fix).on_all(host));
        } else if !own.is_empty()
            && !member.name.is_empty()
            && !member.peer_urls.iter().any(|url| own.iter().any(|own| own == url.as_str()))
        {
            let message = format!("etcd knows {label} as {known}, but its settings give {}", list(own));
            let finding = Code::PeerUrlDiffers.warning(message, format!("set it back, or tell etcd with {update}"));
            self.chart.add(finding.on_all(host));
        }
    }

    fn no_quorum(&mut self) {
        let hosts = self.examination.hosts.iter().filter(|(_, host)| host.setup.member.is_some()).map(|(name, _)| name);
        let mut hosts: Vec<&NodeName> = hosts.collect();
        let others: Vec<&NodeName> = roster::voters(self.view)
            .filter_map(|voter| self.host(voter))
            .filter(|name| !hosts.contains(name))
            .collect();
        hosts.extend(others);
        let condition = |name: &&NodeName| match self.view.hosts.get(*name) {
            None => format!("{name} does not answer"),
            Some(local) if local.status.is_some() => format!("{name} reaches no majority of the voters"),
            Some(_) => format!("etcd on {name} does not answer"),
        };
        let strangers = roster::voters(self.view).filter(|voter| self.host(voter).is_none());
        let fix = format!("bring the failed members back, or {}", self.recover());
        let finding = Code::NoQuorum
            .error("etcd has no quorum, so the cluster takes no writes", fix.clone())
            .on_all(hosts.iter().copied())
            .details(hosts.iter().map(condition))
            .details(
                strangers.map(|voter| format!("the voter at {} is on no host that answers", list(&voter.peer_urls))),
            );
        let suspects = [Part::Quorum].into_iter().chain(hosts.iter().flat_map(|name| Self::suspects(Some(name))));
        let has_ghost = self.chart.breaker(&Part::Quorum).is_some();
        let entry = self.chart.add_after(finding, suspects.collect::<Vec<_>>());
        entry.breaking([Part::Quorum]);
        // The cause may be past mending, so this symptom keeps its own way out.
        if !has_ghost {
            entry.finding.fix = fix;
        }
    }

    fn alarms(&mut self) {
        let errors =
            self.view.hosts.values().filter_map(|local| local.status.as_ref()).flat_map(|status| &status.errors);
        let errors: Vec<&String> = errors.collect();
        let raisers = |alarm: &str| -> Option<Vec<&'a NodeName>> {
            let raised: Vec<&&String> = errors.iter().filter(|error| error.contains(alarm)).collect();
            let has_raised =
                |member: &&Member| raised.iter().any(|error| error.contains(&format!(":{} ", member.id.0)));
            (!raised.is_empty())
                .then(|| self.view.members().iter().filter(has_raised).filter_map(|member| self.host(member)).collect())
        };
        let (full, corrupt) = (raisers("NOSPACE"), raisers("CORRUPT"));
        if let Some(hosts) = full {
            let fix = "run `quorate defrag`; or compact, defragment every member and run `etcdctl alarm disarm`. If the data still does not fit, raise the quota";
            let sizes =
                self.examination.hosts.iter().filter_map(|(name, host)| Some(format!("{name}: {}", size(host)?)));
            let finding = Code::EtcdSpaceAlarm.error("etcd has raised its NOSPACE alarm, and refuses all writes", fix);
            self.chart.add(finding.on_all(hosts).details(sizes)).breaking([Part::Quorum, Part::Api]);
        }
        if let Some(hosts) = corrupt {
            let fix = "remove the member whose data differs and join it again, and then run `etcdctl alarm disarm`";
            let finding =
                Code::EtcdCorruptAlarm.error("etcd has raised its CORRUPT alarm, and refuses reads and writes", fix);
            self.chart.add(finding.on_all(hosts)).breaking([Part::Quorum, Part::Api]);
        }
    }

    fn settings(&mut self, name: &NodeName, host: &ExaminedHost) {
        if host.setup.member.as_ref().is_some_and(|member| member.forces_new_cluster) {
            let message =
                format!("etcd on {name} still has --force-new-cluster, so its next restart drops every other member");
            let log = host.etcd_component().map(|component| component.log.as_slice()).unwrap_or_default();
            let loss = log.iter().rfind(|line| line.text.contains("discarding uncommitted WAL entries"));
            let finding = Code::ForceNewClusterLeft.error(message, "take the flag away now");
            self.chart.add(finding.on(name).details(loss.map(|line| format!("| {}", log::quote(&line.text)))));
        }
    }

    fn database(&mut self, name: &NodeName, host: &ExaminedHost) {
        let (Some(member), Some(status), Some(size)) =
            (&host.setup.member, host.etcd.as_ref().and_then(|local| local.status.as_ref()), size(host))
        else {
            return;
        };
        let defragment = "defragment the members one at a time";
        if status.errors.iter().any(|error| error.contains("NOSPACE")) {
            return;
        }
        if status.db_size >= member.quota / 5 * 4 {
            let message = format!("the etcd database on {name} is near its quota, at which writes stop");
            let fix = format!("{defragment}; if most of it is in use, delete objects or raise quota-backend-bytes");
            self.chart.add(Code::EtcdQuotaNear.warning(message, fix).on(name).detail(size));
        } else if roster::is_mostly_empty(status) {
            let message = format!("the etcd database on {name} is mostly free space, which slows joins and backups");
            self.chart.add(Code::EtcdFragmented.warning(message, defragment).on(name).detail(size));
        }
    }

    fn disk(&mut self, name: &NodeName, host: &ExaminedHost) {
        let log = host.etcd_component().map(|component| component.log.as_slice()).unwrap_or_default();
        // The second is how etcd 3.4 puts it.
        let is_slow = |text: &str| text.contains("slow fdatasync") || text.contains("wal: sync duration of");
        let slow: Vec<_> = log.iter().filter(|line| line.age <= SLOW_LINES.1 && is_slow(&line.text)).collect();
        let logged = (slow.len() >= SLOW_LINES.0)
            .then(|| format!("{} took over 1 s in the last 10 minutes", counted(slow.len(), "sync")));
        let metrics = host.metrics.as_ref().filter(|one| one.syncs >= ENOUGH_SYNCS && one.slow_syncs * 50 >= one.syncs);
        let counted =
            metrics.map(|one| format!("{} of {} syncs since it started took over 128 ms", one.slow_syncs, one.syncs));
        if logged.is_some() || counted.is_some() {
            let fix = "give etcd a disk of its own, on which a sync takes under 10 ms";
            let finding = Code::DiskSlow.warning(format!("the disk of etcd on {name} is slow"), fix);
            self.chart.add(finding.on(name).details(logged).details(counted));
        }
    }
}

fn size(host: &ExaminedHost) -> Option<String> {
    let (quota, status) = (host.setup.member.as_ref()?.quota, host.etcd.as_ref()?.status.as_ref()?);
    let [size, in_use, quota] = [status.db_size, status.db_size_in_use, quota].map(megabytes);
    Some(format!("{size} on disk, {in_use} in use, of a quota of {quota}"))
}
