//! What the uploads of one run share: their turns, and the digests of their files.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use quorate_shared::digest::sha256_of;
use tokio::sync::{OnceCell, Semaphore};
use tokio::task::spawn_blocking;

const AT_ONCE: usize = 12;

pub struct Uploads {
    pub turns: Semaphore,
    digests: Mutex<HashMap<PathBuf, Arc<OnceCell<String>>>>,
}

impl Default for Uploads {
    fn default() -> Self {
        Self { turns: Semaphore::new(AT_ONCE), digests: Mutex::default() }
    }
}

impl Uploads {
    /// Worked out once, however many hosts get the file. So all get the same bytes, or refuse them.
    pub async fn sha256(&self, path: &Path) -> io::Result<String> {
        let known = self.digests.lock().unwrap_or_else(PoisonError::into_inner).entry(path.into()).or_default().clone();
        let path = path.to_owned();
        known.get_or_try_init(|| async { spawn_blocking(move || sha256_of(&path)).await? }).await.cloned()
    }
}
