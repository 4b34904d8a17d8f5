//! Which runs count as unfinished.

use quorate_model::observed::unfinished::findings;
use quorate_model::stored::runs::*;

use crate::testing;
use crate::testing::{World, name};

#[test]
fn a_run_is_named_until_any_host_knows_that_it_has_ended() {
    let mut observed = World::running(&testing::cluster()).observed;
    let mut note = |host: &str, runs: Runs| {
        observed.facts.get_mut(&name(host)).unwrap().record.as_mut().unwrap().runs = runs;
        Vec::from_iter(findings(&observed, false, 600).into_iter().map(|finding| finding.message))
    };
    let begun = Runs::default().begin("quorate remove n5", 0);
    assert_eq!(note("n4", begun.clone()), [""; 0], "a worker's word does not count");
    assert_eq!(note("n1", begun.clone()), ["`quorate remove n5` began 10 minutes ago, and has not finished"]);
    assert_eq!(begun.end("quorate defrag"), None);
    assert_eq!(note("n2", begun.end(APPLY).unwrap()), [""; 0]);
}

use quorate_model::cluster::{DataIdentity, MemberId};
use quorate_model::stored::restoring::*;
use quorate_model::stored::{Epoch, Signed};

#[test]
fn the_mark_of_a_host_that_a_restore_went_on_without_is_void() {
    let mut observed = World::running(&testing::cluster()).observed;
    let (command, snapshot) = Default::default();
    let mark = Restoring { command, snapshot, is_founding: false, stage: Stage::Begun, since: 10 };
    observed.facts.get_mut(&name("n3")).unwrap().record.as_mut().unwrap().restoring = Some(mark);
    let mut counts = |number, member| {
        let members = [(name(member), DataIdentity { cluster_id: 1, id: MemberId(1) })].into();
        let epoch = Epoch { cluster: "id".into(), number, revision: 0, members, fork: None, fenced: [].into() };
        observed.epochs.newest = Some(Signed { epoch, proofs: Vec::new() });
        observed.restoring().is_some()
    };
    assert_eq!([counts(9, "n1"), counts(10, "n3"), counts(10, "n1")], [true, true, false]);
}
