//! Counts the work that templates do, and stops them at the limits.

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

use super::context;
use crate::limits;

#[derive(Default)]
pub struct Meter {
    variable: AtomicUsize,
    total: AtomicUsize,
}

impl Meter {
    pub fn start_variable(&self) {
        self.variable.store(0, Relaxed);
    }

    /// The limit that has been passed, if one has.
    pub fn passed(&self) -> Option<String> {
        if self.variable.load(Relaxed) > limits::STEPS_PER_VARIABLE {
            Some(format!("takes more than the limit of {} steps", limits::STEPS_PER_VARIABLE))
        } else {
            let passed = self.total.load(Relaxed) > limits::STEPS;
            passed.then(|| format!("brings all templates together past the limit of {} steps", limits::STEPS))
        }
    }

    pub fn spend(&self, steps: usize) -> Result<(), Error> {
        let steps = steps.min(limits::STEPS);
        self.variable.fetch_add(steps, Relaxed);
        self.total.fetch_add(steps, Relaxed);
        self.passed().map_or(Ok(()), |limit| Err(Error::new(ErrorKind::InvalidOperation, limit)))
    }

    pub fn spend_bytes(&self, bytes: usize) -> Result<(), Error> {
        self.spend(1 + bytes / 16)
    }

    pub fn count(&self, value: &Value) -> Result<(), Error> {
        self.count_at(value, 0, false)
    }

    /// Fails if any part is undefined.
    pub fn count_defined(&self, value: &Value) -> Result<(), Error> {
        self.count_at(value, 0, true)
    }

    fn count_at(&self, value: &Value, depth: usize, is_strict: bool) -> Result<(), Error> {
        self.spend_bytes(if depth > limits::NESTING { usize::MAX } else { value.as_str().map_or(0, str::len) })?;
        match value.kind() {
            // Looking inside would evaluate variables that nobody asked for.
            _ if context::is_lazy(value) => self.spend(value.len().unwrap_or(0)),
            ValueKind::Undefined if is_strict => Err(ErrorKind::UndefinedError.into()),
            ValueKind::Seq | ValueKind::Iterable => {
                value.try_iter()?.try_for_each(|item| self.count_at(&item, depth + 1, is_strict))
            }
            ValueKind::Map => value.try_iter()?.try_for_each(|key| {
                self.count_at(&key, depth + 1, is_strict)?;
                self.count_at(&value.get_item(&key)?, depth + 1, is_strict)
            }),
            _ => Ok(()),
        }
    }
}

/// A template's output, which takes no more than the limit.
#[derive(Default)]
pub struct Output(pub Vec<u8>);

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > limits::TEMPLATE_OUTPUT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
