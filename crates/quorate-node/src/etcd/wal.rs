//! Reads etcd's write-ahead log, which needs no running member.

use std::fs::{self, File};
use std::io::{BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use prost::Message;
use quorate_model::cluster::{DataIdentity, LogPosition, MemberId};

const METADATA: i64 = 1;
const ENTRY: i64 = 2;
const STATE: i64 = 3;
const CHECKSUM: i64 = 4;
const SNAPSHOT: i64 = 5;
/// Far above any request that etcd accepts, so a longer record is a damaged length.
const MAX_RECORD_BYTES: u64 = 256 << 20;

#[derive(Clone, Message)]
struct Record {
    #[prost(int64, tag = "1")]
    kind: i64,
    /// Runs over the data of this record and of all before it.
    #[prost(uint32, tag = "2")]
    checksum: u32,
    #[prost(bytes = "vec", tag = "3")]
    data: Vec<u8>,
}

#[derive(Clone, Message)]
struct Metadata {
    #[prost(uint64, tag = "1")]
    member_id: u64,
    #[prost(uint64, tag = "2")]
    cluster_id: u64,
}

#[derive(Clone, Message)]
struct Entry {
    #[prost(uint64, tag = "2")]
    term: u64,
    #[prost(uint64, tag = "3")]
    index: u64,
    /// 0 for a request, as against a change of members.
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(bytes = "vec", tag = "4")]
    data: Vec<u8>,
}

/// Only a request of the v2 API has this field, whether it is wrapped or not.
#[derive(Clone, Message)]
struct V2Request {
    #[prost(bytes = "vec", tag = "2")]
    method: Vec<u8>,
}

#[derive(Clone, Message)]
struct Snapshot {
    #[prost(uint64, tag = "1")]
    index: u64,
    #[prost(uint64, tag = "2")]
    term: u64,
}

#[derive(Clone, Message)]
struct State {
    #[prost(uint64, tag = "3")]
    commit: u64,
}

/// The last index that the member knew to be committed.
pub fn committed(data_dir: &Path) -> Result<u64> {
    for segment in segments(data_dir)?.iter().rev() {
        if let Some(record) = records(segment)?.filter(|record| record.kind == STATE).last() {
            return Ok(State::decode(&record.data[..])?.commit);
        }
    }
    Ok(0)
}

/// Whose data this is. `None` without a log, which is also how etcd decides that a member is new.
pub fn identity(data_dir: &Path) -> Result<Option<DataIdentity>> {
    let segments = segments(data_dir)?;
    let Some(newest) = segments.last() else { return Ok(None) };
    // Each segment begins with a checksum and the metadata.
    for segment in segments.iter().rev() {
        if let Some(record) = records(segment)?.take(2).find(|record| record.kind == METADATA) {
            let metadata = Metadata::decode(&record.data[..])?;
            return Ok(Some(DataIdentity { cluster_id: metadata.cluster_id, id: MemberId(metadata.member_id) }));
        }
    }
    bail!("etcd's log {} is damaged: it names no member", newest.display())
}

/// Where the log ends, committed or not.
pub fn last_position(data_dir: &Path) -> Result<LogPosition> {
    let mut snapshot = LogPosition::default();
    for segment in segments(data_dir)?.iter().rev() {
        let mut last = None;
        for record in records(segment)? {
            match record.kind {
                // A later entry replaces those from its index on, so the last one written ends the log.
                ENTRY => last = Some(Entry::decode(&record.data[..])?),
                SNAPSHOT => {
                    let Snapshot { term, index } = Snapshot::decode(&record.data[..])?;
                    snapshot = snapshot.max(LogPosition { term, index });
                }
                _ => {}
            }
        }
        if let Some(Entry { term, index, .. }) = last {
            return Ok(snapshot.max(LogPosition { term, index }));
        }
    }
    Ok(snapshot)
}

/// The index of the last request of the v2 API, if one follows the index `after`.
pub fn last_v2_entry(data_dir: &Path, after: u64) -> Result<Option<u64>> {
    for segment in segments(data_dir)?.iter().rev() {
        let (mut last, mut is_far_enough) = (None, false);
        for record in records(segment)?.filter(|record| record.kind == ENTRY) {
            let Entry { index, kind, data, .. } = Entry::decode(&record.data[..])?;
            let is_v2 = kind == 0 && V2Request::decode(&data[..]).is_ok_and(|request| !request.method.is_empty());
            last = (is_v2 && index > after).then_some(index).or(last);
            is_far_enough |= index <= after;
        }
        if last.is_some() || is_far_enough {
            return Ok(last);
        }
    }
    Ok(None)
}

/// Oldest first.
fn segments(data_dir: &Path) -> Result<Vec<PathBuf>> {
    let folder = data_dir.join("member/wal");
    let entries = match fs::read_dir(&folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.with_context(|| format!("cannot read {}", folder.display()))?,
    };
    let mut paths: Vec<PathBuf> = entries.map(|entry| entry.map(|entry| entry.path())).collect::<Result<_, _>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "wal"));
    paths.sort();
    Ok(paths)
}

