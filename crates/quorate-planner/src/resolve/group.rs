//! Sorts items by a key. Keys come out in their own order, and each key's items in the order that they came in.

use std::collections::BTreeMap;

pub fn grouped<K: Ord, V>(items: impl Iterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups = BTreeMap::<K, Vec<V>>::new();
    items.for_each(|(key, item)| groups.entry(key).or_default().push(item));
    groups
}

/// The keys that more than one item has, with those items.
pub fn repeated<K: Ord, V>(items: impl Iterator<Item = (K, V)>) -> impl Iterator<Item = (K, Vec<V>)> {
    grouped(items).into_iter().filter(|(_, items)| items.len() > 1)
}
