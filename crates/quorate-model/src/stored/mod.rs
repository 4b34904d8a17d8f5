//! What lies on disk. Every later release must read these formats.

pub mod backup;
mod backup_history;
pub mod checksums;
pub mod daemon;
pub mod epoch;
pub mod record;
pub mod recovery;
pub mod restoring;
pub mod rotation;
pub mod runs;
mod settings;

pub use self::backup::{
    Attempt, Backup, DIRECTORY, HISTORY, History, Latest, Manifest, SCHEDULE, Schedule, Series, Shelf, Shelves,
    Standing, Subject,
};
pub use self::checksums::*;
pub use self::daemon::{
    Candidacy, Config, Direct, Duties, EtcdAccess, OwnServer, RENEWAL_SIGNER, REREAD_EVERY, Renewal,
};
pub use self::epoch::{Epoch, FILE, Heard, Signed};
pub use self::record::{Claim, FormerServer, Founders, Identity, Owned, Record};
pub use self::recovery::*;
pub use self::restoring::*;
pub use self::rotation::{JOURNAL, Phase, Rotation, SIGNER};
pub use self::runs::*;
