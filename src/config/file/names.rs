//! Tells a misspelt setting, which stops the start, from a vendor's or a plugin's own, which is ignored.

use super::{ConfigFileError, Property, foreign, kafka_settings, names_for_flags};
use crate::config::{SettingError, spelling};
use crate::util::words::nearest_name;

const LISTENER_PREFIX: &str = "listener.name.";
/// Names that Kafka 4.4 does not declare, but that real files have and that are not mistakes. Most are from older
/// releases. The list needs only those that are close to a declared name, and those worth suggesting.
const ALSO_KNOWN: &str = "
    advertised.host.name advertised.port cluster.id config.providers fetch.min.bytes host.name
    inter.broker.protocol.version log.message.format.version port zookeeper.connect
";
/// An unknown name with one of these prefixes is a mistake, however far it is from a known name. Ignoring
/// `log.retention.days` would delete records early, and ignoring `ssl.client.authentication` would let everyone in.
const CLOSED_PREFIXES: [&str; 3] = ["log.retention.", "raudal.", "ssl.client."];
/// Topic settings that are mistaken for the broker's, whose names have `log.` in front. Ignoring them would delete
/// records that the operator meant to keep.
const RETENTION_OF_TOPICS: [&str; 3] = ["cleanup.policy", "retention.bytes", "retention.ms"];

pub(super) fn known() -> impl Iterator<Item = &'static str> {
    spelling::names()
        .chain(names_for_flags())
        .chain(foreign::names())
        .chain(kafka_settings::all().map(|setting| setting.name))
        .chain(ALSO_KNOWN.split_whitespace())
}

/// Returns whether `name` has the form of a setting's name. The rest of a value that has lost its `\` does not.
pub fn looks_like_setting(name: &str) -> bool {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_lowercase());
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    match name.split_once('.') {
        Some((first, _)) => is_word(first) && name.bytes().all(is_allowed),
        None => known().any(|known| known == name),
    }
}

/// Returns the names that the entry may set. Both a listener's name and a mechanism may follow `listener.name.`, so
/// each ending of such a name is a candidate.
fn candidates(name: &str) -> Vec<&str> {
    match name.strip_prefix(LISTENER_PREFIX) {
        Some(rest) => rest.match_indices('.').map(|(dot, _)| &rest[dot + 1..]).collect(),
        None => vec![name],
    }
}

/// Returns the setting that the unknown `name` was probably meant to be.
fn intended(name: &str) -> Option<&'static str> {
    let lower = name.to_ascii_lowercase().replace(['_', '-'], ".");
    // This also recognises a variable of Kafka's image that was pasted into the file.
    let plain = if name.starts_with("KAFKA_") {
        &lower["kafka.".len()..]
    } else {
        &lower
    };
    if RETENTION_OF_TOPICS.contains(&plain) {
        return known().find(|known| known.strip_prefix("log.") == Some(plain));
    }
    // Too many unrelated words are close to `port`.
    nearest_name(plain, known().filter(|known| *known != "port")).or_else(|| {
        let prefix = CLOSED_PREFIXES
            .iter()
            .find(|prefix| plain.starts_with(**prefix))?;
        known()
            .filter(|known| known.starts_with(prefix))
            .min_by_key(|known| strsim::osa_distance(plain, known))
    })
}

/// Fails if the entry's name is unknown and is close to a known one.
pub(super) fn check_not_misspelt(property: &Property) -> Result<(), ConfigFileError> {
    let name = &property.name;
    let candidates = candidates(name);
    if known().any(|known| candidates.contains(&known)) {
        return Ok(());
    }
    let two_words = name
        .match_indices('.')
        .nth(1)
        .map_or("", |(dot, _)| &name[..=dot]);
    let prefix = nearest_name(two_words, [LISTENER_PREFIX].into_iter()).filter(|prefix| *prefix != two_words);
    match candidates.into_iter().find_map(intended).or(prefix) {
        None => Ok(()),
        nearest => {
            let name = name.clone();
            Err(ConfigFileError::Entry(
                property.error(SettingError::Unknown { name, nearest }),
            ))
        }
    }
}
