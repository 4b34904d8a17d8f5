//! Reads the member list from etcd's database, a bbolt file, for when no member runs to be asked.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use quorate_model::cluster::Member;

use super::{client, proto};

const MAGIC: u64 = 0xED0C_DAED;
const HEADER: usize = 16;
const ELEMENT: usize = 16;
const BRANCH: u64 = 1;
const LEAF: u64 = 2;
/// The list of buckets and that of members take a page or two. More is damage, which may lead in a circle.
const MOST_PAGES: usize = 64;
const LARGEST_PAGE: u64 = 1 << 16;

/// As the member last applied it. That may be behind its log, and behind the other members.
pub fn members(data_dir: &Path) -> Result<Vec<Member>> {
    let path = data_dir.join("member/snap/db");
    let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
    stored(&file).map(client::members).with_context(|| format!("{} has no readable list of members", path.display()))
}

fn stored(file: &File) -> Option<Vec<proto::Member>> {
    let page_size = number(&read(file, 0, 32)?, HEADER + 8, 4).filter(|size| *size <= LARGEST_PAGE)?;
    let database = Database { file, page_size };
    // Transactions write the two first pages in turn.
    let heads = [0, 1].into_iter().filter_map(|id| {
        let page = database.page(id).filter(|page| number(page, HEADER, 4) == Some(MAGIC))?;
        Some((number(&page, HEADER + 48, 8)?, number(&page, HEADER + 16, 8)?))
    });
    let buckets = database.entries(database.page(heads.max()?.1)?)?;
    let (_, bucket) = buckets.into_iter().find(|(name, _)| name == b"members")?;
    // A small bucket has no page of its own, and follows its header.
    let root = match number(&bucket, 0, 8)? {
        0 => bucket.get(16..)?.to_vec(),
        id => database.page(id)?,
    };
    database.entries(root)?.iter().map(|(_, member)| serde_json::from_slice(member).ok()).collect()
}

struct Database<'a> {
    file: &'a File,
    page_size: u64,
}

impl Database<'_> {
    fn page(&self, id: u64) -> Option<Vec<u8>> {
        let start = id.checked_mul(self.page_size)?;
        let overflow = number(&read(self.file, start, HEADER as u64)?, 12, 4)?;
        read(self.file, start, (overflow.min(MOST_PAGES as u64) + 1) * self.page_size)
    }

    /// The keys and values in the tree below a page.
    fn entries(&self, root: Vec<u8>) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
        let (mut pages, mut entries, mut visited) = (vec![root], Vec::new(), 0);
        while let Some(page) = pages.pop() {
            for at in (0..number(&page, 10, 2)? as usize).map(|index| HEADER + index * ELEMENT) {
                let size = |offset: usize| usize::try_from(number(&page, at + offset, 4)?).ok();
                visited += 1;
                match number(&page, 8, 2).filter(|_| visited <= MOST_PAGES * ELEMENT)? {
                    BRANCH if pages.len() < MOST_PAGES => pages.push(self.page(number(&page, at + 8, 8)?)?),
                    LEAF => {
                        let (key, rest) = page.get(at + size(4)?..)?.split_at_checked(size(8)?)?;
                        entries.push((key.to_vec(), rest.get(..size(12)?)?.to_vec()));
                    }
                    _ => return None,
                }
            }
        }
        Some(entries)
    }
}

fn read(file: &File, start: u64, length: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; usize::try_from(length).ok()?];
    file.read_exact_at(&mut bytes, start).ok().map(|()| bytes)
}

/// Little-endian, as on amd64 and arm64.
fn number(bytes: &[u8], at: usize, length: usize) -> Option<u64> {
    Some(bytes.get(at..at + length)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 512;

    fn leaf(key: &str, value: &[u8]) -> Vec<u8> {
        let element = [0, ELEMENT, key.len(), value.len()].map(|field| u32::try_from(field).unwrap().to_le_bytes());
        [&[0; 8][..], &[2, 0, 1, 0, 0, 0, 0, 0], &element.concat(), key.as_bytes(), value].concat()
    }

    fn head(transaction: u64, root: u64) -> Vec<u8> {
        [0, 0, MAGIC, PAGE as u64, root, 0, 0, 0, transaction].map(u64::to_le_bytes).concat()
    }

    #[test]
    fn the_newest_list_is_read_and_no_fuzzed_one_panics_or_hangs() {
        let listing = |name: &str| {
            let member = format!(r#"{{"id":7,"peerURLs":["https://a:2380"],"name":"{name}"}}"#);
            leaf("members", &[vec![0; 16], leaf("7", member.as_bytes())].concat())
        };
        let pages = [head(8, 2), head(9, 3), listing("old"), listing("new")];
        let whole: Vec<u8> = pages.iter().flat_map(|page| page.iter().copied().chain([0; PAGE]).take(PAGE)).collect();
        let data = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(data.path().join("member/snap")).unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(data.path().join("member/snap/db"), bytes).unwrap();
            members(data.path())
        };
        assert_eq!(read(&whole).unwrap()[0].name, "new");
        assert!(read(&whole[..PAGE]).is_err() && read(&[]).is_err());
        for (at, byte) in (0..80).chain(3 * PAGE..3 * PAGE + 90).flat_map(|at| [(at, 1), (at, 0xff)]) {
            let mut damaged = whole.clone();
            damaged[at] = byte;
            assert!(read(&damaged).unwrap_or_default().len() <= 1);
        }
        for damaged in quorate_model::testing::mutants(&whole) {
            assert!(read(&damaged).unwrap_or_default().len() <= 1, "{damaged:?}");
        }
    }
}
