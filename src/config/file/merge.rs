//! Merges the entries of the file, the variables and the flags, so that a stronger source replaces a weaker one.

use super::Property;
use crate::config::spelling;

/// Pairs of names for one setting. Either name in a stronger source replaces both in a weaker one.
const SYNONYMS: [[&str; 2]; 2] = [["log.dirs", "log.dir"], ["node.id", "broker.id"]];

/// Returns the entries that remain, in the order in which to apply them. `sources` are in rising precedence.
pub(super) fn merge(sources: Vec<Vec<Property>>) -> Vec<Property> {
    let mut merged = Vec::<Property>::new();
    for mut source in sources {
        let has_listeners = |entries: &[Property]| entries.iter().any(|entry| entry.name == "listeners");
        if has_listeners(&source) && has_listeners(&merged) {
            merged.retain(|weaker| !advertises_only_localhost(weaker));
        }
        merged.retain(|weaker| !source.iter().any(|entry| are_synonyms(&entry.name, &weaker.name)));
        source.sort_by_key(|entry| spelling::precedence(&entry.name));
        for entry in source {
            merged.retain(|earlier| earlier.name != entry.name);
            merged.push(entry);
        }
    }
    use_metadata_dir_of_controller(&mut merged);
    merged
}

/// A node that is only a controller has nothing but metadata, so `metadata.log.dir` is its data directory. It may be the
/// only one that the operator has put on a lasting volume.
fn use_metadata_dir_of_controller(entries: &mut Vec<Property>) {
    let is_role =
        |entry: &Property| entry.name == "process.roles" && entry.value.eq_ignore_ascii_case("controller");
    let is_dir = |entry: &Property| entry.name == "metadata.log.dir" && !entry.value.is_empty();
    if entries.iter().any(is_role) && entries.iter().any(is_dir) {
        entries.retain(|entry| !are_synonyms(&entry.name, "log.dirs"));
        for entry in entries.iter_mut().filter(|entry| is_dir(entry)) {
            "log.dirs".clone_into(&mut entry.name);
        }
    }
}

fn are_synonyms(one: &str, other: &str) -> bool {
    SYNONYMS
        .iter()
        .any(|names| names.contains(&one) && names.contains(&other))
}

/// A file of defaults, such as the image's, advertises its listeners as `localhost`. That line must go when those
/// listeners are replaced, or it would send the clients of the new ones to their own host.
fn advertises_only_localhost(entry: &Property) -> bool {
    entry.name == "advertised.listeners" && entry.items().all(|item| item.contains("://localhost:"))
}
