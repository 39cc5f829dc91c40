//! Asks the cluster for its version and settings, so that a saved run says what it measured.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::client::{self, Cluster, Connection, Topic, api_versions_request};
use crate::config::{HTTP_ADDRESS_SETTING, VERSION_SETTING};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::resource_type;

type Settings = BTreeMap<String, String>;

/// The cluster under test. The settings are empty if its ACLs do not allow describing them.
#[derive(Serialize)]
pub struct ClusterInfo {
    id: Option<String>,
    brokers: usize,
    /// The release, if the brokers tell it, or else the level of Kafka's `metadata.version`.
    pub version: Option<String>,
    /// The settings of the broker that leads the topic's first partition.
    broker_settings: Settings,
    topic_settings: Settings,
}

impl ClusterInfo {
    pub fn read(cluster: &mut Cluster, topic: &Topic) -> client::Result<Self> {
        let metadata = cluster.metadata(Some(&[]))?;
        let leader = topic.leaders[0];
        let broker_settings = settings_of(
            cluster.broker(leader)?,
            resource_type::BROKER,
            &leader.to_string(),
        );
        let version = match broker_settings.get(VERSION_SETTING) {
            Some(version) => Some(format!("Raudal {version}")),
            None => metadata_version(cluster)?,
        };
        Ok(Self {
            id: metadata.cluster_id,
            brokers: metadata.brokers.len(),
            version,
            broker_settings,
            topic_settings: settings_of(cluster.broker(leader)?, resource_type::TOPIC, &topic.name),
        })
    }
}

/// Returns the address to which the broker's node has bound its HTTP port. It is empty if the node serves no HTTP, and
/// `None` if the broker does not tell.
pub fn http_address(connection: &mut Connection, broker: BrokerId) -> Option<String> {
    settings_of(connection, resource_type::BROKER, &broker.to_string()).remove(HTTP_ADDRESS_SETTING)
}

/// Returns the settings of a resource, or none if the broker does not describe them. A run does not need them.
fn settings_of(connection: &mut Connection, kind: i8, name: &str) -> Settings {
    let described = connection.describe_settings(kind, name).unwrap_or_default();
    // A broker withholds the value of a sensitive setting.
    let with_values = described
        .into_iter()
        .filter_map(|config| Some((config.name, config.value?)));
    with_values.collect()
}

fn metadata_version(cluster: &mut Cluster) -> client::Result<Option<String>> {
    /// The first version of ApiVersions whose response lists the features.
    const VERSION_WITH_FEATURES: i16 = 3;
    let response = cluster
        .any_broker()?
        .call_up_to(&api_versions_request(), VERSION_WITH_FEATURES)?;
    let mut features = response.finalized_features.into_iter();
    let feature = features.find(|feature| feature.name == "metadata.version");
    Ok(feature.map(|feature| format!("metadata.version level {}", feature.max_version_level)))
}