/// Ends at the zeros that etcd allocates ahead, or at a record that a crash has torn.
fn records(segment: &Path) -> Result<impl Iterator<Item = Record>> {
    let mut file = BufReader::new(File::open(segment).with_context(|| format!("cannot read {}", segment.display()))?);
    let mut checksum = 0;
    Ok(std::iter::from_fn(move || {
        let mut frame = [0; 8];
        file.read_exact(&mut frame).ok()?;
        // The top byte says how much padding follows the record.
        let padding = if frame[7] & 0x80 == 0 { 0 } else { i64::from(frame[7] & 7) };
        let length = u64::from_le_bytes(frame) & (u64::MAX >> 8);
        if !(1..=MAX_RECORD_BYTES).contains(&length) {
            return None;
        }
        let mut bytes = vec![0; usize::try_from(length).ok()?];
        file.read_exact(&mut bytes).ok()?;
        file.seek_relative(padding).ok()?;
        let record = Record::decode(&bytes[..]).ok()?;
        checksum = if record.kind == CHECKSUM { record.checksum } else { crc32c(checksum, &record.data) };
        (checksum == record.checksum).then_some(record)
    }))
}

fn crc32c(before: u32, data: &[u8]) -> u32 {
    static TABLE: std::sync::LazyLock<[u32; 256]> = std::sync::LazyLock::new(|| {
        std::array::from_fn(|byte| (0..8).fold(byte as u32, |crc, _| (crc >> 1) ^ (0x82F6_3B78 * (crc & 1))))
    });
    let table = &*TABLE;
    !data.iter().fold(!before, |crc, &byte| table[usize::from(crc as u8 ^ byte)] ^ (crc >> 8))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(term: u64, index: u64) -> (i64, Vec<u8>) {
        (ENTRY, Entry { term, index, ..Entry::default() }.encode_to_vec())
    }

    /// Writes a segment of member 7 in cluster 9.
    fn write_segment(data_dir: &Path, sequence: u64, body: &[(i64, Vec<u8>)]) -> PathBuf {
        let head = [(CHECKSUM, Vec::new()), (METADATA, Metadata { member_id: 7, cluster_id: 9 }.encode_to_vec())];
        let (mut bytes, mut checksum) = (Vec::new(), 1234);
        for (kind, data) in head.iter().chain(body).cloned() {
            checksum = crc32c(checksum, &data);
            let record = Record { kind, checksum, data }.encode_to_vec();
            let padding = record.len().next_multiple_of(8) - record.len();
            let mark = if padding == 0 { 0 } else { (0x80 | padding as u64) << 56 };
            bytes.extend((record.len() as u64 | mark).to_le_bytes());
            bytes.extend(record.into_iter().chain(vec![0; padding]));
        }
        let path = data_dir.join(format!("member/wal/{sequence:016x}-{:016x}.wal", 0));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    #[test]
    fn the_checksum_is_castagnolis() {
        assert_eq!(crc32c(crc32c(0, b"1234"), b"56789"), 0xE306_9283);
    }

    #[test]
    fn a_damaged_log_is_not_taken_for_no_data() {
        let data = tempfile::tempdir().unwrap();
        assert_eq!(identity(data.path()).unwrap(), None);
        let segment = write_segment(data.path(), 0, &[]);
        assert_eq!(identity(data.path()).unwrap(), Some(DataIdentity { cluster_id: 9, id: MemberId(7) }));
        fs::write(segment, [0xff; 64]).unwrap();
        assert!(identity(data.path()).is_err());
    }

    #[test]
    fn the_log_ends_at_the_last_whole_entry_or_a_later_snapshot() {
        let data = tempfile::tempdir().unwrap();
        let end = || last_position(data.path()).map(|end| (end.term, end.index)).unwrap();
        let segment = write_segment(data.path(), 0, &[entry(2, 8), entry(2, 9), entry(3, 8), entry(3, 0x5a)]);
        assert_eq!(end(), (3, 0x5a));

        let mut bytes = fs::read(&segment).unwrap();
        *bytes.iter_mut().rfind(|byte| **byte == 0x5a).unwrap() = 0x5b;
        fs::write(segment, bytes).unwrap();
        write_segment(data.path(), 1, &[]);
        assert_eq!(end(), (3, 8));

        write_segment(data.path(), 2, &[(SNAPSHOT, Snapshot { term: 4, index: 500 }.encode_to_vec())]);
        assert_eq!(end(), (4, 500));
    }

    #[test]
    fn fuzzed_logs_end_no_later_than_the_whole_one() {
        let data = tempfile::tempdir().unwrap();
        let state = (STATE, State { commit: 8 }.encode_to_vec());
        let snapshot = (SNAPSHOT, Snapshot { term: 1, index: 7 }.encode_to_vec());
        let segment = write_segment(data.path(), 0, &[snapshot, entry(2, 8), state, entry(3, 9)]);
        for bytes in quorate_model::testing::mutants(&fs::read(&segment).unwrap()) {
            fs::write(&segment, &bytes).unwrap();
            // No checksum covers a record's kind, so an entry may pass for a snapshot, but with the numbers that it had.
            assert!(last_position(data.path()).ok().is_none_or(|end| end.term.max(end.index) <= 9), "{bytes:?}");
            assert!(committed(data.path()).unwrap_or(0) <= 9, "{bytes:?}");
            assert!(identity(data.path()).ok().flatten().is_none_or(|own| own.id == MemberId(7)), "{bytes:?}");
            assert_eq!(last_v2_entry(data.path(), 0).unwrap_or(None), None, "{bytes:?}");
        }
    }
}
