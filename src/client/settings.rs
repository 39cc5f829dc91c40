//! The requests that read and alter the settings of topics, groups and nodes, and the cluster's defaults.

use std::fmt;

use super::{Cluster, Connection, Result, check};
use crate::protocol::ids::BrokerId;
use crate::protocol::wire::{
    ConfigChange, ConfigResource, DescribeConfigsRequest, DescribedConfig, ErrorCode,
    IncrementalAlterConfigsRequest, ResourceToChange, config_operation, resource_type,
};

/// Something that has settings.
#[derive(Clone, Debug)]
pub enum SettingsOwner {
    Topic(String),
    Group(String),
    /// A node, named by any of its brokers.
    Node(BrokerId),
    /// The loggers of a node, whose settings are their levels.
    Loggers(BrokerId),
    /// The defaults of all nodes.
    Cluster,
}

impl SettingsOwner {
    /// Returns the type and the name of the resource in the Kafka protocol.
    fn resource(&self) -> (i8, String) {
        match self {
            Self::Topic(name) => (resource_type::TOPIC, name.clone()),
            Self::Group(name) => (resource_type::GROUP, name.clone()),
            Self::Node(id) => (resource_type::BROKER, id.to_string()),
            Self::Loggers(id) => (resource_type::BROKER_LOGGER, id.to_string()),
            Self::Cluster => (resource_type::BROKER, String::new()),
        }
    }
}

impl fmt::Display for SettingsOwner {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(out, "topic {name}"),
            Self::Group(name) => write!(out, "group {name}"),
            Self::Node(id) => write!(out, "node {id}"),
            Self::Loggers(id) => write!(out, "the log of node {id}"),
            Self::Cluster => write!(out, "the cluster"),
        }
    }
}

impl Cluster {
    /// Returns all the settings of a topic, a group or a node. For the cluster, it returns only those that have been set.
    pub fn settings(&mut self, owner: &SettingsOwner) -> Result<Vec<DescribedConfig>> {
        let broker = match owner {
            SettingsOwner::Node(id) | SettingsOwner::Loggers(id) => {
                if !self.is_listed(*id)? {
                    check(
                        ErrorCode::INVALID_REQUEST,
                        Some("no live node has this id"),
                        || format!("read the settings of {owner}"),
                    )?;
                }
                self.broker(*id)?
            }
            _ => self.any_broker()?,
        };
        let (resource_type, name) = owner.resource();
        broker.describe_settings(resource_type, &name)
    }

    /// Sets and unsets settings atomically. The other settings keep their values.
    pub fn alter_settings(
        &mut self,
        owner: &SettingsOwner,
        set: &[(String, String)],
        unset: &[String],
    ) -> Result<()> {
        let change = |name: &String, config_operation, value| ConfigChange {
            name: name.clone(),
            config_operation,
            value,
        };
        let set = set
            .iter()
            .map(|(name, value)| change(name, config_operation::SET, Some(value.clone())));
        let unset = unset
            .iter()
            .map(|name| change(name, config_operation::DELETE, None));
        let (resource_type, resource_name) = owner.resource();
        let resource = ResourceToChange {
            resource_type,
            resource_name,
            configs: set.chain(unset).collect(),
        };
        let request = IncrementalAlterConfigsRequest {
            resources: vec![resource],
            validate_only: false,
        };
        let action = || format!("alter the settings of {owner}");
        let broker = match owner {
            // Kafka lets only the broker itself alter its settings. Raudal also takes those of a node that is down.
            SettingsOwner::Node(id) if self.is_listed(*id)? => self.broker(*id)?,
            SettingsOwner::Loggers(id) => self.broker(*id)?,
            _ => self.controller()?,
        };
        let altered = broker.call(&request)?.responses.pop();
        let altered = altered
            .ok_or_else(|| broker.protocol_error(format!("did not answer the request to {}", action())))?;
        check(altered.error_code, altered.error_message.as_deref(), action)
    }

    /// Returns whether Metadata lists the broker, which it does for those that are live.
    fn is_listed(&mut self, id: BrokerId) -> Result<bool> {
        let brokers = self.metadata(Some(&[]))?.brokers;
        Ok(brokers.iter().any(|broker| broker.node_id == id))
    }
}

impl Connection {
    /// Returns all the settings of a topic, a group or a broker.
    pub fn describe_settings(&mut self, resource_type: i8, name: &str) -> Result<Vec<DescribedConfig>> {
        let request = DescribeConfigsRequest {
            resources: vec![ConfigResource {
                resource_type,
                resource_name: name.to_owned(),
                configuration_keys: None,
            }],
            ..Default::default()
        };
        let found = self.call(&request)?.results.pop().unwrap_or_default();
        check(found.error_code, found.error_message.as_deref(), || {
            match (resource_type, name) {
                (resource_type::TOPIC, _) => format!("read the settings of topic {name}"),
                (resource_type::GROUP, _) => format!("read the settings of group {name}"),
                (_, "") => "read the settings of the cluster".to_owned(),
                _ => format!("read the settings of broker {name}"),
            }
        })?;
        Ok(found.configs)
    }
}
