//! Reads an entry's value again while the node runs, which is how a renewed key or password is noticed.

use std::path::PathBuf;
use std::sync::Arc;

use super::providers::Providers;
use super::{ConfigFile, KafkaVariables, Origin, Property, Variables, merge, properties};

/// What the configuration was made from.
#[derive(Debug, Default)]
pub(super) struct Inputs {
    /// The properties file, unless there is none or it is a pipe and cannot be read again.
    pub path: Option<PathBuf>,
    /// The merged entries, with their placeholders.
    pub entries: Vec<Property>,
    pub variables: Variables,
}

impl Inputs {
    fn current_value(&self, name: &str) -> Result<String, String> {
        let mut entries = self.entries.clone();
        if let Some(path) = &self.path {
            entries.retain(|entry| entry.origin != Origin::File);
            entries = merge::merge(vec![properties::read(path)?, entries]);
        }
        self.read_password_files_again(&mut entries);
        let entry = entries
            .iter()
            .find(|entry| entry.name == name && !entry.value.is_empty())
            .ok_or("it is no longer set")?;
        Ok(Providers::new(&entries, &self.variables).resolve(entry)?.value)
    }

    /// Updates the passwords that come from the files which variables such as `KAFKA_SSL_KEY_CREDENTIALS` name.
    fn read_password_files_again(&self, entries: &mut [Property]) {
        let (current, _problems) = KafkaVariables::of(&self.variables).into_entries();
        for new in current {
            let is_same = |old: &&mut Property| old.name == new.name && old.location == new.location;
            if let Some(old) = entries.iter_mut().find(is_same) {
                old.value = new.value;
            }
        }
    }
}

impl ConfigFile {
    /// Returns a function that reads the file and the providers again, and returns the entry's value as it is then.
    pub(super) fn follow(&self, entry: &Property) -> impl Fn() -> Result<String, String> + use<> {
        let (inputs, name) = (Arc::clone(&self.inputs), entry.name.clone());
        move || inputs.current_value(&name)
    }
}
