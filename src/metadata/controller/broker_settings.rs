//! Finds the settings with which a node that is only a controller creates and replicates topics.
//!
//! Kafka takes most of them from a broker, so files often have them only there. A controller that went by its own would
//! keep fewer copies than the operator asked for.

use crate::config::{NodeConfig, Settings};
use crate::metadata::Image;

/// Returns `None` for a node that is a broker itself. Otherwise each setting comes from the broker with the lowest id
/// that was given it, or else from the controller, or else is the default for the number of registered brokers.
pub fn settings_from_brokers(config: &NodeConfig, image: &Image) -> Option<Settings> {
    if !config.is_controller_only {
        return None;
    }
    let mut settings = config.settings.clone();
    let brokers = image.nodes.values().filter(|node| node.is_broker());
    for given in brokers.clone().rev().flat_map(|node| &node.controller_settings) {
        if let Err(error) = settings.set(&given.name, &given.value) {
            tracing::warn!("ignoring a broker's setting: {error}");
        }
    }
    settings.apply_cluster_defaults(brokers.count());
    Some(settings)
}
