//! Combines the sources of a setting's value in order of precedence, and describes them for DescribeConfigs.

use super::topic::overlay;
use super::{
    GROUP_NUMBERS, GROUP_OPTIONS, INERT_SETTINGS, InertSetting, Kind, NodeConfig, Overrides, Setting,
    Settings, TOPIC_SETTINGS, TOPIC_SWITCHES, TopicSetting,
};
use crate::protocol::ids::BrokerId;

// DescribeConfigs lists these facts about a node among its settings, for tools such as `raudal bench`.
pub const VERSION_SETTING: &str = "raudal.version";
pub const HTTP_ADDRESS_SETTING: &str = "raudal.http.address";

/// Returns a flag's value as it is written on the command line.
fn flag_value(value: impl clap::ValueEnum) -> String {
    value
        .to_possible_value()
        .map(|value| value.get_name().to_owned())
        .unwrap_or_default()
}

/// Where a setting's value comes from. The discriminants are the source codes of DescribeConfigs. An earlier
/// variant takes precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The value was set for the group.
    Group = 8,
    /// The value was set for the topic.
    Topic = 1,
    /// The value was altered for this node while it ran.
    Node = 2,
    /// The value was altered for the whole cluster.
    Cluster = 3,
    /// The value was set when the node started, by the operator or by the node itself, as in `apply_cluster_defaults`.
    Broker = 4,
    Default = 5,
}

/// One setting, as DescribeConfigs reports it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DescribedSetting {
    pub name: &'static str,
    pub kind: Kind,
    pub help: &'static str,
    pub is_alterable: bool,
    /// The value in each source that has one. The first is in force. The list is never empty.
    pub sources: Vec<SourcedValue>,
}

/// The value that one source gives to a setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourcedValue {
    pub source: Source,
    /// The setting's name in that source. A topic setting has another name among the broker's settings.
    pub name: &'static str,
    pub value: String,
}

/// The layers that make up a node's broker settings. Each field overrides the ones before it.
#[derive(Clone, Copy)]
pub struct SettingLayers<'a> {
    /// The settings that the node started with.
    pub started: &'a Settings,
    /// The settings that have been altered for the whole cluster.
    pub cluster: &'a Overrides,
    /// The settings that have been altered for this node.
    pub node: &'a Overrides,
}

