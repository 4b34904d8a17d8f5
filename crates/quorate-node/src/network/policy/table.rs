//! What the kernel's table lacks after each change. A pod that comes or goes costs a look at the sets in use, however
//! many pods there are.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::compile::{Element, Rules, World, namespace_of, within};
use super::leases::Lease;
use super::nft::{self, SetNumbers};
use super::objects::{Namespace, Pod, Policy};
use crate::sys::api::{Change, Objects};

#[derive(Default)]
pub struct Table {
    pub world: World,
    /// Which kinds have been listed.
    listed: [bool; 3],
    /// The pods that name each address. For a moment it may be two.
    holders: BTreeSet<(IpAddr, String)>,
    /// `None` when what the kernel has is not known, and must be replaced whole.
    written: Option<Rules>,
    numbers: SetNumbers,
    last_number: u64,
    are_rules_stale: bool,
    /// By its set's number, whether an element is to be added or deleted.
    pending: BTreeMap<(u64, Element), bool>,
}

impl Table {
    pub fn forget_kernel(&mut self) {
        self.written = None;
    }

    pub fn leases(&mut self, leases: BTreeSet<Lease>) {
        self.are_rules_stale |= self.world.leases != leases;
        self.world.leases = leases;
    }

    pub fn pods(&mut self, change: Change<Pod>) {
        match change {
            Change::Listed(all) => {
                let held =
                    all.iter().flat_map(|(key, pod)| pod.addresses.iter().map(|address| (*address, key.clone())));
                (self.holders, self.world.pods, self.listed[0], self.written) = (held.collect(), all, true, None);
            }
            Change::Set(key, pod) if self.world.pods.get(&key) != pod.as_ref() => {
                self.are_rules_stale |= self.world.leases.iter().any(|lease| lease.pod == key);
                let new = pod.as_ref().map(|pod| pod.addresses.clone()).unwrap_or_default();
                let old = self.world.pods.get(&key).map(|pod| pod.addresses.clone()).unwrap_or_default();
                self.changing(&[&old[..], &new].concat(), |table| {
                    old.iter().for_each(|address| _ = table.holders.remove(&(*address, key.clone())));
                    table.holders.extend(new.iter().map(|address| (*address, key.clone())));
                    set(&mut table.world.pods, key, pod);
                });
            }
            _ => {}
        }
    }

    pub fn namespaces(&mut self, change: Change<Namespace>) {
        match change {
            Change::Listed(all) => (self.world.namespaces, self.listed[1], self.written) = (all, true, None),
            Change::Set(name, namespace) if self.world.namespaces.get(&name) != namespace.as_ref() => {
                let addresses =
                    Vec::from_iter(within(&self.world.pods, &name).flat_map(|(_, pod)| pod.addresses.clone()));
                self.changing(&addresses, |table| set(&mut table.world.namespaces, name, namespace));
            }
            _ => {}
        }
    }

    pub fn policies(&mut self, change: Change<Policy>) {
        match change {
            Change::Listed(all) => (self.world.policies, self.listed[2], self.are_rules_stale) = (all, true, true),
            Change::Set(key, policy) => {
                let is_near = self.world.leases.iter().any(|lease| namespace_of(&lease.pod) == namespace_of(&key));
                self.are_rules_stale |= is_near || self.world.policies.len() <= 1;
                set(&mut self.world.policies, key, policy);
            }
            Change::Quiet => {}
        }
    }

    /// Notes what `change` does to the elements with these addresses.
    fn changing(&mut self, addresses: &[IpAddr], change: impl FnOnce(&mut Self)) {
        let before = self.elements_with(addresses);
        change(self);
        let after = self.elements_with(addresses);
        for element in before.symmetric_difference(&after) {
            if self.pending.remove(element).is_none() {
                self.pending.insert(*element, after.contains(element));
            }
        }
    }

    fn elements_with(&self, addresses: &[IpAddr]) -> BTreeSet<(u64, Element)> {
        let mut all = BTreeSet::new();
        for &address in addresses {
            let holders = self.holders.range((address, String::new())..).take_while(|(own, _)| *own == address);
            for (key, pod) in holders.filter_map(|(_, key)| self.world.pods.get_key_value(key)) {
                for (group, number) in &self.numbers {
                    let elements = self.world.elements(group, key, pod).into_iter().filter(|(own, _)| *own == address);
                    all.extend(elements.map(|element| (*number, element)));
                }
            }
        }
        all
    }

    pub fn is_listed(&self) -> bool {
        self.listed.iter().all(|listed| *listed)
    }

    pub fn has_policies(&self) -> bool {
        self.written.as_ref().is_some_and(|rules| !rules.is_open)
    }

    /// One transaction that brings the kernel up to date, which is then taken as done. `None` until all is listed.
    pub fn transaction(&mut self, ipvs_services: &[IpNet]) -> Option<String> {
        self.is_listed().then_some(())?;
        let (mut script, pending) = (String::new(), std::mem::take(&mut self.pending));
        if self.written.is_none() {
            (script, self.numbers, self.are_rules_stale) = (nft::fresh_table(ipvs_services), SetNumbers::new(), true);
        } else {
            for ((number, element), is_added) in pending {
                script += &nft::elements(if is_added { "add" } else { "delete" }, number, [element]);
            }
        }
        let rules = std::mem::take(&mut self.are_rules_stale).then(|| self.world.rules());
        let Some(rules) = rules.filter(|rules| Some(rules) != self.written.as_ref()) else { return Some(script) };

        let mut unused = std::mem::take(&mut self.numbers);
        for group in rules.groups() {
            let number = unused.remove(group).unwrap_or_else(|| {
                self.last_number += 1;
                script += &nft::add_sets(self.last_number, group);
                script += &nft::elements("add", self.last_number, self.world.members(group));
                self.last_number
            });
            self.numbers.insert(group.clone(), number);
        }
        script += &nft::chains(&rules, &self.numbers);
        script.extend(unused.into_values().map(nft::delete_sets));
        self.written = Some(rules);
        Some(script)
    }
}

fn set<T>(objects: &mut Objects<T>, key: String, object: Option<T>) {
    match object {
        Some(object) => objects.insert(key, object),
        None => objects.remove(&key),
    };
}