impl SettingLayers<'_> {
    /// Returns the broker settings that are in force.
    pub fn settings(&self) -> Settings {
        overlay(
            self.started,
            self.cluster
                .iter()
                .chain(self.node)
                .map(|(name, value)| (name.as_str(), value)),
        )
    }

    fn describe(&self, setting: &'static Setting) -> DescribedSetting {
        let Setting { name, kind, help, .. } = *setting;
        let values = [
            (Source::Node, self.node.get(name).cloned()),
            (Source::Cluster, self.cluster.get(name).cloned()),
            (
                Source::Broker,
                self.started.is_given(name).then(|| setting.text_in(self.started)),
            ),
            (Source::Default, Some(setting.default_text())),
        ];
        let sources = values
            .into_iter()
            .filter_map(|(source, value)| {
                Some(SourcedValue {
                    source,
                    name,
                    value: value?,
                })
            })
            .collect();
        DescribedSetting {
            name,
            kind,
            help,
            is_alterable: setting.is_alterable(),
            sources,
        }
    }

    /// Describes every setting of a topic that has these `overrides`.
    pub fn describe_topic(&self, overrides: &Overrides) -> Vec<DescribedSetting> {
        let inherited =
            (TOPIC_SETTINGS.iter()).map(|&TopicSetting { name, broker_name }| (name, broker_name));
        let switches =
            (TOPIC_SWITCHES.iter()).map(|switch| (switch.name, Kind::Boolean, "false", switch.help));
        let inert = (INERT_SETTINGS.iter())
            .map(|&InertSetting { name, kind, default }| (name, kind, default, "Has no effect in Raudal."));
        self.describe_resource(Source::Topic, overrides, inherited, switches.chain(inert))
    }

    /// Describes every setting of a group that has these `overrides`.
    pub fn describe_group(&self, overrides: &Overrides) -> Vec<DescribedSetting> {
        let inherited = (GROUP_NUMBERS.iter()).map(|number| (number.name, number.broker_name));
        let others =
            (GROUP_OPTIONS.iter()).map(|option| (option.name, option.kind, option.default, option.help));
        self.describe_resource(Source::Group, overrides, inherited, others)
    }

    /// Describes the settings of a topic or a group. `inherited` pairs a setting's name with the broker setting that
    /// gives its default. Each of the `others` has a name, a kind, a default and a help text of its own.
    fn describe_resource(
        &self,
        source: Source,
        overrides: &Overrides,
        inherited: impl Iterator<Item = (&'static str, &'static str)>,
        others: impl Iterator<Item = (&'static str, Kind, &'static str, &'static str)>,
    ) -> Vec<DescribedSetting> {
        let inherited = inherited.filter_map(|(name, broker_name)| {
            Some(DescribedSetting {
                name,
                is_alterable: true,
                ..self.describe(Setting::named(broker_name).ok()?)
            })
        });
        let others = others.map(|(name, kind, default, help)| {
            let sources = vec![SourcedValue {
                source: Source::Default,
                name,
                value: default.to_owned(),
            }];
            DescribedSetting {
                name,
                kind,
                help,
                is_alterable: true,
                sources,
            }
        });
        let mut all: Vec<_> = inherited.chain(others).collect();
        for described in &mut all {
            if let Some(value) = overrides.get(described.name) {
                let own = SourcedValue {
                    source,
                    name: described.name,
                    value: value.clone(),
                };
                described.sources.insert(0, own);
            }
        }
        all
    }

    /// Describes the settings that have been altered for the whole cluster.
    pub fn describe_cluster(&self) -> Vec<DescribedSetting> {
        let layers = SettingLayers {
            node: &Overrides::new(),
            ..*self
        };
        self.cluster
            .keys()
            .filter_map(|name| Some(layers.describe(Setting::named(name).ok()?)))
            .collect()
    }

    /// Describes every broker setting, and the ids and the directory that Kafka also reports as settings.
    pub fn describe_broker(&self, config: &NodeConfig, broker: BrokerId) -> Vec<DescribedSetting> {
        let identity = [
            (
                "broker.id",
                Kind::Int,
                "The id of the shard that answers.",
                broker.to_string(),
            ),
            (
                "node.id",
                Kind::Int,
                "The id of the node that answers.",
                config.node_id.to_string(),
            ),
            (
                "log.dirs",
                Kind::List,
                "The data directories that hold replicas.",
                config.log_dirs_text(),
            ),
            (
                VERSION_SETTING,
                Kind::String,
                "The node's release.",
                env!("CARGO_PKG_VERSION").to_owned(),
            ),
            (
                "raudal.fsync",
                Kind::String,
                "The value of --fsync.",
                flag_value(config.fsync),
            ),
            (
                "raudal.append.io",
                Kind::String,
                "The value of --append-io.",
                flag_value(config.append_io),
            ),
            (
                HTTP_ADDRESS_SETTING,
                Kind::String,
                "The address of the HTTP port. It is empty if the node serves no HTTP.",
                config
                    .http_address
                    .map(|address| address.to_string())
                    .unwrap_or_default(),
            ),
        ];
        let identity = identity.into_iter().map(|(name, kind, help, value)| {
            let sources = vec![SourcedValue {
                source: Source::Broker,
                name,
                value,
            }];
            DescribedSetting {
                name,
                kind,
                help,
                is_alterable: false,
                sources,
            }
        });
        identity
            .chain(Settings::ALL.iter().map(|setting| self.describe(setting)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::TopicSettings;

    fn overrides(name: &str, value: &str) -> Overrides {
        Overrides::from([(name.to_owned(), value.to_owned())])
    }

    #[test]
    fn a_topic_value_beats_the_nodes_the_clusters_the_flags_and_the_default() {
        let mut started = Settings::default();
        started.set("log.roll.ms", "5").unwrap();
        let cluster = overrides("log.roll.ms", "6");
        let node = overrides("log.roll.ms", "7");
        let layers = SettingLayers {
            started: &started,
            cluster: &cluster,
            node: &node,
        };
        let own = overrides("segment.ms", "9");
        assert_eq!(TopicSettings::new(&layers.settings(), &own).segment_ms, 9);
        assert_eq!(
            TopicSettings::new(&layers.settings(), &Overrides::new()).segment_ms,
            7
        );
        let described = layers.describe_topic(&own);
        assert_eq!(
            described.len(),
            TOPIC_SETTINGS.len() + TOPIC_SWITCHES.len() + INERT_SETTINGS.len()
        );
        let sources = &described
            .iter()
            .find(|described| described.name == "segment.ms")
            .unwrap()
            .sources;
        let sources: Vec<_> = sources
            .iter()
            .map(|sourced| (sourced.source as i8, sourced.value.as_str()))
            .collect();
        assert_eq!(
            sources,
            [(1, "9"), (2, "7"), (3, "6"), (4, "5"), (5, "604800000")]
        );
    }
}
